"""A dry run of a reset."""

import dataclasses
import html
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from wr_jax._draw.initializers import FromInit, FromParams, ScaledNormal, TorchLayout, from_init, from_params
from wr_jax._draw.values import at_least_float32
from wr_jax._select.paths import is_weight
from wr_jax._settings import Initializers, Rates, Settings
from wr_jax._sharding import allow_transfers

_SAMPLE = 2**18


class Row(NamedTuple):
    """One leaf of a `Description`.

    Attributes:
        rate: The share redrawn: the mean of an array, and a schedule's value after one epoch.
        initializer: None for a leaf that is kept.
        std: The standard deviation of its fresh values, if known.
        present_std: That of its present values, unless they are abstract.
    """

    path: str
    shape: tuple[int, ...]
    rate: float
    initializer: str | None
    std: float | None
    present_std: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """What a reset would do to each weight leaf. Prints as a table, in a terminal and in a notebook."""

    rows: tuple[Row, ...]

    def _cells(self) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [("path", "shape", "rate", "initializer", "fresh std", "present std")]
        for path, shape, rate, init, *spreads in self.rows:
            shown = ["" if std is None else f"{std:.3g}" for std in spreads]
            cells.append((path or "(array)", str(shape), f"{rate:g}", init or "kept", *shown))
        return cells if any(row.present_std is not None for row in self.rows) else [row[:-1] for row in cells]

    def _summary(self) -> str:
        total = sum(math.prod(row.shape) for row in self.rows)
        redrawn = sum(math.prod(row.shape) * row.rate for row in self.rows)
        return f"A reset redraws about {redrawn:,.0f} of {total:,} weights ({redrawn / max(total, 1):.1%})."

    def __repr__(self) -> str:
        return "\n".join([*text_table(self._cells()), self._summary()])

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
            return f"<tr>{''.join(cells)}</tr>"

        head, *body = self._cells()
        return f"<table>{line('th', head)}{''.join(line('td', row) for row in body)}</table><p>{self._summary()}</p>"


@allow_transfers
def describe(params: Any, rates: Rates, initializers: Initializers) -> Description:
    """Shows what a reset would do, and raises what it would raise. `params` may be abstract.

    The spread of `he_normal` and `glorot_normal` is exact. Any other is measured on one draw. That and a leaf's
    present spread are measured on at most 262,144 values.

    Args:
        params: As for `reset`, or its shapes from `jax.eval_shape`.
        rates: As for `reset_if_due`.
        initializers: As for `reset`.

    Returns:
        A table, whose `rows` have each weight leaf's `path`, `shape`, `rate`, `initializer`, `std` (that of its
        fresh values) and `present_std`.

    Examples:
        >>> from wr_jax import he_normal
        >>> layer = {"kernel": jnp.ones((200, 10)), "bias": jnp.ones(10)}
        >>> describe({"body": layer, "head": layer}, {"head": 0.5}, he_normal())
        path         shape      rate  initializer  fresh std  present std
        body/bias    (10,)      0     kept                    0
        body/kernel  (200, 10)  0     kept                    0
        head/bias    (10,)      0.5   zeros        0          0
        head/kernel  (200, 10)  0.5   he_normal()  0.1        0
        A reset redraws about 1,005 of 4,020 weights (25.0%).
    """
    settings = Settings(rates, initializers, scheduled=True)
    plan, flat = settings.plan(params)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, jnp.result_type(flat[leaf.position])) for leaf in plan.leaves]
    selection, stored = settings.select(plan, shapes, 1), iter(settings.stored(plan))
    measured = [not isinstance(selection.sources[leaf.initializer], ScaledNormal | list) for leaf in plan.leaves]

    @jax.jit
    def measure() -> list[Any]:
        blank, zeros = jax.tree.map(jnp.zeros_like, (shapes, settings.stored(plan)))
        fresh = settings.select(plan, blank, 1, zeros).fresh(blank, jax.random.key(0))
        return [jnp.std(_corner(x)) if needed else None for x, needed in zip(fresh, measured, strict=True)]

    rows = {
        at: Row(plan.paths[at], x.shape, 0.0, None, None, _present_std(x)) for at, x in enumerate(flat) if is_weight(x)
    }
    for leaf, std in zip(plan.leaves, measure(), strict=True):
        init, source = settings.initializers[leaf.initializer][1], selection.sources[leaf.initializer]
        if isinstance(source, ScaledNormal):
            std = source.std(leaf.drawn_shape)
        elif isinstance(init, FromParams):
            std = _present_std(next(stored))
        rate = float(np.mean(np.clip(selection.rates[leaf.rate], 0, 1)))
        std = None if std is None else float(std)
        rows[leaf.position] = Row(leaf.path, leaf.shape, rate, _name(init), std, _present_std(flat[leaf.position]))
    return Description(tuple(rows[at] for at in sorted(rows)))


def text_table(rows: list[Any]) -> list[str]:
    """Rows of strings, as lines with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _present_std(array: Any) -> float | None:
    if isinstance(array, jax.ShapeDtypeStruct | Tracer):
        return None
    shard = array.addressable_data(0) if isinstance(array, jax.Array) else np.asarray(array)
    return float(np.std(np.asarray(_corner(shard)))) if shard.size else 0.0


def _corner(array: Any) -> Any:
    """A part of the array, so that XLA computes no more than that of a large draw."""
    corner, room = [], _SAMPLE
    for length in reversed(array.shape):
        corner.insert(0, slice(min(length, room)))
        room = max(1, room // max(1, length))
    return array[tuple(corner)].astype(at_least_float32(array.dtype))


def _name(fn: Any) -> str:
    if type(fn) is TorchLayout:
        return f"torch_layout({_name(fn.initializer)})"
    fn = {FromInit: from_init, FromParams: from_params}.get(type(fn)) or getattr(fn, "fn", getattr(fn, "func", fn))
    # JAX's initializers are closures, all called `init`, inside the factory that names them.
    return getattr(fn, "__qualname__", repr(fn)).removesuffix(".<locals>.init").rpartition("<locals>.")[2]
