"""Rewrites the tables of results.md, and draws its figure, from the runs in this folder."""

import csv
import re
import statistics
from pathlib import Path

from wr_jax.experiments.history import best
from wr_jax.experiments.protocol import published
from wr_jax.experiments.store import Run
from wr_jax.plots import plot_curves

HERE = Path(__file__).parent
RECIPES = {"both": "Resets and dropout", "dropout": "Dropout alone", "resets": "Resets alone"}


def histories(pattern):
    return [Run(folder).history() for folder in sorted(HERE.glob(pattern))]


def paper():
    yield "", "Lowest test loss", "Train loss then", "Epoch", "The paper's test loss", "The paper's train loss"
    for row, name in (("base", "No regulariser"), ("weights_reset", "Both dense layers reset at rate 1")):
        lowest = best(Run(HERE / "cifar100" / row).history(), "test_loss")
        yield name, lowest["test_loss"], lowest["train_loss"], lowest["epoch"], *published("cifar100", row)[::-1]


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


def digits():
    yield "", "Lowest test loss", "Final test loss", "Final test accuracy"
    for folder, name in (("without_resets", "Without resets"), ("with_resets", "Both dense layers reset at rate 1")):
        history = Run(HERE / "digits" / folder).history()
        yield name, best(history, "test_loss")["test_loss"], history[-1]["test_loss"], history[-1]["test_accuracy"]


def with_tables(page):
    """`page`, with the table under each comment such as `<!-- recipes -->` made anew."""

    def table(match):
        head, *body = {make.__name__: make for make in (paper, recipes, attempts, digits)}[match[1]]()
        cells = [[f"{x:.4f}" if isinstance(x, float) else str(x) for x in row] for row in (head, *body)]
        lines = [f"| {' | '.join(row)} |\n" for row in cells]
        return f"<!-- {match[1]} -->\n{lines[0]}{'|---' * len(head)}|\n{''.join(lines[1:])}"

    return re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", table, page)


def figure():
    runs = {"No regulariser": "cifar100/base", "The paper's resets": "cifar100/weights_reset"}
    runs |= {name: f"recipes/{folder}/seed*" for folder, name in RECIPES.items()}
    curves = {name: [[row["test_loss"] for row in h] for h in histories(pattern)] for name, pattern in runs.items()}
    drawn = plot_curves({"CIFAR-100 test loss": curves}, styles={"No regulariser": {"color": "k"}})
    drawn.axes[0].set_ylim(2.15, 3.4)
    drawn.set_figwidth(8)
    return drawn


if __name__ == "__main__":
    page = HERE.parent / "results.md"
    page.write_text(with_tables(page.read_text()))
    figure().savefig(HERE / "cifar100.png", dpi=100)
