"""Rewrites the tables of docs/results.md, and draws its figures, from the runs in this folder.

A comment such as `<!-- paper cifar100 table3 -->` names the function that makes the table under it, and its arguments.
"""

import csv
import dataclasses
import functools
import re
import runpy
import statistics
from pathlib import Path

import numpy as np

from wr_jax.experiments.history import best
from wr_jax.experiments.report.document import Picture, Table
from wr_jax.experiments.report.sections import experiment_sections
from wr_jax.experiments.store import Run
from wr_jax.experiments.study import read_studies
from wr_jax.plots import plot_curves
from wr_jax.search import load_result

HERE = Path(__file__).parent
RECIPES = {"both": "Resets and dropout", "dropout": "Dropout alone", "resets": "Resets alone"}


def histories(pattern):
    return [Run(folder).history() for folder in sorted(HERE.glob(pattern))]


@functools.cache
def report(data):
    """The tables and pictures that `wr-jax report` makes of a data set's runs, by kind and name."""
    # Rows have different seeds on purpose, so none is missing. The column of seeds says how many ran.
    studies = {name: dataclasses.replace(study, seeds=()) for name, study in read_studies(HERE / data).items()}
    parts = (part for section in experiment_sections(studies) for part in section.parts)
    return {(type(part), part.name): part[1] for part in parts if not isinstance(part, str)}


@functools.cache
def stream():
    """The example's functions, and its stored results."""
    with np.load(HERE / "continual_digits.npz") as results:
        return runpy.run_path(str(HERE.parent / "examples" / "continual_digits.py")), dict(results)


def paper(data, name):
    rows = [dict(row) for row in report(data)[Table, name]]
    for row in rows:
        for loss in ("train loss", "test loss"):
            if (sd := row.pop(f"{loss} sd")) is not None:
                row[loss] = f"{row[loss]:.4f} ± {sd:.4f}"
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    yield columns
    yield from ([row[column] for column in columns] for row in rows)


def recipes():
    yield "Recipe", "Mean test loss", "By seed", "Mean test accuracy"
    for folder, name in RECIPES.items():
        last = [history[-1] for history in histories(f"recipes/{folder}/seed*")]
        losses, accuracies = ([row[column] for row in last] for column in ("test_loss", "test_accuracy"))
        yield name, statistics.mean(losses), ", ".join(f"{x:.4f}" for x in losses), statistics.mean(accuracies)


def attempts():
    yield "Options", "Lowest validation loss", "Epoch", "Epochs run"
    with (HERE / "recipes" / "attempts.csv").open(newline="") as file:
        curves = {row["options"]: [*map(float, row["validation_losses"].split())] for row in csv.DictReader(file)}
    for options, losses in sorted(curves.items(), key=lambda item: min(item[1])):
        yield f"`{options}`", min(losses), losses.index(min(losses)) + 1, len(losses)


def continual():
    example, results = stream()
    return example["table"](results)


def digits():
    yield "", "Lowest test loss", "Final test loss", "Final test accuracy"
    for folder, name in (("without_resets", "Without resets"), ("with_resets", "Both dense layers reset at rate 1")):
        history = Run(HERE / "digits" / folder).history()
        yield name, best(history, "test_loss")["test_loss"], history[-1]["test_loss"], history[-1]["test_accuracy"]


def search():
    yield "Learning rate", "Setting", "Epoch", "Validation loss", "Test loss"
    for folder in sorted(HERE.glob("search/*")):
        trials = load_result(folder / "trials.json")
        plain, found = trials.trials[0], trials.best
        rows = {"none": ("No resets", plain.loss), "found": (f"Found: `{found.setting}`", found.loss)}
        for name, (title, loss) in (rows | {"paper": ("The paper's", None)}).items():
            if runs := histories(f"search/{folder.name}/{name}/seed*"):
                losses = [history[-1]["test_loss"] for history in runs]
                spread = f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
                yield folder.name, title, len(runs[0]), loss, spread


def with_tables(page):
    """`page`, with each table made anew."""
    makers = {make.__name__: make for make in (paper, recipes, attempts, continual, digits, search)}

    def shown(cell):
        return f"{cell:.4f}" if isinstance(cell, float) else "" if cell is None else str(cell)

    def table(match):
        name, *arguments = match[1].split()
        head, *body = makers[name](*arguments)
        lines = [f"| {' | '.join(map(shown, row))} |\n" for row in (head, *body)]
        return f"<!-- {match[1]} -->\n{lines[0]}{'|---' * len(head)}|\n{''.join(lines[1:])}"

    return re.sub(r"<!-- (.+) -->\n(?:\|.*\n)*", table, page)


def figure(path):
    """The picture that the page shows at `results/{path}.png`."""
    if path == "continual_digits":
        example, results = stream()
        return example["figure"](results)
    if path != "cifar100":
        data, name = path.split("/")
        return report(data)[Picture, name]
    table3 = read_studies(HERE / "cifar100")["table3"]
    rows = {"No regulariser": "base", "The paper's resets": "weights_reset"}
    runs = {name: [table3.run(row, 0).history()] for name, row in rows.items()}
    runs |= {name: histories(f"recipes/{folder}/seed*") for folder, name in RECIPES.items()}
    curves = {name: [[row["test_loss"] for row in history] for history in seeds] for name, seeds in runs.items()}
    drawn = plot_curves({"CIFAR-100 test loss": curves}, styles={"No regulariser": {"color": "k"}})
    drawn.axes[0].set_ylim(2.15, 3.4)
    drawn.set_figwidth(8)
    return drawn


if __name__ == "__main__":
    page = HERE.parent / "docs" / "results.md"
    page.write_text(with_tables(page.read_text()))
    for path in re.findall(r"\(\.\./results/(.+)\.png\)", page.read_text()):
        figure(path).savefig(HERE / f"{path}.png", dpi=100)
