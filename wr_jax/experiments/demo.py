"""Weights Reset where it helps, in a few seconds."""

from pathlib import Path

from wr_jax.experiments.config import Config, DataConfig
from wr_jax.experiments.console import console
from wr_jax.experiments.data import load
from wr_jax.experiments.progress import summary, train_with_progress
from wr_jax.files import atomic
from wr_jax.plots import plot_curves

_RESETS = {"without resets": (), "with resets": ("dense=1.0", "dense_1=1.0")}


def run_demo(out: Path) -> None:
    """Trains twice on noisy digits, prints both results and saves the curves."""
    console.print(
        "Training the paper's network on scikit-learn's digits, with 30% of the training labels redrawn at random:\n"
        "once as it is, and once with both dense layers reset every epoch. Adam at 1e-3, 25 epochs, one seed.\n"
        "The test labels are clean. Resets help here because they keep the network from memorising the noise.\n"
    )
    data, histories = load(DataConfig("digits", label_noise=0.3)), {}
    for name, reset in _RESETS.items():
        config = Config(reset=reset, learning_rate=1e-3)
        histories[name] = train_with_progress(config, data, out / name.replace(" ", "_"), 25)
        console.print(f"{name:>14}: {summary(histories[name])}")
    panels = {
        column.replace("_", " "): {name: [row[column] for row in rows] for name, rows in histories.items()}
        for column in ("test_loss", "test_accuracy")
    }
    with atomic(out / "curves.png") as file:
        plot_curves(panels).savefig(file, dpi=110)
    console.print(f"\nSaved {out / 'curves.png'}")
