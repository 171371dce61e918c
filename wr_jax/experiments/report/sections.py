"""What the report says of each experiment, and of the runs behind them."""

import shlex
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wr_jax import analysis, plots
from wr_jax.experiments.config import options_of
from wr_jax.experiments.errors import UserError
from wr_jax.experiments.history import History, best, diverged, picked_by
from wr_jax.experiments.protocol import EXPERIMENTS, LANDSCAPE_IMAGES, TABLE2_LAYERS, TABLE2_RATES, WIDTHS, published
from wr_jax.experiments.report.document import Cell, Name, Picture, Section, Table
from wr_jax.experiments.store import Run, read_versioned
from wr_jax.experiments.study import Study
from wr_jax.search import SearchFileError, load_result

Parts = Iterator[str | Table | Picture]

_NOT_RUN = "not run"
_LOSSES = ("train_loss", "test_loss")
_PICKED = (
    "Each figure is the lowest test loss, with the train loss of that epoch: the mean over the seeds that got "
    "furthest, and their sample standard deviation (sd). As in the paper, the epoch is picked by test loss, which "
    "flatters every row."
)


def experiment_sections(studies: Mapping[str, Study]) -> Iterator[Section]:
    """A section for each experiment of the paper, if any was asked for."""
    builders = {"table2": _table2, "table3": _table3, "figure2": _figure2, "figure3": _figure3}
    for name, experiment in EXPERIMENTS.items() if studies else ():
        if name not in studies:
            yield Section(experiment.title, [_NOT_RUN])
            continue
        departures = "; ".join(studies[name].departures())
        note = f"Departs from the paper: {departures}." if departures else "Follows the paper's protocol."
        yield Section(experiment.title, [note, *builders.get(name, _by_width)(studies[name])])


def run_sections(folder: Path, runs: Sequence[Run], *, curves: bool) -> Iterator[Section]:
    """Every run, whatever made it, and the data that they used."""
    if not runs:
        return
    names = [run.folder.relative_to(folder).as_posix() for run in runs]
    histories = {folder.resolve().name if x == "." else x: run.history() for x, run in zip(names, runs, strict=True)}
    rows: list[dict[str, Cell]] = []
    for (name, history), run in zip(histories.items(), runs, strict=True):
        by = picked_by(history)
        lowest = best(history, f"{by}_loss") or {}
        rows.append(
            {"run": Name(name), "epochs": len(history), "picked by": by, "best epoch": lowest.get("epoch")}
            | {_words(column): lowest.get(column) for column in (*_LOSSES, "validation_loss", "test_accuracy")}
            | {_words(f"final_{column}"): history[-1][column] for column in ("test_loss", "test_accuracy")}
            | {"note": "diverged" if diverged(history) else None, "settings": _settings(run)}
        )
    parts: list[str | Table | Picture] = [Table("runs", rows)]
    for name, measure in (("curves", "loss"), ("accuracy", "accuracy")) if curves else ():
        # The test split comes first, as the legend is that of the first panel.
        columns = [f"{split}_{measure}" for split in ("test", "train", "validation")]
        parts.append(Picture(name, plots.plot_curves(_panels({x: [h] for x, h in histories.items()}, columns))))
    yield Section("Runs", parts)

    parts, classes = [], []
    for facts, run in {run.facts: run for run in runs}.items():
        versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
        height, width = facts.image_size
        parts.append(
            f"{run.data.data}: {facts.train} training and {facts.test} test images of {height} x {width}. {versions}."
        )
        classes += [
            {"data": Name(run.data.data), "label": at, "class": Name(name)} for at, name in enumerate(facts.classes)
        ]
    yield Section("Data", [*parts, Table("classes", classes)])


