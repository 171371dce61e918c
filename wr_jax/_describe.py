"""A dry run of a reset."""

import dataclasses
import functools
import html
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._by_value import ByValue
from wr_jax._draw import draw_fresh, rate_of, rehearse, wide
from wr_jax._initializers import ScaledNormal, is_weight
from wr_jax._plan import Generated, Leaf, Plan, Stored
from wr_jax._settings import Initializers, Rates, Settings, Values

_SAMPLE = 2**18


class Row(NamedTuple):
    """One leaf of a `Description`.

    Attributes:
        rate: The share redrawn: the mean of an array, and a schedule's value after one epoch.
        initializer: None for a leaf that is kept.
        std: The standard deviation of its fresh values, if known.
    """

    path: str
    shape: tuple[int, ...]
    rate: float
    initializer: str | None
    std: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """What a reset would do to each weight leaf. Prints as a table, in a terminal and in a notebook."""

    rows: tuple[Row, ...]

    def _cells(self) -> list[tuple[str, ...]]:
        return [Row._fields] + [
            (path or "(array)", str(shape), f"{rate:g}", init or "kept", "" if std is None else f"{std:.3g}")
            for path, shape, rate, init, std in self.rows
        ]

    def _summary(self) -> str:
        total = sum(math.prod(row.shape) for row in self.rows)
        redrawn = sum(math.prod(row.shape) * row.rate for row in self.rows)
        return f"A reset redraws about {redrawn:,.0f} of {total:,} weights ({redrawn / max(total, 1):.1%})."

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*lines, self._summary()])

    def _repr_html_(self) -> str:
        def line(tag: str, row: tuple[str, ...]) -> str:
            cells = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
            return f"<tr>{''.join(cells)}</tr>"

        head, *body = self._cells()
        return f"<table>{line('th', head)}{''.join(line('td', row) for row in body)}</table><p>{self._summary()}</p>"


def describe(params: Any, rates: Rates, initializers: Initializers) -> Description:
    """Shows what a reset would do, and raises what it would raise. `params` may be abstract.

    The spread of `he_normal` and `glorot_normal` is exact. Any other is measured on one draw, of at most
    262,144 values for each leaf.

    Examples:
        >>> from wr_jax import he_normal
        >>> layer = {"kernel": jnp.ones((200, 10)), "bias": jnp.ones(10)}
        >>> describe({"body": layer, "head": layer}, {"head": 0.5}, he_normal())
        path         shape      rate  initializer  std
        body/bias    (10,)      0     kept
        body/kernel  (200, 10)  0     kept
        head/bias    (10,)      0.5   zeros        0
        head/kernel  (200, 10)  0.5   he_normal()  0.1
        A reset redraws about 1,005 of 4,020 weights (25.0%).
    """
    plan, values, flat = Settings(rates, initializers, scheduled=True).plan(params)
    old = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in plan.pick(flat)]
    rehearse(plan, values, old)
    rows = {at: Row(plan.paths[at], x.shape, 0.0, None, None) for at, x in enumerate(flat) if is_weight(x)}
    for leaf, std in zip(plan.leaves, _spreads(plan, values, old), strict=True):
        rate = float(np.mean(np.clip(rate_of(leaf, values, 1), 0, 1)))
        rows[leaf.position] = Row(leaf.path, leaf.shape, rate, _name(leaf), std)
    return Description(tuple(rows.values()))


def _spreads(plan: Plan, values: Values, old: list[Any]) -> list[float | None]:
    known: dict[int, float | None] = {}
    for at, leaf in enumerate(plan.leaves):
        if isinstance(leaf.source, ByValue) and isinstance(leaf.source.fn, ScaledNormal):
            known[at] = leaf.source.fn.std(leaf.shape)
        elif isinstance(leaf.source, Stored):
            array = values.stored[plan.stored.index(leaf.source)]
            known[at] = None if isinstance(array, jax.ShapeDtypeStruct) else float(_std(array))

    @jax.jit
    def measure() -> dict[int, jax.Array]:
        stored, blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), (values.stored, old))
        fresh = draw_fresh(plan, values._replace(stored=stored), blank, jax.random.key(0))
        return {at: _std(array) for at, array in enumerate(fresh) if at not in known}

    known |= {at: float(std) for at, std in measure().items()}
    return [known[at] for at in range(len(old))]


def _std(array: jax.Array) -> jax.Array:
    """Of a corner of the array, so that XLA computes no more than that of a large draw."""
    corner, room = [], _SAMPLE
    for length in reversed(array.shape):
        corner.insert(0, slice(min(length, room)))
        room = max(1, room // max(1, length))
    return jnp.std(array[tuple(corner)].astype(wide(array.dtype)))


def _name(leaf: Leaf) -> str:
    if not isinstance(leaf.source, ByValue):
        return "from_init" if isinstance(leaf.source, Generated) else "from_params"
    fn = leaf.source.fn
    fn = fn.func if isinstance(fn, functools.partial) else fn
    # JAX's initializers are closures, all called `init`, inside the factory that names them.
    return getattr(fn, "__qualname__", repr(fn)).removesuffix(".<locals>.init").rpartition("<locals>.")[2]
