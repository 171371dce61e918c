"""A run's measurements, a row for each epoch, and what they say of it."""

import csv
import io
import math

History = list[dict[str, float]]


def diverged(history: History) -> bool:
    """Whether the run ended on a loss that is not finite."""
    return bool(history) and not math.isfinite(history[-1]["train_loss"])


def best(history: History, column: str) -> dict[str, float] | None:
    """The first epoch with the lowest finite value in `column`."""
    return min((row for row in history if math.isfinite(row[column])), key=lambda row: row[column], default=None)


def stalled(history: History, column: str, patience: int | None) -> bool:
    """Whether `column` has had no new lowest value for `patience` epochs."""
    lowest = best(history, column) if patience else None
    return lowest is not None and len(history) - lowest["epoch"] >= (patience or 0)


def picked_by(history: History) -> str:
    """The split whose loss picks the best epoch."""
    return "validation" if "validation_loss" in history[0] else "test"


def to_csv(history: History) -> str:
    """The text of `history.csv`."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue()


def from_csv(text: str) -> History:
    """The inverse of `to_csv`, even if a spreadsheet has sorted the rows."""
    rows = csv.DictReader(io.StringIO(text))
    history = [{name: float(cell) for name, cell in row.items()} | {"epoch": int(row["epoch"])} for row in rows]
    history.sort(key=lambda row: row["epoch"])
    if not history or not {"train_loss", "test_loss", "train_accuracy", "test_accuracy"} <= set(history[0]):
        raise ValueError("rows or columns are missing")
    if [row["epoch"] for row in history] != list(range(1, len(history) + 1)):
        raise ValueError("epochs are missing or repeated")
    return history
