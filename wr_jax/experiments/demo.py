"""Weights Reset where it helps, in a few seconds."""

from pathlib import Path

from wr_jax.experiments.config import Config, DataConfig
from wr_jax.experiments.console import console
from wr_jax.experiments.data import load
from wr_jax.experiments.outputs import write_figure
from wr_jax.experiments.progress import summary, train_with_progress
from wr_jax.plots import plot_curves

_EPOCHS = 25
# Both hold out the same validation images, and keep their best weights.
_RUNS = {
    "early stopping": Config(learning_rate=1e-3, patience=_EPOCHS),
    "fading resets": Config(learning_rate=1e-3, reset=("auto",)).for_run(_EPOCHS),
}


def run_demo(out: Path) -> None:
    """Trains twice on noisy digits, prints both results and saves the curves."""
    console.print(
        "Training the paper's network on scikit-learn's digits, with 30% of the training labels redrawn at random:\n"
        "once as it is, and once with --reset auto, which redraws a fading share of both dense layers each epoch.\n"
        "Adam at 1e-3, 25 epochs, one seed. The test labels are clean.\n"
        "Resets help here because they keep the network from memorising the noise.\n"
    )
    data, histories = load(DataConfig("digits", label_noise=0.3)), {}
    for name, config in _RUNS.items():
        histories[name] = train_with_progress(config, data, out / name.replace(" ", "_"), _EPOCHS)
        console.print(f"{name:>14}: {summary(histories[name])}")
    panels = {
        column.replace("_", " "): {name: [row[column] for row in rows] for name, rows in histories.items()}
        for column in ("test_loss", "test_accuracy")
    }
    write_figure(out / "curves.png", plot_curves(panels))
    console.print(f"\nSaved {out / 'curves.png'}")
