"""Rewrites the tables of docs/results.md, and draws its figures, from the runs in this folder.

A comment such as `<!-- paper cifar100 table3 -->` names the function that makes the table under it, and its arguments.
"""

import csv
import dataclasses
import functools
import json
import re
import runpy
import statistics
from pathlib import Path

import numpy as np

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


def paper(data, name, *only):
    rows = [dict(row) for row in report(data)[Table, name] if not only or row["row"] in only]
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


def spread(values, digits=4):
    values = list(values)
    return f"{statistics.mean(values):.{digits}f}" + (f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else "")


def fading():
    arms = {"none": "Early stopping", "dense": "Fading"}
    with (HERE / "fading_rate.csv").open(newline="") as file:
        runs = list(csv.DictReader(file))
    yield "Problem", "Seeds", *(f"{arms[arm]}: {column}" for column in ("test loss", "accuracy") for arm in arms)
    for problem in dict.fromkeys(run["problem"] for run in runs):
        cells = [[run for run in runs if (run["problem"], run["resets"]) == (problem, arm)] for arm in arms]
        columns = (spread((float(run[x]) for run in each), 3) for x in ("test_loss", "test_accuracy") for each in cells)
        yield problem, len(cells[0]), *columns


def fine_tuning():
    runs = json.loads((HERE / "fine_tuning" / "runs.json").read_text())
    trials = json.loads((HERE / "fine_tuning" / "tuning.json").read_text())
    yield "Resets", "Epoch kept", "Learning rate", "Test loss", "Test accuracy"
    for has_resets in (False, True):
        for epoch, score in (("last", lambda run: run["losses"][-1]), ("best", lambda run: min(run["losses"]))):
            chosen = min((trial for trial in trials if (trial["resets"] != "none") == has_resets), key=score)
            setting = chosen["resets"], chosen["learning_rate"]
            scores = [run[epoch] for run in runs if (run["resets"], run["learning_rate"]) == setting]
            yield setting[0], epoch, f"{setting[1]:g}", *(spread(each, 3) for each in zip(*scores, strict=True))


def permuted_runs():
    runs = [json.loads(path.read_text()) for path in sorted(HERE.glob("permuted_mnist/*_seed0.json"))]
    return {run["method"]: run for run in sorted(runs, key=lambda run: -statistics.mean(run["accuracy"][-10:]))}


def over_layers(run, measure):
    return np.mean([layer[measure] for layer in run["measures"].values()], 0)


def permuted_mnist():
    yield (
        "Method",
        "Setting",
        "Peak",
        "Task 25",
        "Task 50",
        "Task 100",
        "Tasks 91 to 100",
        "Dormant",
        "Effective rank",
        "Weight norm",
    )
    for name, run in permuted_runs().items():
        accuracy = run["accuracy"]
        shares = max(accuracy), accuracy[24], accuracy[49], accuracy[99], statistics.mean(accuracy[-10:])
        dormant, rank, norm = (over_layers(run, x)[-10:].mean() for x in ("dormant", "effective_rank", "weight_norm"))
        setting = f"{run['setting']:g}" if run["setting"] else None
        yield name, setting, *(f"{share:.1%}" for share in shares), f"{dormant:.0%}", f"{rank:.0f}", f"{norm:.0f}"


def continual():
    example, results = stream()
    return example["table"](results)


def search():
    yield "Learning rate", "Setting", "Epoch", "Validation loss", "Test loss"
    for folder in sorted(HERE.glob("search/*")):
        trials = load_result(folder / "trials.json")
        plain, found = trials.trials[0], trials.best
        rows = {"none": ("No resets", plain.loss), "found": (f"Found: `{found.setting}`", found.loss)}
        for name, (title, loss) in (rows | {"paper": ("The paper's", None)}).items():
            if runs := histories(f"search/{folder.name}/{name}/seed*"):
                yield folder.name, title, len(runs[0]), loss, spread(history[-1]["test_loss"] for history in runs)


def with_tables(page):
    """`page`, with each table made anew."""
    makers = {make.__name__: make for make in (paper, recipes, fading, fine_tuning, permuted_mnist, continual, search)}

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
    if path == "permuted_mnist":
        runs = permuted_runs()
        panels = {"online accuracy": {name: run["accuracy"] for name, run in runs.items()}}
        panels |= {"dormant share": {name: over_layers(run, "dormant") for name, run in runs.items()}}
        drawn = plot_curves(panels, styles={"SGD": {"color": "k"}})
        for axis in drawn.axes:
            axis.set_xlabel("task")
        return drawn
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
