"""Selective weight reinitialisation."""

from collections.abc import Callable
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax import _random
from wr_jax._arguments import as_key
from wr_jax._draw import rate_of, wide
from wr_jax._link import Method, Turn, link_clock, make_link, needed
from wr_jax._plan import Plan
from wr_jax._rule import Draw, Outcome, Rule, apply_rule
from wr_jax._selection import by_path
from wr_jax._settings import Initializers, Rates, Settings
from wr_jax._sharding import automatic, refuse_shards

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
) -> Any:
    """Redraws the least useful weights of each selected leaf.

    The first four arguments are those of `wr.reset`, but a leaf's rate is the method's `k`. 1e-5 is in use. With an
    array of rates, each part of the leaf that has its own rate is judged alone. A leaf with a utility that is not
    finite is left as it is.

    Args:
        grad: The gradient of the loss, with the structure of `params`.
        utility: `abs(w * grad)` for "gradient"; `abs(w)` for "magnitude", which needs no `grad`.
        criterion: "threshold" takes the weights whose utility is at most `k` times the leaf's mean, unless that
            is 0. "fraction" takes the share `k` with the lowest, and sorts the leaf to do so. Chance breaks its ties
            and rounds its count.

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
    plan, values, flat = Settings(rates, initializers, scheduled=False).plan(params)
    return plan.merge(flat, apply_rule(plan, _rule(plan, grad, criterion), values, plan.pick(flat), key)[0])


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
    """`apply_selective_reinit` as a link. The other arguments, and the state, are those of `wr.weights_reset`.

    The last link of a chain never sees the gradient. So for `utility="gradient"`, pass it again:
    `tx.update(grads, opt_state, params, grad=grads)`.
    """
    _check(utility, criterion)
    settings = Settings(rates, initializers, scheduled=True)

    def turn(params: Any, state: Any, extra: dict[str, Any]) -> Turn:
        grad = needed(extra, "grad", "the loss's gradient", "selective_reinit") if utility == "gradient" else None
        return Turn(_rule(settings.plan(params)[0], grad, criterion), state)

    return make_link(Method(settings.plan, turn), rng, link_clock(steps_per_epoch, every, stop_epoch), check)


def _check(utility: str, criterion: str) -> None:
    if utility not in ("gradient", "magnitude"):
        raise ValueError(f'`utility` is {utility!r}, but it must be "gradient" or "magnitude".')
    if criterion not in ("threshold", "fraction"):
        raise ValueError(f'`criterion` is {criterion!r}, but it must be "threshold" or "fraction".')


def _rule(plan: Plan, grad: Any, criterion: Criterion) -> Rule:
    grads = [1.0] * len(plan.leaves) if grad is None else _selected(plan, grad)
    choose = _below_threshold if criterion == "threshold" else _lowest_fraction
    return jax.tree_util.Partial(_reinitialise, jax.tree_util.Partial(choose), grads)


def _selected(plan: Plan, grad: Any) -> list[Any]:
    given = by_path(grad)
    for leaf in plan.leaves:
        if leaf.path not in given or jnp.shape(given[leaf.path]) != leaf.shape:
            raise ValueError(
                f"`grad` has no array of shape {leaf.shape} at {leaf.path!r}. It must have the structure of `params`."
            )
    return [given[leaf.path] for leaf in plan.leaves]


def _reinitialise(choose: Callable[..., jax.Array], grads: list[Any], draw: Draw) -> Outcome:
    leaves = draw.plan.leaves
    refuse_shards(draw.plan.by_path(draw.old))

    def select(arrays: Any) -> list[jax.Array]:
        *columns, words = arrays
        masks = []
        for leaf, w, g, rate in zip(leaves, *columns, strict=True):
            k = jnp.clip(jnp.asarray(rate, jnp.float32), 0, 1)
            utility = jnp.abs(w.astype(wide(w.dtype)) * g)
            chosen = choose(utility, k, _random.fused_key(_random.named(words, f"ties {leaf.path}")))
            masks.append(chosen & jnp.isfinite(utility.mean()))  # A gradient that overflowed ranks nothing.
        return masks

    rates = [rate_of(leaf, draw.values, draw.epoch) for leaf in leaves]
    masks = automatic(select, (draw.old, grads, rates, _random.key_words(draw.key)), like=list(draw.old))
    return Outcome(masks, draw.fresh())


def _below_threshold(utility: jax.Array, k: jax.Array, key: jax.Array) -> jax.Array:
    mean = utility.mean(tuple(range(k.ndim, utility.ndim)), keepdims=True)
    k = _random.lined_up(k, utility.shape)
    return (utility <= k * mean) & (k > 0) & (mean > 0)


def _lowest_fraction(utility: jax.Array, k: jax.Array, key: jax.Array) -> jax.Array:
    k = jnp.broadcast_to(k, utility.shape[: k.ndim]).reshape(-1, 1)
    rows = utility.reshape(len(k), -1)
    # Dead units give many weights a utility of exactly 0. Taken in order, the same ones would go every time.
    tie_key, rounding_key = jax.random.split(key)
    order = jnp.lexsort((jax.random.bits(tie_key, rows.shape, jnp.uint32), rows))
    whole, part = jnp.divmod(k * rows.shape[1], 1)
    count = whole.astype(order.dtype) + (jax.random.uniform(rounding_key, k.shape, jnp.float32) < part)
    taken = (jnp.arange(rows.shape[1]) < count) | (k >= 1)
    return jnp.put_along_axis(jnp.zeros_like(taken), order, taken, 1, inplace=False).reshape(utility.shape)
