"""Weights Reset: Equation 1 of the paper, and its pure forms.

Weights Reset and each of its relatives is a `Rule`: a function that says which weights to replace, and by what.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from chex import PRNGKey
from jax.core import Tracer, eval_context
from jax.extend.core import get_opaque_trace_state

from wr_jax._arguments import as_key, check_counter
from wr_jax._draw.values import Selection
from wr_jax._select.paths import ARRAY_TYPES
from wr_jax._select.plan import Plan, refuse_tied
from wr_jax._settings import NO_INITIALIZERS, Initializers, Rates, Settings
from wr_jax._sharding import allow_transfers
from wr_jax._timing import make_clock, when

# `rule(selection, weights, key, state, **inputs) -> (masks, values, state)`, with a list entry for each selected leaf.
Rule = Callable[..., tuple[Sequence[Any], Sequence[Any], Any]]


def redraw(selection: Selection, weights: list[Any], key: jax.Array, state: None) -> Any:
    """The rule of Weights Reset: `m ~ Bernoulli(rate)`, and `xi` from the initializer."""
    return selection.masks(weights, key), selection.fresh(weights, key), state


@functools.partial(jax.jit, static_argnums=(0, 1))
def replace(rule: Rule, with_mask: bool, selection: Selection, weights: Any, key: Any, state: Any, inputs: Any) -> Any:
    """Equation 1, `w <- w (1 - m) + xi m`. Returns the weights, the masks if asked for, and the rule's state."""
    masks, values, state = rule(selection, weights, key, state, **inputs)
    if selection.trainable is not None:
        masks = [m & selection.trainable[at] for at, m in enumerate(masks)]
    after = [jnp.where(m, xi.astype(w.dtype), w) for w, m, xi in zip(weights, masks, values, strict=True)]
    return after, _sharded_like(weights, masks) if with_mask else None, state


# Only the outermost `jit` can donate, or ask for the 512-bit vectors that halve a reset on a CPU that has them.
_replace_in_place = jax.jit(
    replace, static_argnums=(0, 1), donate_argnums=3, compiler_options={"xla_cpu_prefer_vector_width": 512}
)


def reset(
    params: Any,
    rng: PRNGKey,
    rates: Rates,
    initializers: Initializers,
    *,
    return_mask: bool = False,
    donate: bool = False,
) -> Any:
    """Redraws a random share of the selected weights.

    Equation 1 of the paper: `w <- w (1 - m) + xi m`, with `m ~ Bernoulli(rate)` and `xi` from the initializer.

    Args:
        params: A tree of parameters. It is not consumed, unless you pass `donate`.
        rng: A key. Pass a new one each time: reusing one draw destroys the method.
        rates: The share to redraw: a number for the whole tree, or a mapping from patterns such as
            `"dense"`, `"block_*/mlp"` or `"**/bias"` to numbers or arrays.
        initializers: Where fresh values come from: `from_init(fn)`, `from_params(tree)`, an initializer in
            the style of `jax.nn.initializers`, or a mapping from patterns to those.
        return_mask: Whether to return the mask too.
        donate: Whether to overwrite the selected arrays of `params`, which you must not use again. For large arrays
            that is several times faster. Inside `jit` it does nothing: donate the arguments of that function.

    Returns:
        A tree with the structure, dtypes and shardings of `params`. Kept weights are bit-identical. With
        `return_mask`, that and a tree of booleans that are True for the replaced weights.

    Examples:
        >>> params = {"body": jnp.ones(2), "head": jnp.ones(2)}
        >>> after = reset(params, jax.random.key(0), {"head": 1.0}, {"head": jax.nn.initializers.zeros})
        >>> print(after["body"], after["head"])
        [1. 1.] [0. 0.]

    References:
        Plusch, Arsenyev-Obraztsov and Kochueva, "The Weights Reset Technique for Deep Neural Networks
        Implicit Regularization", Computation 11(8), 148, 2023.
    """
    key, settings = as_key(rng), Settings(rates, initializers)
    return apply_rule(redraw, settings, params, key, return_mask=return_mask, donate=donate)