def search_section(run: Run, number: int) -> Section:
    """The trials of the search in `run`'s folder, and its verdict."""
    try:
        result = load_result(run.folder / "trials.json")
    except SearchFileError as error:
        raise UserError(str(error)) from None
    parts: list[str | Table | Picture] = [f"Settings: {_settings(run)}"]
    if result.trials:
        rows: list[dict[str, Cell]] = [
            {"setting": str(trial.setting), "seed": trial.seed, "validation loss": trial.loss, "at epoch": trial.epoch}
            for trial in (*result.ranked, *(trial for pair in result.rematches for trial in pair))
        ]
        parts += [f"Best so far, after {len(result.rematches)} rematches: {result.best.setting}."]
        parts += [Table(f"search{number}", rows), Picture(f"search{number}", plots.plot_search(result))]
    return Section(f"Search: {run.folder.resolve().name}", parts)


def _settings(run: Run) -> Name:
    return Name(shlex.join([*options_of(run.data), *options_of(run.config)]))


def _table2(study: Study) -> Parts:
    results = [_result(study, row) for row in EXPERIMENTS["table2"].rows]
    rates = [dict(zip(TABLE2_LAYERS, map(str, row), strict=True)) for row in TABLE2_RATES]
    yield _PICKED
    yield Table(
        "table2",
        [{"row": result["row"]} | rate | result for rate, result in zip(rates, results, strict=True)],
    )
    losses = {
        name: [cell if isinstance(cell := result[name], float) else np.nan for result in results]
        for name in map(_words, _LOSSES)
    }
    if not np.isnan(losses["test loss"]).all():
        yield Picture("figure1", plots.plot_configurations([str(result["row"]) for result in results], losses))


def _table3(study: Study) -> Parts:
    yield _PICKED
    yield Table("table3", [_result(study, row) for row in EXPERIMENTS["table3"].rows])


def _figure2(study: Study) -> Parts:
    found = yield from _analyses(study)
    if study.epochs < 3:
        yield "A landscape needs at least 3 epochs."
    if found:
        yield (
            f"The loss, on at most {LANDSCAPE_IMAGES} images of each split, in the plane of the first two principal "
            "components of the weights after each epoch. The arrow marks the last epoch, and the star the lowest loss."
        )
        yield Picture("figure2", plots.plot_landscapes({row: _landscape(saved) for row, saved in found.items()}))


def _landscape(saved: Mapping[str, Any]) -> analysis.Landscape:
    losses, paths = (
        {name: np.array(x) for name, x in reversed(saved[key].items())} for key in ("losses", "trajectories")
    )
    return analysis.Landscape(np.array(saved["xs"]), np.array(saved["ys"]), losses, paths, np.array(saved["explained"]))


def _figure3(study: Study) -> Parts:
    found = yield from _analyses(study)
    if not found:
        return
    histograms = {
        f"{row}: {layer}": analysis.Histogram(*map(np.array, arrays))
        for row, saved in found.items()
        for layer, arrays in saved["histograms"].items()
    }
    yield "The kernels at the end of an epoch, before the next reset."
    yield Picture("figure3", plots.plot_histograms(histograms))
    yield "Their mean and variance around one reset at rate 0.5: predicted by Equations 2 and 4, and measured."
    rows = []
    for row, saved in found.items():
        for path, _, *moments in saved["moments"]:
            stages = list(zip(("before", "predicted", "measured"), moments, strict=True))
            cells = {
                f"{name} {stage}": pair[at] for at, name in enumerate(("mean", "variance")) for stage, pair in stages
            }
            rows.append({"row": row, "leaf": path} | cells)
    yield Table("moments", rows)


def _by_width(study: Study) -> Parts:
    rows = EXPERIMENTS[study.name].rows
    histories = {
        row: found for row in rows if (found := [h for h in _histories(study, row).values() if not diverged(h)])
    }
    styles = {
        row: {"color": f"C{WIDTHS.index(changes['width'])}", "linestyle": "-" if "reset" in changes else "--"}
        for row, changes in rows.items()
    }
    if histories:
        yield Picture(study.name, plots.plot_curves(_panels(histories), styles=styles))
    yield _PICKED
    yield Table(study.name, [_result(study, row) for row in rows])
    unregularised = {row: seeds for row, seeds in histories.items() if "reset" not in rows[row]}
    if study.name == "figure6" and unregularised:
        periods = {
            row: [period for h in seeds for period in analysis.split_periods([epoch["test_loss"] for epoch in h])]
            for row, seeds in unregularised.items()
        }
        yield "The test loss without resets, cut at its sharp drops and averaged over the periods and seeds."
        yield Picture("figure7", plots.plot_periods({row: analysis.average_periods(p) for row, p in periods.items()}))


