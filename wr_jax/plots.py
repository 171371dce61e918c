"""Results in, matplotlib figures out. Needs matplotlib, which the extra `experiments` installs."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from wr_jax.analysis import Histogram, Landscape, MomentComparison

if TYPE_CHECKING:  # The other plots need no Optuna.
    from wr_jax.search import Result


def plot_curves(
    panels: Mapping[str, Mapping[str, ArrayLike]], *, styles: Mapping[str, Mapping[str, Any]] = {}
) -> Figure:
    """Values by epoch, a panel for each quantity.

    Args:
        panels: For each quantity, such as "test loss", the curve of each run. A curve of shape (seeds, epochs)
            is drawn as its mean, in a band from its lowest to its highest seed.
        styles: Keywords for `Axes.plot`, by run.
    """
    figure, (axes,) = _grid(1, len(panels), width=5)
    runs = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    for axis, (quantity, curves) in zip(axes, panels.items(), strict=True):
        for name, curve in curves.items():
            _band(axis, np.atleast_2d(curve), name, {"color": f"C{runs.index(name)}", **styles.get(name, {})})
        axis.set(xlabel="epoch", ylabel=_literal(quantity))
    _legend(figure, axes[0])
    return figure


def plot_diagnostics(history: Sequence[Mapping[str, Any]] | Mapping[str, Any], *, every: int = 1) -> Figure:
    """What `wr.diagnose` measured over time: a panel for each measure, and a curve for each group of units.

    A group of several layers is drawn as their mean, in a band from the lowest to the highest.

    Args:
        history: A list of results of `wr.diagnose`, or one whose arrays have time first, as `lax.scan` stacks them.
        every: The number of steps from one result to the next.
    """
    if not history:
        raise ValueError("`history` is empty. It must hold results of `wr.diagnose`.")
    groups = history if isinstance(history, Mapping) else jax.tree.map(lambda *each: np.stack(each), *history)
    measures = list(next(iter(groups.values())))
    figure, rows = _grid((len(measures) + 2) // 3, min(3, len(measures)), width=4)
    for axis, measure in zip(rows.flat, measures, strict=False):
        for name, group in groups.items():
            _band(axis, np.reshape(group[measure], (len(group[measure]), -1)).T, name, {}, every)
        axis.set(xlabel="step", ylabel=measure)
    for axis in rows.flat[len(measures) :]:
        axis.remove()
    _legend(figure, rows[0, 0])
    return figure


def plot_search(result: "Result") -> Figure:
    """The validation loss with no resets, and with the four best settings of a search."""
    plain = result.trials[0]
    shown = [plain, *[trial for trial in result.ranked if trial is not plain][:4]]
    curves = {textwrap.fill(str(trial.setting), 40): trial.losses for trial in shown}
    figure = plot_curves({"validation loss": curves}, styles={"no resets": {"color": "k", "linestyle": "--"}})
    figure.set_figwidth(10)
    return figure


def plot_configurations(names: Sequence[str], losses: Mapping[str, ArrayLike]) -> Figure:
    """Each kind of loss against the configuration (Figure 1). A NaN leaves a gap."""
    figure, ((axis,),) = _grid(1, 1, width=7)
    for name, values in losses.items():
        axis.plot(values, marker="o", label=_literal(name))
    axis.set_xticks(range(len(names)), map(_literal, names))
    axis.set(xlabel="configuration", ylabel="loss")
    _legend(figure, axis)
    return figure


def plot_landscapes(landscapes: Mapping[str, Landscape]) -> Figure:
    """A row of contour plots for each landscape, with its trajectories, and a star at the lowest loss."""
    figure, rows = _grid(len(landscapes), max(len(each.losses) for each in landscapes.values()), width=5)
    for axes, (title, landscape) in zip(rows, landscapes.items(), strict=True):
        for axis, (name, grid) in zip(axes, landscape.losses.items(), strict=False):
            # Levels at quantiles show the valley, where even ones would show only its walls.
            levels = np.unique(np.quantile(grid[np.isfinite(grid)], np.linspace(0, 1, 15)))
            levels = levels if len(levels) > 1 else levels + np.array([-1, 1])
            contours = axis.contourf(
                landscape.xs, landscape.ys, grid, levels, cmap="Blues_r", norm=BoundaryNorm(levels, 256)
            )
            figure.colorbar(contours, ax=axis, format="%.3g")
            for colour, (label, path) in enumerate(landscape.trajectories.items()):
                style = {"color": ("C3", "C1", "C2", "C4")[colour % 4]}
                axis.plot(*path.T, marker=".", label=_literal(label), **style)
                axis.annotate(
                    "", path[-1], path[-2:][0], arrowprops={"arrowstyle": "-|>", "mutation_scale": 20, **style}
                )
            row, column = np.unravel_index(np.nanargmin(grid), grid.shape)
            axis.plot(landscape.xs[column], landscape.ys[row], "*", color="gold", mec="k", ms=14, clip_on=False)
            first, second = (f"component {n} ({share:.0%})" for n, share in enumerate(landscape.explained, 1))
            axis.set(title=_literal(f"{title}: {name}"), xlabel=first, ylabel=second)
            if len(landscape.trajectories) > 1:
                axis.legend()
    return figure


def plot_histograms(histograms: Mapping[str, Histogram]) -> Figure:
    """Weights against their initializer's density (Figure 3), two panels to a row."""
    figure, rows = _grid((len(histograms) + 1) // 2, min(2, len(histograms)), width=5)
    for axis, (title, histogram) in zip(rows.flat, histograms.items(), strict=False):
        axis.stairs(histogram.density, histogram.edges, fill=True, alpha=0.6, label="weights")
        axis.stairs(histogram.init_density, histogram.edges, color="k", label="initializer")
        axis.set(title=_literal(title), xlabel="value", ylabel="density")
    for axis in rows.flat[len(histograms) :]:
        axis.remove()
    _legend(figure, rows[0, 0])
    return figure


def plot_moments(comparisons: Sequence[MomentComparison]) -> Figure:
    """Each leaf's mean and variance before a reset, and after it as predicted and as measured."""
    figure, (axes,) = _grid(1, 2, width=5)
    places = np.arange(len(comparisons))
    for axis, moment, label in zip(axes, ("mean", "var"), ("mean", "variance"), strict=True):
        for shift, when in enumerate(("before", "predicted", "measured"), -1):
            values = [getattr(getattr(each, when), moment) for each in comparisons]
            axis.bar(places + shift / 4, values, 1 / 4, label=when)
        axis.set_xticks(places, [_literal(f"{each.path}\nrate {each.rate:g}") for each in comparisons])
        axis.set(ylabel=label)
    _legend(figure, axes[0])
    return figure


def plot_periods(periods: Mapping[str, ArrayLike]) -> Figure:
    """Mean periods of loss curves (Figure 7). An empty one is marked in the legend."""
    figure, ((axis,),) = _grid(1, 1, width=8)
    for name, period in periods.items():
        _band(axis, np.atleast_2d(period), name if np.size(period) else f"{name}: no sharp drop", {})
    axis.set(xlabel="epoch of the period", ylabel="mean loss")
    if not any(map(np.size, periods.values())):
        axis.set(xticks=[], yticks=[])
        axis.text(0.5, 0.5, "No curve has periods.", ha="center", transform=axis.transAxes)
    _legend(figure, axis)
    return figure


class _Shown(Figure):
    """A notebook shows a plain `Figure` only once pyplot has drawn something."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def _grid(rows: int, columns: int, *, width: float) -> tuple[Figure, Any]:
    figure = _Shown(figsize=(width * columns + 1, 3.6 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _band(axis: Any, seeds: np.ndarray, name: str, style: Mapping[str, Any], every: int = 1) -> None:
    epochs = every * np.arange(1, seeds.shape[1] + 1)
    (line,) = axis.plot(epochs, seeds.mean(0), label=_literal(name), marker="." if len(epochs) < 10 else "", **style)
    if len(seeds) > 1:
        axis.fill_between(epochs, seeds.min(0), seeds.max(0), color=line.get_color(), alpha=0.2, linewidth=0)
    axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _legend(figure: Figure, axis: Any) -> None:
    figure.legend(*axis.get_legend_handles_labels(), loc="outside right upper", frameon=False)


def _literal(text: str) -> str:
    """matplotlib reads `$` as the start of mathematics, and hides a label that starts with `_`."""
    return " " * text.startswith("_") + text.replace("$", r"\$")
