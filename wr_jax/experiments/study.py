"""An experiment of the paper as a user asked for it, and where its runs are kept."""

import dataclasses
from pathlib import Path

from wr_jax.experiments.config import PAPER_SIZES, Config, DataConfig, from_json
from wr_jax.experiments.history import History, diverged, stalled
from wr_jax.experiments.protocol import EXPERIMENTS, SIZES
from wr_jax.experiments.store import FORMAT, DataFacts, Run, read_versioned, refusing_damage
from wr_jax.files import write_json


@dataclasses.dataclass(frozen=True)
class Study:
    """Every shard of one command writes the same file, so their folders merge by copying."""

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
            with refusing_damage(path):
                parts = {key: from_json(kind, record[key]) for key, kind in kinds.items()}
                asked = record["epochs"], tuple(record["seeds"])
            studies[name] = Study(folder, name, *asked, **parts, give_up=record.get("give_up"))
    return studies
