"""Checks `rates` and `initializers`, and matches them to the parameters."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from wr_jax._arguments import ORDER
from wr_jax._draw.functions import trace_initializer
from wr_jax._draw.initializers import FromInit, FromParams, JaxInitializer, ScaledNormal, TorchLayout, by_value, kind_of
from wr_jax._draw.values import Selection
from wr_jax._select.paths import WHOLE_TREE, by_pattern, is_weight
from wr_jax._select.plan import Plan, check_rate_shape, make_plan, pick_fresh

Rates = chex.Numeric | Sequence[float] | Callable[[Any], Any] | Mapping[Any, Any]
Initializers = Callable[..., Any] | FromInit | FromParams | TorchLayout | Mapping[Any, Any]

NO_INITIALIZERS: Any = object()  # Not None, which from a user is a mistake.
_DRAWS = jax.jit(lambda selection, *arguments: (selection.masks(*arguments), selection.fresh(*arguments)))
_CONSTANTS = [("", by_value(jax.nn.initializers.ones)), ("", by_value(jax.nn.initializers.zeros))]


class Settings:
    """`rates` and `initializers`, checked as far as they can be without the parameters."""

    def __init__(self, rates: Rates, initializers: Initializers, *, scheduled: bool = False) -> None:
        self.rates = [(pattern, _rate(pattern, rate, scheduled)) for pattern, rate in by_pattern(rates)]
        pairs = () if initializers is NO_INITIALIZERS else by_pattern(initializers)
        given = [(pattern, _initializer(pattern, init)) for pattern, init in pairs]
        self.initializers = given + _CONSTANTS  # The last two have the places `ONES` and `ZEROS`.
        shapes = [(p, None if type(r) is float and not r else getattr(r, "shape", ())) for p, r in self.rates]
        kinds = [(pattern, kind_of(init)) for pattern, init in given]
        self._kinds = tuple(shapes), None if initializers is NO_INITIALIZERS else tuple(kinds)

    def plan(self, params: Any) -> tuple[Plan, list[Any]]:
        """Which leaves of `params` are selected, and all its leaves."""
        flat, treedef = jax.tree.flatten(params)
        shapes = [leaf.shape if is_weight(leaf) else float if type(leaf) is float else None for leaf in flat]
        if shapes.count(None) == len(shapes):
            raise TypeError(f"`params` holds no floating-point array. {_what_to_pass(flat)}")
        plan = make_plan(treedef, tuple(shapes), *self._kinds)
        for argument, one, other, path in plan.ties:
            (first, a), (second, b) = getattr(self, argument)[one], getattr(self, argument)[other]
            traced = isinstance(a, Tracer) or isinstance(b, Tracer)
            if getattr(a, "fn", a) is not getattr(b, "fn", b) and (traced or not np.array_equal(a, b)):
                raise ValueError(
                    f"`{argument}` patterns {first!r} and {second!r} match {path!r} equally well, and "
                    f"their values {'are traced' if traced else 'differ'}. Add a more exact pattern for it."
                )
        return plan, flat

    def stored(self, plan: Plan) -> list[Any]:
        """The arrays of `from_params` that `plan` needs, in the order of its leaves."""
        trees = {at: init.arrays for at, (_, init) in enumerate(self.initializers) if type(init) is FromParams}
        return [pick_fresh("`from_params`", trees[x.initializer], x) for x in plan.leaves if x.initializer in trees]

    def select(self, plan: Plan, weights: Sequence[Any], epoch: Any = None, stored: Any = None) -> Selection:
        """What a rule needs after `epoch` completed epochs. Users' functions are called here, outside any cache."""
        rates = [jnp.asarray(rate(epoch)) if callable(rate) else rate for _, rate in self.rates]
        stored, sources = iter(self.stored(plan) if stored is None else stored), {}
        for leaf in plan.leaves:
            if callable(self.rates[leaf.rate][1]):
                check_rate_shape("The value of a schedule in `rates`", rates[leaf.rate].shape, leaf.path, leaf.shape)
            if type(init := self.initializers[at := leaf.initializer][1]) is FromParams:
                sources.setdefault(at, []).append(next(stored))
            elif at not in sources:
                init = init.initializer if type(init) is TorchLayout else init
                is_fixed, leaves = type(init) in (ScaledNormal, JaxInitializer), plan.by_initializer[at]
                sources[at] = init if is_fixed else trace_initializer(init, leaves, plan.by_path(weights))
        return Selection(plan, rates, sources)

    def validate(self, plan: Plan, weights: Sequence[Any]) -> None:
        """Raises now what the first reset would raise, and computes nothing."""
        _DRAWS.trace(self.select(plan, weights, jnp.int32(1)), weights, jax.random.key(0))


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
        return rate
    parts = jax.tree.leaves(rate) if isinstance(rate, list | tuple) else [rate]
    if not all(map(_is_numeric, parts)):
        raise TypeError(f"{where} must be a number, an array or a mapping, not {_show(rate)}. {ORDER}")
    if any(isinstance(part, Tracer) for part in parts):
        return jnp.asarray(rate)
    array = np.array(rate, np.float64)
    if not np.all((array >= 0) & (array <= 1)):
        raise ValueError(f"{where} is {rate}, but a rate is the share of weights to redraw: from 0 to 1.")
    return float(array) if isinstance(rate, numbers.Real) else array


def _initializer(pattern: str, init: Any) -> Any:
    """A checked initializer: a `FromInit`, a `FromParams` or a function of a shape."""
    if type(init) is TorchLayout:
        return TorchLayout(_initializer(pattern, init.initializer))
    if fixed := init if type(init) in (ScaledNormal, FromInit, FromParams) else by_value(init):
        return fixed
    where = _where("initializers", pattern)
    if not callable(init) or _is_model(init):
        fix = "For stored values use `wr.from_params(tree)`." if _is_model(init) else ORDER
        raise TypeError(
            f"{where} must be an initializer such as `wr.from_init(fn)` or `wr.he_normal()`, or a mapping, not "
            f"{_show(init)}. {fix}"
        )
    if next(iter((signature := inspect.signature(init)).parameters), "") in ("in_axis", "scale", "stddev", "value"):
        raise TypeError(f"{where} is a function that makes initializers. Call it, as in `wr.he_normal()`.")
    try:
        signature.bind("key", "shape", "dtype")
    except TypeError:
        fix = "If it maps a key to the parameters, wrap it in `wr.from_init`."
        raise TypeError(f"{where} must take (key, shape, dtype). {fix}") from None
    return init


def _what_to_pass(leaves: Sequence[Any]) -> str:
    libraries = {base.__module__.partition(".")[0] for leaf in leaves for base in type(leaf).__mro__}
    if "keras" in libraries:
        return "For a Keras model, pass `{v.path: v.value for v in model.trainable_weights}`, and `assign` the result."
    if "torch" in libraries:
        return "For a PyTorch model, pass `{name: x.cpu().numpy() for name, x in model.state_dict().items()}`."
    return ORDER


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