@allow_transfers
def reset_mask(params: Any, rng: PRNGKey, rates: Rates) -> Any:
    """The weights that `reset` replaces for this `rng`, whatever the initializers.

    Args:
        params: As for `reset`.
        rng: As for `reset`.
        rates: As for `reset`.

    Returns:
        A tree of booleans with the structure of `params`.

    Examples:
        >>> print(reset_mask({"a": jnp.ones(2), "b": jnp.ones(2)}, jax.random.key(0), {"b": 1.0})["b"])
        [ True  True]
    """
    key, settings = as_key(rng), Settings(rates, NO_INITIALIZERS)
    plan, flat = settings.plan(params)
    return _mask_tree(plan, flat, _masks(settings.select(plan, plan.pick(flat)), plan.pick(flat), key))


@allow_transfers
def reset_if_due(
    params: Any,
    rng: PRNGKey,
    rates: Rates,
    initializers: Initializers,
    *,
    step: int | jax.Array,
    steps_per_epoch: int,
    every: int = 1,
    stop_epoch: int | None = None,
    return_mask: bool = False,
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
        return_mask: As for `reset`. When no reset is due, the mask is False everywhere.

    Returns:
        What `reset` returns.

    Examples:
        >>> args = jnp.ones(1), jax.random.key(0), 1.0, jax.nn.initializers.zeros
        >>> [reset_if_due(*args, step=step, steps_per_epoch=2).item() for step in range(5)]
        [1.0, 1.0, 0.0, 1.0, 0.0]
    """
    key, clock = as_key(rng), make_clock(steps_per_epoch, every, stop_epoch)
    if clock.steps_per_epoch is None:
        raise TypeError("`steps_per_epoch` must be a whole number. Where epochs vary in length, use `reset`.")
    check_counter("step", step)
    settings = Settings(rates, initializers, scheduled=True)
    if isinstance(step, jax.Array | np.generic) and step.dtype.itemsize < 4:
        step = step.astype(jnp.int32)
    if not isinstance(step, Tracer) and (step := int(step)) == 0:
        plan, flat = settings.plan(params)
        settings.validate(plan, plan.pick(flat))
    epoch = step // clock.steps_per_epoch
    due = (step % clock.steps_per_epoch == 0) & clock.is_due(epoch)
    return apply_rule(redraw, settings, params, key, due=due, epoch=epoch, return_mask=return_mask)


@allow_transfers
def apply_rule(
    rule: Rule,
    settings: Settings,
    params: Any,
    key: jax.Array,
    inputs: Mapping[str, Any] | None = None,
    *,
    state: Any = None,
    due: Any = True,
    epoch: Any = None,
    return_mask: bool,
    donate: bool = False,
) -> Any:
    """A rule's pure form. Returns `params`, then the rule's `state` if it has one, then the mask if asked for."""
    plan, flat = settings.plan(params)
    weights = plan.pick(flat)
    if len(set(map(id, flat))) < len(flat):
        refuse_tied(plan, flat)
        uses = collections.Counter(map(id, flat))
        weights = [jnp.copy(w) if donate and uses[id(w)] > 1 else w for w in weights]
    run = _replace_in_place if donate and _is_outside_jit() else replace

    def act(carry: Any) -> Any:
        own_key = key if epoch is None else jax.random.fold_in(key, epoch)
        selection = settings.select(plan, weights, epoch)
        return run(rule, return_mask, selection, carry[0], own_key, carry[2], inputs or {})

    nothing = [jnp.zeros_like(w, bool) for w in weights] if return_mask and due is not True else None
    after, masks, state = when(due, act, (weights, nothing, state))
    results = [plan.merge(flat, after), *([] if state is None else [state])]
    results += [_mask_tree(plan, flat, masks)] if return_mask else []
    return tuple(results) if len(results) > 1 else results[0]


def _is_outside_jit() -> bool:
    here = get_opaque_trace_state()
    with eval_context():
        return here == get_opaque_trace_state()


@jax.jit
def _masks(selection: Selection, weights: Sequence[Any], key: jax.Array) -> list[Any]:
    return _sharded_like(weights, selection.masks(weights, key))


def _sharded_like(weights: Sequence[Any], masks: Sequence[Any]) -> list[Any]:
    # A mask that did not seem to depend on its weights would come back replicated.
    never = jax.lax.optimization_barrier(False)
    return [mask | (jnp.isnan(w) & never) for w, mask in zip(weights, masks, strict=True)]


def _mask_tree(plan: Plan, flat: Sequence[Any], masks: Any) -> Any:
    rest = jax.tree.leaves(plan.merge(flat, [False] * len(plan.leaves)))
    return plan.merge([jnp.zeros_like(x, bool) if isinstance(x, ARRAY_TYPES) else False for x in rest], masks)
