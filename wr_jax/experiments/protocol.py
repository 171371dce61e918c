"""The paper's experiments: their rows, their lengths and the published figures.

`published.csv` is Table 3 of Plusch, Arsenyev-Obraztsov and Kochueva (2023), doi:10.3390/computation11080148,
CC BY 4.0. An empty cell is one that our copy of the paper lacks.
"""

import csv
import dataclasses
import importlib.resources
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wr_jax._files import write_json
from wr_jax.experiments.config import PAPER_SIZES, Config, DataConfig, from_json
from wr_jax.experiments.store import FORMAT, DataFacts, History, Run, diverged, read_versioned, stalled

Changes = Mapping[str, Any]  # To the fields of a `Config`.

TABLE2_LAYERS = ("dense_1", "dense", "conv2d_3", "conv2d_2")
TABLE2_RATES = (
    (1, 1, 1, 1), (1, 1, 1, 0.5), (1, 1, 0.5, 0.5), (1, 1, 1, 0), (1, 1, 0.5, 0), (1, 0.5, 0.5, 0),
    (1, 1, 0, 0), (1, 0.5, 0, 0), (0.5, 0.5, 0, 0), (1, 0, 0, 0), (0.5, 0, 0, 0), (0, 0, 0, 0),
)  # fmt: skip
WIDTHS = (128, 256, 512, 1024, 2048, 4096)
LANDSCAPE_IMAGES = 1024  # Of each split, at each point of the grid.
# The classes, training images and test images of each data set.
SIZES = {"cifar100": (100, 50000, 10000), "caltech101": (102, 3060, 6084), "imagenette": (10, 9469, 3925)}

_PAIR: dict[str, Changes] = {"base": {}, "weights_reset": {"reset": ("dense=1", "dense_1=1")}}
_TABLE2 = {
    str(number): {"reset": tuple(map("{}={}".format, TABLE2_LAYERS, rates))}
    for number, rates in enumerate(TABLE2_RATES)
}
_TABLE3 = {
    **_PAIR,
    **{f"{kind}_{rate}": {kind: rate} for kind in ("dropout", "gaussian_dropout") for rate in (0.3, 0.5, 0.8)},
    **{f"gaussian_noise_{std}": {"gaussian_noise": std} for std in (0.001, 0.01, 0.1)},
    **{f"l1l2_{factor}": {"l1l2": factor} for factor in (0.01, 0.001)},
    **{f"double_dropout_{a}_{b}": {"dropout": a, "dropout_dense": b} for a, b in ((0.2, 0.3), (0.3, 0.5))},
}
_BY_WIDTH = {f"{name}_{width}": {**changes, "width": width} for name, changes in _PAIR.items() for width in WIDTHS}


class Experiment(NamedTuple):
    """A table or figure of the paper."""

    title: str
    epochs: int
    rows: Mapping[str, Changes]


EXPERIMENTS = {
    "table2": Experiment("Table 2 and Figure 1: which layers to reset", 80, _TABLE2),
    "table3": Experiment("Table 3: Weights Reset beside other regularisers", 80, _TABLE3),
    "figure2": Experiment("Figure 2: loss landscapes", 80, _PAIR),
    "figure3": Experiment("Figure 3: the distribution of the weights", 30, _PAIR),
    "figure4": Experiment("Figure 4: the width of the network", 35, _BY_WIDTH),
    "figure6": Experiment("Figures 6 and 7: long runs", 350, _BY_WIDTH),
}
SAME_RUNS = {"figure1": "table2", "figure7": "figure6"}


def published(paper: str | None, row: str) -> tuple[float | None, float | None]:
    """The paper's train and test loss for a row of Table 3, or for the two rows of Table 2 that repeat one."""
    row = {"6": "weights_reset", "11": "base"}.get(row, row)
    table = csv.DictReader(
        importlib.resources.files("wr_jax.experiments").joinpath("published.csv").read_text().splitlines()
    )
    cells = next((line for line in table if line["configuration"] == row), {})
    train, test = (float(cell) if (cell := cells.get(f"{paper}_{split}")) else None for split in ("train", "test"))
    return train, test


