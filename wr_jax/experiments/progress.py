"""Training, as the terminal shows it."""

from collections.abc import Sequence

from wr_jax.experiments.console import console, progress_bar
from wr_jax.experiments.data import Dataset
from wr_jax.experiments.history import History, best, diverged, picked_by
from wr_jax.experiments.store import Run
from wr_jax.experiments.train import Job, train_together


def train_with_progress(jobs: Sequence[Job], data: Dataset, *, print_epochs: bool = False) -> list[History]:
    """`train_together`, with a progress bar."""
    name = f"{len(jobs)} runs" if jobs[1:] else jobs[0].folder.name
    with progress_bar() as bar:
        done = min(len(Run(job.folder).history()) for job in jobs)
        task = bar.add_task(name, total=max(job.epochs for job in jobs), completed=done)

        def on_epoch(row: dict[str, float]) -> None:
            bar.update(task, completed=row["epoch"])
            if print_epochs:
                scores = (f"{name} {value:.4f}" for name, value in row.items() if "_" in name)
                console.print(f"epoch {row['epoch']:>3}  {'  '.join(scores)}  {row['seconds']:.1f} s")

        return train_together(jobs, data, on_epoch)


def summary(history: History) -> str:
    """A run's best and final results."""

    def scores(row: dict[str, float]) -> str:
        return f"test loss {row['test_loss']:.4f}, accuracy {row['test_accuracy']:.3f} (epoch {row['epoch']})"

    by = picked_by(history)
    lowest = best(history, f"{by}_loss")
    first = f"Best by {by} loss: {scores(lowest)}. " if lowest else ""
    return first + (f"Diverged in epoch {len(history)}." if diverged(history) else f"Final: {scores(history[-1])}.")
