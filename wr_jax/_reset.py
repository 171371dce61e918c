"""The pure forms of Weights Reset."""

import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._arguments import as_key, check_counter
from wr_jax._branch import when
from wr_jax._clock import Clock, make_clock
from wr_jax._draw import draw_masks, rehearse
from wr_jax._initializers import ARRAY_TYPES, is_weight
from wr_jax._plan import Plan
from wr_jax._rule import Draw, redraw, replaced
from wr_jax._settings import NO_INITIALIZERS, Initializers, Rates, Settings, Values


def reset(params: Any, rng: chex.PRNGKey, rates: Rates, initializers: Initializers) -> Any:
    """Redraws a random share of the selected weights.

    Equation 1 of the paper: `w <- w (1 - m) + xi m`, with `m ~ Bernoulli(rate)` and `xi` from the initializer.

    Args:
        params: A tree of parameters. It is not consumed.
        rng: A key. Pass a new one each time: reusing one draw destroys the method.
        rates: The share to redraw: a number for the whole tree, or a mapping from patterns such as
            `"dense"`, `"block_*/mlp"` or `"**/bias"` to numbers or arrays.
        initializers: Where fresh values come from: `from_init(fn)`, `from_params(tree)`, an initializer in
            the style of `jax.nn.initializers`, or a mapping from patterns to those.

    Returns:
        A tree with the structure, dtypes and shardings of `params`. Kept weights are bit-identical.

    Examples:
        >>> params = {"body": jnp.ones(2), "head": jnp.ones(2)}
        >>> after = reset(params, jax.random.key(0), {"head": 1.0}, {"head": jax.nn.initializers.zeros})
        >>> print(after["body"], after["head"])
        [1. 1.] [0. 0.]

    References:
        Plusch, Arsenyev-Obraztsov and Kochueva, "The Weights Reset Technique for Deep Neural Networks
        Implicit Regularization", Computation 11(8), 148, 2023.
    """
    key = as_key(rng)
    plan, values, flat = Settings(rates, initializers, scheduled=False).plan(params)
    return plan.merge(flat, _reset(plan, values, plan.pick(flat), key))


def reset_mask(params: Any, rng: chex.PRNGKey, rates: Rates) -> Any:
    """The weights that `reset` replaces for this `rng`, whatever the initializers, as a tree of booleans.

    Use it to treat a target network or an EMA copy alike.

    Examples:
        >>> print(reset_mask({"a": jnp.ones(2), "b": jnp.ones(2)}, jax.random.key(0), {"b": 1.0})["b"])
        [ True  True]
    """
    key = as_key(rng)
    plan, values, flat = Settings(rates, NO_INITIALIZERS, scheduled=False).plan(params)
    weights = [leaf if is_weight(leaf) else None for leaf in flat]
    masks = _masks(plan, values, weights, key)
    for position, leaf in enumerate(flat):
        if weights[position] is None:
            masks[position] = jnp.zeros(leaf.shape, bool) if isinstance(leaf, ARRAY_TYPES) else False
    return plan.treedef.unflatten(masks)


def reset_if_due(
    params: Any,
    rng: chex.PRNGKey,
    rates: Rates,
    initializers: Initializers,
    *,
    step: int | jax.Array,
    steps_per_epoch: int,
    every: int = 1,
    stop_epoch: int | None = None,
) -> Any:
    """Resets if `step` begins an epoch. Call it at the top of a training step, before the gradient.

    After `e` completed epochs it is `reset(params, jax.random.fold_in(rng, e), ...)`, provided that `e >= 1`,
    `e % every == 0` and `e < stop_epoch`. On other steps it costs nothing.

    Args:
        params: As for `reset`.
        rng: The same key on every step.
        rates: As for `reset`. A rate may also be an optax schedule of `e`.
        initializers: As for `reset`.
        step: The number of updates done so far, traced or not.
        steps_per_epoch: The number of updates in an epoch.
        every: The number of epochs from one reset to the next.
        stop_epoch: No reset happens once this many epochs are complete.

    Examples:
        >>> args = jnp.ones(1), jax.random.key(0), 1.0, jax.nn.initializers.zeros
        >>> [reset_if_due(*args, step=step, steps_per_epoch=2).item() for step in range(5)]
        [1.0, 1.0, 0.0, 1.0, 0.0]
    """
    key = as_key(rng)
    clock = make_clock(steps_per_epoch, every, stop_epoch)
    if clock.steps_per_epoch is None:
        raise TypeError("`steps_per_epoch` must be a whole number. Where epochs vary in length, use `reset`.")
    check_counter("step", step)
    plan, values, flat = Settings(rates, initializers, scheduled=True).plan(params)
    old = plan.pick(flat)
    if isinstance(step, jax.Array | np.generic) and step.dtype.itemsize < 4:
        step = step.astype(jnp.int32)
    epoch, within = step // clock.steps_per_epoch, step % clock.steps_per_epoch
    if isinstance(step, jax.Array) or (within == 0 and clock.is_due(epoch)):
        return plan.merge(flat, _reset_if_due(plan, clock, values, old, key, epoch, within))
    rehearse(plan, values, old)
    return plan.merge(flat, old)  # Outside `jit`, even a branch not taken would copy the weights.


@functools.partial(jax.jit, static_argnums=0)
def _reset(plan: Plan, values: Values, old: Sequence[Any], key: jax.Array) -> list[Any]:
    return replaced(redraw, Draw(plan, values, old, key))[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reset_if_due(
    plan: Plan, clock: Clock, values: Values, old: Sequence[Any], key: jax.Array, epoch: Any, within: Any
) -> list[Any]:
    due = (within == 0) & clock.is_due(epoch)

    def reset(old: Sequence[Any]) -> list[Any]:
        return replaced(redraw, Draw(plan, values, old, jax.random.fold_in(key, epoch), epoch=epoch), due)[0]

    return when(due, reset, old)


@functools.partial(jax.jit, static_argnums=0)
def _masks(plan: Plan, values: Values, weights: Sequence[Any], key: jax.Array) -> list[Any]:
    drawn = draw_masks(plan, values, plan.pick(weights), key)
    masks = dict(zip((leaf.position for leaf in plan.leaves), drawn, strict=True))
    # A mask that did not seem to depend on its weights would come back replicated, not sharded like them.
    never = jax.lax.optimization_barrier(False)
    return [None if w is None else masks.get(at, False) | (jnp.isnan(w) & never) for at, w in enumerate(weights)]