def _result(study: Study, row: str) -> dict[str, Cell]:
    """A row's losses beside the paper's. Runs that diverged count up to their last finite epoch."""
    histories = _histories(study, row)
    sound = [h for h in histories.values() if not diverged(h)]
    counted = [h for h in sound if study.has_enough(h)] or _longest(sound)
    picked = [lowest for h in histories.values() if (h in counted or diverged(h)) and (lowest := best(h, "test_loss"))]
    cells: dict[str, Cell] = {"row": row}
    for column, paper in zip(_LOSSES, published(study.data.published_as, row), strict=True):
        values, name = [epoch[column] for epoch in picked], _words(column)
        cells[name] = float(np.mean(values)) if values else "diverged" if histories else _NOT_RUN
        cells[f"{name} sd"] = float(np.std(values, ddof=1)) if len(values) > 1 else None
        cells[f"paper's {name}"] = paper
    notes = [
        f"seed {seed} diverged in epoch {len(h)}"
        if diverged(h)
        else f"seed {seed} has {len(h)} of {study.epochs} epochs"
        for seed, h in histories.items()
        if diverged(h) or not study.has_enough(h)
    ]
    notes += [f"seed {seed} {_NOT_RUN}" for seed in study.seeds if histories and seed not in histories]
    epochs = " ".join(str(epoch["epoch"]) for epoch in picked)
    return cells | {
        "best epochs": epochs or None,
        "seeds": len(picked) or None,
        "note": "; ".join(notes) or None,
    }


def _runs(study: Study, row: str) -> Iterator[Run]:
    for run in study.runs(row):
        expected = study.config(row, run.config.seed)
        if (run.config, run.facts.fingerprint) != (expected, study.facts.fingerprint):
            raise UserError(f"{run.folder} was trained with other data or settings than the rest. Move it away.")
        yield run


def _histories(study: Study, row: str) -> dict[int, History]:
    """By seed. A run that a longer study continued counts only as far as this study goes."""
    return {run.config.seed: history for run in _runs(study, row) if (history := run.history()[: study.epochs])}


def _analyses(study: Study) -> Generator[str, None, dict[str, Any]]:
    """Returns the latest saved result of each run, by title, and says which rows have none."""
    found = {}
    for row in EXPERIMENTS[study.name].rows:
        saved = {run.config.seed: max(paths.items()) for run in _runs(study, row) if (paths := study.analysed(run))}
        found |= {f"{row}, seed {seed}, epoch {epoch}": read_versioned(path) for seed, (epoch, path) in saved.items()}
        if not saved:
            yield f"{row}: {'diverged' if any(map(diverged, _histories(study, row).values())) else _NOT_RUN}"
    return found


def _panels(histories: Mapping[str, Sequence[History]], columns: Sequence[str] = _LOSSES) -> dict[str, dict[str, Any]]:
    """The curves of each row's longest seeds. A column that no run has gets no panel."""
    panels = {
        _words(column): {
            name: [[epoch[column] for epoch in history] for history in _longest(seeds)]
            for name, seeds in histories.items()
            if column in seeds[0][0]
        }
        for column in columns
    }
    return {title: curves for title, curves in panels.items() if curves}


def _longest(histories: Sequence[History]) -> list[History]:
    """Seeds that are still on their way do not count beside those that are further."""
    furthest = max(map(len, histories), default=0)
    return [history for history in histories if len(history) == furthest]


def _words(column: str) -> str:
    return column.replace("_", " ")
