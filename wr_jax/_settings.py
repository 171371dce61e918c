"""Checks `rates` and `initializers`, and splits them into a static plan and arrays."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from wr_jax._arguments import ORDER
from wr_jax._by_value import ByValue
from wr_jax._initializers import FromInit, FromParams, ScaledNormal, is_weight
from wr_jax._plan import Plan, Shape, StoredShapes, Tie, make_plan
from wr_jax._selection import WHOLE_TREE, by_pattern

Rates = chex.Numeric | Sequence[float] | Callable[[Any], Any] | Mapping[Any, Any]
Initializers = Callable[..., Any] | FromInit | FromParams | Mapping[Any, Any]

NO_INITIALIZERS: Any = object()  # Not None, which from a user is a mistake.


class Values(NamedTuple):
    """The arrays of a reset: one per pattern of `rates`, and one per entry of `Plan.stored`."""

    rates: tuple[Any, ...]
    stored: tuple[Any, ...]


class Settings:
    """`rates` and `initializers`, checked as far as they can be without the parameters."""

    def __init__(self, rates: Rates, initializers: Initializers, *, scheduled: bool) -> None:
        self._rates = [(pattern, _rate(pattern, rate, scheduled)) for pattern, rate in by_pattern(rates)]
        self._rate_kinds = tuple([(pattern, _rate_kind(rate)) for pattern, rate in self._rates])
        self._rate_values = tuple([None if type(rate) is ByValue else rate for _, rate in self._rates])
        self._initializers, self._initializer_kinds = [], None
        if initializers is not NO_INITIALIZERS:
            self._initializers = [(p, _initializer(p, init)) for p, init in by_pattern(initializers)]
            self._initializer_kinds = tuple([(p, _initializer_kind(init)) for p, init in self._initializers])

    def plan(self, params: Any) -> tuple[Plan, Values, list[Any]]:
        """The plan for `params`, the arrays that go with it, and all the leaves of `params`."""
        flat, treedef = jax.tree_util.tree_flatten(params)
        shapes = tuple([leaf.shape if is_weight(leaf) else None for leaf in flat])
        plan = make_plan(treedef, shapes, self._rate_kinds, self._initializer_kinds)
        for tie in plan.ties:
            self._check(tie)
        stored = tuple([self._initializers[at][1].arrays[array] for at, array in plan.stored])
        return plan, Values(self._rate_values, stored), flat

    def _check(self, tie: Tie) -> None:
        given = self._rates if tie.argument == "rates" else self._initializers
        (first, a), (second, b) = given[tie.first], given[tie.second]
        traced = isinstance(a, Tracer) or isinstance(b, Tracer)
        if a is not b and (traced or not np.array_equal(a, b)):
            raise ValueError(
                f"`{tie.argument}` patterns {first!r} and {second!r} match {tie.path!r} equally well, and "
                f"their values {'are traced' if traced else 'differ'}. Add a more exact pattern for it."
            )


def _rate(pattern: str, rate: Any, scheduled: bool) -> Any:
    """A checked rate: a float, an array, a tracer or a schedule."""
    if type(rate) is float and 0 <= rate <= 1:
        return rate
    where = _where("rates", pattern)
    if callable(rate) and not _is_initializer(rate) and not _is_model(rate):
        if not scheduled:
            raise TypeError(
                f"{where} is a function. Only `reset_if_due` and `weights_reset` know the epoch and can read "
                f"a schedule; here, pass its value. {ORDER}"
            )
        return ByValue(rate)
    parts = jax.tree.leaves(rate) if isinstance(rate, list | tuple) else [rate]
    if not all(map(_is_numeric, parts)):
        raise TypeError(f"{where} must be a number, an array or a mapping, not {_show(rate)}. {ORDER}")
    if any(isinstance(part, Tracer) for part in parts):
        return jnp.asarray(rate)
    array = np.array(rate, np.float64)
    if not np.all((array >= 0) & (array <= 1)):
        raise ValueError(f"{where} is {rate}, but a rate is the share of weights to redraw: from 0 to 1.")
    return float(array) if isinstance(rate, numbers.Real) else array


def _rate_kind(rate: Any) -> Shape | ByValue | None:
    if type(rate) is float:
        return () if rate else None
    return rate if type(rate) is ByValue else rate.shape


def _initializer(pattern: str, init: Any) -> Any:
    """A checked initializer: a `FromInit`, a `FromParams` or a function of a shape."""
    if type(init) is FromInit or type(init) is FromParams:
        return init
    if type(init) is ScaledNormal or (callable(init) and not _is_model(init)):
        return ByValue(init)
    fix = "For stored values use `wr.from_params(tree)`." if _is_model(init) else ORDER
    raise TypeError(
        f"{_where('initializers', pattern)} must be an initializer such as `wr.from_init(fn)` or "
        f"`wr.he_normal()`, or a mapping, not {_show(init)}. {fix}"
    )


def _initializer_kind(init: Any) -> ByValue | FromInit | StoredShapes:
    if type(init) is FromParams:
        return StoredShapes(init.paths, tuple([array.shape for array in init.arrays]))
    return init


def _is_numeric(value: Any) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))
    return isinstance(value, numbers.Real)


def _is_initializer(fn: Any) -> bool:
    return str(getattr(fn, "__module__", "")).endswith("initializers")


def _is_model(value: Any) -> bool:
    """Whether this is a tree of weights. An Equinox or NNX model is one, and is callable too."""
    return not isinstance(value, functools.partial) and any(map(is_weight, jax.tree.leaves(value)))


def _where(argument: str, pattern: str) -> str:
    return f"`{argument}`" if pattern == WHOLE_TREE else f"`{argument}` pattern {pattern!r}"


def _show(value: Any) -> str:
    if callable(value) and _is_initializer(value):
        return "an initializer"
    return repr(value) if isinstance(value, str | numbers.Real | None) else f"a {type(value).__name__}"
