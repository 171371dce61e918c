"""Selective weight reinitialisation."""

import functools
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax._arguments import as_key
from wr_jax._draw.random import key_words, lined_up, named, wrap_words
from wr_jax._draw.values import Selection, at_least_float32
from wr_jax._optax.transformation import Transformation
from wr_jax._reset import apply_rule
from wr_jax._select.paths import by_path
from wr_jax._select.plan import Plan
from wr_jax._select.roles import is_embedding
from wr_jax._settings import Initializers, Rates, Settings
from wr_jax._sharding import refuse_shards, with_auto_axes
from wr_jax._timing import make_clock
from wr_jax.methods._options import gradient_of

Utility = Literal["gradient", "magnitude"]
Criterion = Literal["threshold", "fraction"]


def apply_selective_reinit(
    params: Any,
    rng: chex.PRNGKey,
    rates: Rates,
    initializers: Initializers,
    *,
    grad: Any = None,
    utility: Utility = "gradient",
    criterion: Criterion = "threshold",
    return_mask: bool = False,
) -> Any:
    """Redraws the least useful weights of each selected leaf.

    A leaf's rate is the method's `k`, and 1e-5 is in use. With an array of rates, each part of the leaf that has its
    own rate is judged alone. A leaf with a utility that is not finite is left as it is, and so are the rows
    of an embedding that the batch lacks.

    Args:
        params: As for `wr.reset`.
        rng: As for `wr.reset`.
        rates: As for `wr.reset`.
        initializers: As for `wr.reset`.
        grad: The gradient of the loss, with the structure of `params`.
        utility: `abs(w * grad)` for "gradient"; `abs(w)` for "magnitude", which needs no `grad`.
        criterion: "threshold" takes the weights whose utility is at most `k` times the leaf's mean, unless that
            is 0. "fraction" takes the share `k` with the lowest, and sorts the leaf to do so. Chance breaks its ties
            and rounds its count.
        return_mask: As for `wr.reset`.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> w, grad, ones = jnp.array([3.0, 4.0, 5.0]), jnp.array([1.0, 0.0, 1.0]), jax.nn.initializers.ones
        >>> print(apply_selective_reinit(w, jax.random.key(0), 1e-5, ones, grad=grad))
        [3. 1. 5.]

    References:
        Hernandez-Garcia, Dohare, Luo and Sutton, "Reinitializing Weights vs Units for Maintaining Plasticity in
        Neural Networks", 2025.
    """
    key = as_key(rng)
    _check(utility, criterion)
    if (utility == "gradient") == (grad is None):
        raise ValueError('Pass `grad` for `utility="gradient"`, and none for `utility="magnitude"`.')
    settings = Settings(rates, initializers)
    inputs = {"grads": _selected(settings.plan(params)[0], grad)}
    return apply_rule(_RULES[criterion], settings, params, key, inputs, return_mask=return_mask)


