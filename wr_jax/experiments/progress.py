"""Training, as the terminal shows it."""

from pathlib import Path
from typing import Any

from wr_jax.experiments.config import Config
from wr_jax.experiments.console import console, progress_bar
from wr_jax.experiments.data import Dataset
from wr_jax.experiments.history import History, best, diverged, picked_by
from wr_jax.experiments.store import Run
from wr_jax.experiments.train import train


def train_with_progress(
    config: Config, data: Dataset, folder: Path, epochs: int, *, print_epochs: bool = False, **options: Any
) -> History:
    """`train`, with its `options` and a progress bar."""
    with progress_bar() as bar:
        task = bar.add_task(folder.name, total=epochs, completed=len(Run(folder).history()))

        def on_epoch(row: dict[str, float]) -> None:
            bar.update(task, completed=row["epoch"])
            if print_epochs:
                scores = (f"{name} {value:.4f}" for name, value in row.items() if "_" in name)
                console.print(f"epoch {row['epoch']:>3}  {'  '.join(scores)}  {row['seconds']:.1f} s")

        return train(config, data, folder, epochs, on_epoch=on_epoch, **options)


def summary(history: History) -> str:
    """A run's best and final results."""

    def scores(row: dict[str, float]) -> str:
        return f"test loss {row['test_loss']:.4f}, accuracy {row['test_accuracy']:.3f} (epoch {row['epoch']})"

    by = picked_by(history)
    lowest = best(history, f"{by}_loss")
    first = f"Best by {by} loss: {scores(lowest)}. " if lowest else ""
    return first + (f"Diverged in epoch {len(history)}." if diverged(history) else f"Final: {scores(history[-1])}.")
