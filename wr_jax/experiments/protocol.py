"""The paper's experiments: their rows, their lengths and the published figures.

`published.csv` is Table 3 of Plusch, Arsenyev-Obraztsov and Kochueva (2023), doi:10.3390/computation11080148,
CC BY 4.0. An empty cell is one that our copy of the paper lacks.
"""

import csv
import importlib.resources
from collections.abc import Mapping
from typing import Any, NamedTuple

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