def selective_reinit(
    rates: Rates,
    initializers: Initializers,
    *,
    utility: Utility = "gradient",
    criterion: Criterion = "threshold",
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_selective_reinit` as an optax transformation, with the timing of `wr.weights_reset`.

    `wr.with_restart` hands it the gradient. At the end of a plain chain it sees none, so for `utility="gradient"`
    pass that again: `tx.update(grads, opt_state, params, grad=grads)`.

    Args:
        rates: As for `wr.weights_reset`.
        initializers: As for `wr.weights_reset`.
        utility: As for `apply_selective_reinit`.
        criterion: As for `apply_selective_reinit`.
        rng: As for `wr.weights_reset`.
        steps_per_epoch: As for `wr.weights_reset`.
        every: As for `wr.weights_reset`.
        stop_epoch: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`.

    Examples:
        >>> from wr_jax import he_normal, with_restart
        >>> reset = selective_reinit(1e-5, he_normal(), rng=jax.random.key(0), steps_per_epoch=2048)
        >>> tx = with_restart(optax.adam(1e-3), reset)
    """
    _check(utility, criterion)
    settings = Settings(rates, initializers, scheduled=True)

    def inputs(params: Any, extra: Any) -> dict[str, Any]:
        grad = gradient_of(extra, "selective_reinit") if utility == "gradient" else None
        return {"grads": _selected(settings.plan(params)[0], grad)}

    clock = make_clock(steps_per_epoch, every, stop_epoch)
    return Transformation(_RULES[criterion], settings, clock, rng, check, inputs).as_optax()


def _check(utility: str, criterion: str) -> None:
    if utility not in ("gradient", "magnitude"):
        raise ValueError(f'`utility` is {utility!r}, but it must be "gradient" or "magnitude".')
    if criterion not in ("threshold", "fraction"):
        raise ValueError(f'`criterion` is {criterion!r}, but it must be "threshold" or "fraction".')


def _selected(plan: Plan, grad: Any) -> list[Any]:
    if grad is None:
        return [None] * len(plan.leaves)
    given = by_path(grad)
    for leaf in plan.leaves:
        if leaf.path not in given or jnp.shape(given[leaf.path]) != leaf.shape:
            raise ValueError(
                f"`grad` has no array of shape {leaf.shape} at {leaf.path!r}. It must have the structure of `params`."
            )
    return [given[leaf.path] for leaf in plan.leaves]


def _reinitialise(choose: Any, selection: Selection, weights: list[Any], key: Any, state: None, *, grads: Any) -> Any:
    refuse_shards(selection.plan.by_path(weights))

    def select(arrays: Any) -> list[jax.Array]:
        weights, grads, rates, words = arrays
        masks = []
        for leaf, w, g in zip(selection.plan.leaves, weights, grads, strict=True):
            k, w = jnp.clip(jnp.asarray(rates[leaf.rate], jnp.float32), 0, 1), w.astype(at_least_float32(w.dtype))
            utility = jnp.abs(w if g is None else w * g.astype(w.dtype))
            is_ranked = jnp.isfinite(utility.mean())  # A gradient that overflowed ranks nothing.
            if g is not None and is_embedding(leaf.path):  # Nor does that of a row which the batch lacks.
                is_ranked = is_ranked & jnp.any(g != 0, -1, keepdims=True)
            masks.append(choose(utility, k, wrap_words(named(words, f"ties {leaf.path}"))) & is_ranked)
        return masks

    masks = with_auto_axes(select, (weights, grads, selection.rates, key_words(key)), like=weights)
    return masks, selection.fresh(weights, key), state


def _below_threshold(utility: jax.Array, k: jax.Array, key: jax.Array) -> jax.Array:
    mean = utility.mean(tuple(range(k.ndim, utility.ndim)), keepdims=True)
    k = lined_up(k, utility.shape).astype(utility.dtype)
    return (utility <= k * mean) & (k > 0) & (mean > 0)


def _lowest_fraction(utility: jax.Array, k: jax.Array, key: jax.Array) -> jax.Array:
    k = jnp.broadcast_to(k, utility.shape[: k.ndim]).reshape(-1, 1)
    rows = utility.reshape(len(k), -1)
    # Dead units give many weights a utility of exactly 0. Taken in order, the same ones would go every time.
    tie_key, rounding_key = jax.random.split(key)
    order = jnp.lexsort((jax.random.bits(tie_key, rows.shape, jnp.uint32), rows))
    whole, part = jnp.divmod(k * rows.shape[1], 1)
    count = whole.astype(order.dtype) + (jax.random.uniform(rounding_key, k.shape, jnp.float32) < part).astype(
        order.dtype
    )
    taken = (jnp.arange(rows.shape[1], dtype=order.dtype)[None] < count) | (k >= 1)
    return jnp.put_along_axis(jnp.zeros_like(taken), order, taken, 1, inplace=False).reshape(utility.shape)


_RULES = {
    "threshold": functools.partial(_reinitialise, _below_threshold),
    "fraction": functools.partial(_reinitialise, _lowest_fraction),
}
