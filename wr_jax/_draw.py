"""Masks and fresh values for the leaves of a plan. Called under `jit`, where they fuse into their use."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from wr_jax import _random
from wr_jax._by_value import ByValue
from wr_jax._initializers import FromInit, weights_by_path
from wr_jax._plan import Generated, Leaf, Plan, Stored, check_fresh_shape, check_rate_shape, find
from wr_jax._settings import Values
from wr_jax._sharding import automatic, mesh_of, refuse_shards


def draw_masks(plan: Plan, values: Values, old: Sequence[Any], key: jax.Array, epoch: Any = None) -> list[Any]:
    """Which weights are replaced: `m` in Equation 1."""
    rates = [rate_of(leaf, values, epoch) for leaf in plan.leaves]
    refuse_shards(plan.by_path(old))

    def draw(arrays: Any) -> list[Any]:
        _, words, rates = arrays
        pairs = zip(plan.leaves, rates, strict=True)
        return [_random.bernoulli(_random.named(words, leaf.path), rate, leaf.shape) for leaf, rate in pairs]

    return automatic(draw, (old, _random.key_words(key), rates), like=list(old))


def rate_of(leaf: Leaf, values: Values, epoch: Any) -> Any:
    """A leaf's rate after `epoch` completed epochs."""
    if isinstance(leaf.rate, int):
        return values.rates[leaf.rate]
    rate = jnp.asarray(leaf.rate.fn(epoch))
    check_rate_shape("The value of a schedule in `rates`", rate.shape, leaf.path, leaf.shape)
    return rate


def draw_fresh(plan: Plan, values: Values, old: Sequence[Any], key: jax.Array) -> list[Any]:
    """New values for every weight, `xi` in Equation 1, each with its leaf's dtype and sharding."""
    words = _random.key_words(key)
    given = dict(zip(plan.stored, values.stored, strict=True))
    generated = {}
    for source in dict.fromkeys(leaf.source for leaf in plan.leaves if isinstance(leaf.source, Generated)):
        mine = {leaf: array for leaf, array in zip(plan.leaves, old, strict=True) if leaf.source == source}
        stream = _random.named(words, f"from_init {source.pattern}")
        generated.update(zip(mine, _generate(source.init, list(mine), list(mine.values()), stream), strict=True))

    ready = [given[leaf.source] if isinstance(leaf.source, Stored) else generated.get(leaf) for leaf in plan.leaves]

    def draw(arrays: Any) -> list[Any]:
        old, ready, words = arrays
        return [
            (_call(leaf, array.dtype, words) if fresh is None else fresh).astype(array.dtype)
            for leaf, array, fresh in zip(plan.leaves, old, ready, strict=True)
        ]

    return automatic(draw, (old, ready, words), like=list(old))


def rehearse(plan: Plan, values: Values, old: Sequence[Any]) -> None:
    """Raises now what the first reset would raise, and computes nothing."""
    _rehearsal.trace(plan, values, old)


@functools.partial(jax.jit, static_argnums=0)
def _rehearsal(plan: Plan, values: Values, old: Sequence[Any]) -> Any:
    key = jax.random.key(0)
    return draw_masks(plan, values, old, key, jnp.int32(1)), draw_fresh(plan, values, old, key)


def wide(dtype: Any) -> Any:
    """`dtype`, or float32 if that is wider."""
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def _call(leaf: Leaf, dtype: Any, words: jax.Array) -> jax.Array:
    assert isinstance(leaf.source, ByValue)
    init = leaf.source.fn
    _check_signature(init, leaf.path)
    # Drawn in bfloat16 itself, He's initializer has only 128 distinct values.
    fresh = init(_random.fused_key(_random.named(words, leaf.path)), leaf.shape, wide(dtype))
    fresh = fresh.unbox() if hasattr(fresh, "unbox") else fresh  # From `nn.with_partitioning`.
    check_fresh_shape("The initializer", jnp.shape(fresh), leaf.path, leaf.shape)
    return jnp.asarray(fresh)


def _check_signature(init: Any, path: str) -> None:
    signature = inspect.signature(init)
    if next(iter(signature.parameters), "") in ("in_axis", "scale", "stddev", "value"):
        raise TypeError(
            f"`initializers` holds a function that makes initializers for {path!r}. Call it, as in `wr.he_normal()`."
        )
    try:
        signature.bind("key", "shape", "dtype")
    except TypeError:
        raise TypeError(
            f"The function in `initializers` for {path!r} must take (key, shape, dtype). If it maps a key to "
            "the parameters, wrap it in `wr.from_init`."
        ) from None


def _generate(init: FromInit, leaves: Sequence[Leaf], old: list[Any], words: jax.Array) -> list[Any]:
    """Runs a model's own initialisation. `jit` drops the layers that are not among `leaves`."""

    def run(key: jax.Array) -> list[Any]:
        jaxpr = select.trace(key).jaxpr.jaxpr
        uses_key = any(var is jaxpr.invars[0] for equation in jaxpr.eqns for var in equation.invars)
        if not uses_key and "random_bits" in str(jaxpr):
            raise ValueError(
                "The function of `from_init` ignores its key, so every reset would repeat one draw. Pass that key to "
                "the model. To return to fixed values, use `wr.from_params`."
            )
        return select(key)

    @jax.jit
    def select(key: jax.Array) -> list[Any]:
        arrays = weights_by_path(init.init.fn(key))
        for leaf in leaves:
            find("`from_init`", leaf.path, list(arrays))
            check_fresh_shape("`from_init`", arrays[leaf.path].shape, leaf.path, leaf.shape)
        return [jnp.asarray(arrays[leaf.path]) for leaf in leaves]

    if mesh_of(old).explicit_axes:
        # A model that places its own arrays needs the axes explicit, and JAX's own key. The bits are the same.
        placed = run(jax.random.wrap_key_data(words, impl="threefry2x32"))
        if any(any(jax.typeof(array).sharding.spec) for array in placed):
            return placed
    return automatic(lambda arrays: run(_random.fused_key(arrays[1])), (old, words), like=old)
