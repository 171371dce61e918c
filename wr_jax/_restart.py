"""Makes an optimizer forget the history of replaced weights."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from wr_jax._branch import when
from wr_jax._history import Slot, advance, find_slots, measure, refuse_unknown
from wr_jax._link import Link
from wr_jax._neighbours import refuse_hostile


class RestartState(NamedTuple):
    """The state of `with_restart`. As in a chain, the optimizer's comes first and the link's second.

    Attributes:
        initial: The value at which each array of history starts.
        decay: Its decay per step, where that matters.
        born: For each debiased second moment, the optimizer's count when each weight was last replaced.
        just_reset: Whether the last update was a reset.
    """

    optimizer_state: Any
    link_state: Any
    initial: jax.Array
    decay: jax.Array
    born: Any
    just_reset: jax.Array


def with_restart(
    optimizer: optax.GradientTransformation, link: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Like `optax.chain(optimizer, link)`, but replaced weights also lose their optimizer history.

    Their momentum and moments return to the initial values. All other state stays bit-identical.

    Adam debiases its second moment by a count that all weights share, so a cleared moment would give steps of
    up to 6.5 times the learning rate. Here the update of a weight replaced `age` steps ago is scaled by
    `sqrt((1 - b2**age) / (1 - b2**count))`, which is the debiasing that it is due. That takes one int32 for
    each selected weight.

    Args:
        optimizer: An optax optimizer. `init` refuses one whose state cannot be restarted.
        link: From `weights_reset` or `wr.methods`.

    Examples:
        >>> from wr_jax import he_normal, weights_reset
        >>> link = weights_reset(0.5, he_normal(), rng=jax.random.key(0), steps_per_epoch=96)
        >>> state = with_restart(optax.adam(1e-3), link).init(jnp.ones((4, 4)))
        >>> print(state.link_state.epoch)
        0
    """
    if not isinstance(ours := getattr(link, "update", None), Link):
        raise TypeError(
            "`link` must come straight from `wr.weights_reset` or `wr.methods`. The order is (optimizer, link)."
        )
    optimizer = optax.with_extra_args_support(optimizer)

    def init(params: Any) -> RestartState:
        inner, link_state = optimizer.init(params), ours.init(params)
        if not jax.tree.leaves(params):  # The placeholder of `optax.tree_map_params`.
            return RestartState(inner, link_state, *[jnp.zeros(())] * 4)
        plan, _, flat = ours.plan(params)
        refuse_hostile(plan, inner)
        refuse_unknown(plan, inner)
        history, treedef = jax.tree.flatten(inner)
        slots = _debiased(find_slots(plan, treedef))
        born = tuple(jnp.zeros_like(history[slot.position], jnp.int32) for slot in slots.values())
        initial, decay = measure(optimizer, plan, tuple((jnp.shape(w), jnp.result_type(w)) for w in flat))
        return RestartState(inner, link_state, initial, decay, born, jnp.zeros((), bool))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, RestartState]:
        plan = ours.plan(params)[0]
        inner = state.optimizer_state
        slots = find_slots(plan, jax.tree.structure(inner))
        if any(slot.factored for slot in slots):
            inner = _seed_factored(optimizer, slots, state.just_reset, updates, inner, params)
        updates, inner = optimizer.update(updates, inner, params, **extra)

        history, treedef = jax.tree.flatten(inner)
        flat = plan.treedef.flatten_up_to(updates)
        steps = plan.pick(flat)
        debiased = _debiased(slots)
        counts = [history[slot.counter or 0] for slot in debiased.values()]
        for (at, slot), born, count in zip(debiased.items(), state.born, counts, strict=True):
            steps[slot.leaf] = _debias(steps[slot.leaf], born, count, state.decay, at)

        forget = _Forget(slots, counts, state.initial)
        carry = [history[slot.position] for slot in slots], tuple(state.born), jnp.zeros((), bool)
        updates, link_state, (arrays, born, just_reset) = ours.update(
            plan.merge(flat, steps), state.link_state, params, extra, forget, carry
        )
        for slot, array in zip(slots, arrays, strict=True):
            history[slot.position] = array
        inner = treedef.unflatten(history)
        return updates, RestartState(inner, link_state, state.initial, state.decay, born, just_reset)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Forget:
    """Clears the history of replaced weights, in the branch that replaces them."""

    slots: tuple[Slot, ...] = dataclasses.field(metadata={"static": True})
    counts: list[jax.Array]
    initial: jax.Array

    def __call__(self, masks: Sequence[jax.Array], carry: Any) -> Any:
        arrays, born, _ = carry
        cleared = []
        for slot, array, initial in zip(self.slots, arrays, self.initial, strict=True):
            mask = masks[slot.leaf]
            # History that weights share goes only when all of them do.
            mask = mask if mask.shape == array.shape else mask.all()
            cleared.append(jnp.where(mask, initial.astype(array.dtype), array))
        births = zip(_debiased(self.slots).values(), self.counts, born, strict=True)
        return (
            cleared,
            tuple(jnp.where(masks[slot.leaf], count, old) for slot, count, old in births),
            jnp.bool_(True),
        )


def _debiased(slots: Sequence[Slot]) -> dict[int, Slot]:
    return {at: slot for at, slot in enumerate(slots) if slot.counter is not None}


@jax.jit
def _debias(step: jax.Array, born: jax.Array, count: jax.Array, decays: jax.Array, at: int) -> jax.Array:
    log_decay = jnp.log(jnp.clip(decays[at], 1e-30, 1 - 1e-7))
    age, total = (count - born).astype(jnp.float32), count.astype(jnp.float32)
    filled = jnp.expm1(age * log_decay) / jnp.expm1(total * log_decay)
    return jnp.where(born > 0, step * jnp.sqrt(filled), step).astype(step.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _seed_factored(optimizer: Any, slots: Sequence[Slot], due: Any, grads: Any, state: Any, params: Any) -> Any:
    """Starts adafactor's cleared statistics from the next gradient alone, as a new adafactor does.

    Only cleared ones are zero: adafactor adds an epsilon to every square.
    """
    positions = [slot.position for slot in slots if slot.factored]
    history, treedef = jax.tree.flatten(state)

    def seed(arrays: list[jax.Array]) -> list[jax.Array]:
        new = jax.tree.leaves(advance(optimizer, grads, optimizer.init(params), params))
        return [jnp.where(array == 0, new[at], array) for at, array in zip(positions, arrays, strict=True)]

    for at, array in zip(positions, when(due, seed, [history[at] for at in positions]), strict=True):
        history[at] = array
    return treedef.unflatten(history)