@dataclasses.dataclass(frozen=True)
class Study:
    """One experiment as a user asked for it. Every shard writes the same file, so their folders merge by copying."""

    folder: Path
    name: str
    epochs: int
    seeds: tuple[int, ...]
    base: Config
    data: DataConfig
    facts: DataFacts
    give_up: int | None = None

    def config(self, row: str, seed: int) -> Config:
        """How a row trains."""
        return dataclasses.replace(self.base, seed=seed, **EXPERIMENTS[self.name].rows[row])

    def has_enough(self, history: History) -> bool:
        """Whether a run needs no more epochs for this study."""
        return len(history) >= self.epochs or diverged(history) or stalled(history, "test_loss", self.give_up)

    def run(self, row: str, seed: int) -> Run:
        """A row's run. Its name depends only on its configuration, so experiments share it."""
        config = self.config(row, seed)
        changes = {name: value for name, value in vars(config).items() if value != vars(self.base)[name]}
        words = [f"{name}={value}" for name, value in changes.items() if name not in ("reset", "seed")]
        words += ["reset", *config.reset] if config.reset else []
        return Run(self.folder / "runs" / ",".join(words or ["base"]) / f"seed{seed}")

    def runs(self, row: str) -> list[Run]:
        """A row's runs that have begun, by seed."""
        found = (Run(path.parent) for path in self.run(row, 0).folder.parent.glob("seed*/config.json"))
        return sorted(found, key=lambda run: run.config.seed)

    def analysis(self, run: Run) -> Path:
        """Where the result that this study derives from a run's weights is kept."""
        return run.folder / f"{self.name}-{self.epochs}.json"

    def analysed(self, run: Run) -> dict[int, Path]:
        """The results that there are, by epoch."""
        return {int(path.stem.partition("-")[2]): path for path in run.folder.glob(f"{self.name}-*[0-9].json")}

    def save(self) -> None:
        """Tells the report what was asked for, now or before: a quick trial must not cut a long sweep short."""
        before = read_studies(self.folder).get(self.name, self)
        asked = {"epochs": max(self.epochs, before.epochs), "seeds": sorted({*self.seeds, *before.seeds})}
        parts = {name: dataclasses.asdict(getattr(self, name)) for name in ("base", "data", "facts")}
        write_json(
            self.folder / "studies" / f"{self.name}.json", {"format": FORMAT, **asked, "give_up": self.give_up, **parts}
        )

    def departures(self) -> list[str]:
        """How this differs from the paper."""
        paper, facts, notes = self.data.published_as, self.facts, []
        if paper is None:
            notes.append("the paper did not use this data")
        else:
            if (found := (len(facts.classes), facts.train, facts.test)) != SIZES[paper]:
                notes.append(f"classes, training and test images {found}, not {SIZES[paper]}")
            if facts.image_size != PAPER_SIZES[paper]:
                notes.append(f"image size {facts.image_size}, not {PAPER_SIZES[paper]}")
            notes += [f"a split chosen by {option}" for option in self.data.split_options]
        if self.data.label_noise:
            notes.append(f"label noise {self.data.label_noise}")
        if self.epochs != EXPERIMENTS[self.name].epochs:
            notes.append(f"{self.epochs} epoch{'s' * (self.epochs > 1)}, not {EXPERIMENTS[self.name].epochs}")
        if self.give_up:
            notes.append(f"a run stops after {self.give_up} epochs with no new lowest test loss")
        for name, value in vars(Config()).items():
            if vars(self.base)[name] != value:
                notes.append(f"{name.replace('_', ' ')} {vars(self.base)[name]}, not {value}")
        return notes


def read_studies(folder: Path) -> dict[str, Study]:
    """The studies saved in `folder`."""
    studies = {}
    for name in EXPERIMENTS:
        if (path := folder / "studies" / f"{name}.json").exists():
            record = read_versioned(path)
            kinds = {"base": Config, "data": DataConfig, "facts": DataFacts}
            parts = {key: from_json(kind, record[key]) for key, kind in kinds.items()}
            asked = record["epochs"], tuple(record["seeds"])
            studies[name] = Study(folder, name, *asked, **parts, give_up=record.get("give_up"))
    return studies
