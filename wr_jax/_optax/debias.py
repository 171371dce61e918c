"""An optimizer's update in which each weight's moments are debiased by its own age.

Adam divides a moment by `1 - decay**count`, with one count for all weights. A moment that was cleared `age` steps ago
is due `1 - decay**age`; without that it takes steps of up to 6.5 times the learning rate. We cannot reach into the
update, but a moment is linear in its old value. So a trial update finds the new moment, and the real update starts
from whatever old value makes the shared count come out as the weight's own. That needs no knowledge of `eps`,
weight decay or trust ratios. Under `jit`, XLA drops all of the trial but the moments.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from wr_jax._draw.initializers import horner
from wr_jax._draw.values import at_least_float32
from wr_jax._optax.history import find_moments
from wr_jax._optax.state import RestartState
from wr_jax._select.paths import with_leaves

# A minimax fit of (t / 2) / tanh(t / 2) as P(t**2) / Q(t**2) for t up to 14, highest power first.
_P = (2.2661395e-06, 0.001325105, 0.11416836, 1.0)
_Q = (6.3101431e-08, 0.00014395813, 0.030836168, 1.0)


def update_by_age(update: Callable[[Any], Any], state: RestartState, decays: Mapping[str, Any]) -> tuple[Any, Any]:
    """The optimizer's `update`, as a new optimizer would do it for each weight since it was `born`.

    Args:
        update: From the optimizer's state to its updates and next state.
        state: It holds the optimizer's state.
        decays: For each moment that a count acts on, under its name, its decay in the second update.
    """
    (flat, treedef), born = jax.tree.flatten(state.optimizer_state), state.born
    moments, true = [x for x in find_moments(state.optimizer_state, born) if x.name in decays], {}
    # In a chain, a later state's moments depend on an earlier one's updates.
    for group in [list(group) for _, group in itertools.groupby(moments, lambda moment: moment.record)]:
        cleared = {moment.position: jnp.zeros_like(flat[moment.position]) for moment in group if moment.factored}
        trial = jax.tree.leaves(update(with_leaves(treedef.unflatten(flat), cleared))[1])
        for moment in group:
            at, start = moment.position, _start_factored if moment.factored else _start
            ages = flat[moment.counter or 0], born[moment.path][moment.age_name]
            flat[at] = start(flat[at], trial[at], decays[moment.name], *ages)
            true |= {} if moment.factored else {at: trial[at]}
    updates, new = update(treedef.unflatten(flat))
    return updates, with_leaves(new, true)


@jax.jit
def _start(old: jax.Array, new: jax.Array, decay: Any, count: jax.Array, born: jax.Array) -> jax.Array:
    """The old moment from which the update reaches `new (1 - decay**count) / (1 - decay**age)`."""
    count, age, dtype = *_ages(count, born), at_least_float32(old.dtype)
    rate = -jnp.log(safe := jnp.where(decay > 0, decay, 0.5))
    extra = (_correction(age * rate) * (1 / _correction(count * rate)) - 1) * (1 / safe)
    start = old.astype(dtype) + new.astype(dtype) * extra.astype(dtype)
    return jnp.where((born > 0) & (decay > 0), start.astype(old.dtype), old)


def _correction(t: jax.Array) -> jax.Array:
    """`1 / (1 - exp(-t))` for `t > 0`, to 2e-6 of its value. On a CPU, an exponential costs as much as Adam."""
    t = jnp.minimum(t, 14)
    return 0.5 + horner(_P, t * t) / (t * horner(_Q, t * t))


@jax.jit
def _start_factored(old: jax.Array, gain: jax.Array, decay: Any, count: jax.Array, born: jax.Array) -> jax.Array:
    """As `_start` for adafactor, whose decay is `1 - count**-c`. `gain` is the new moment if the old one is zero."""
    count, age, dtype = *_ages(count, born), at_least_float32(old.dtype)
    shared, own = (1 - (1 - steps ** jnp.log2(1 - decay)).astype(dtype) for steps in (count, age))
    start = ((1 - own) * old.astype(dtype) + (own / shared - 1) * gain.astype(dtype)) / jnp.maximum(1 - shared, 1e-6)
    return jnp.where((born > 0) & (decay > 0), start.astype(old.dtype), old)


def _ages(count: jax.Array, born: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The number of updates, with this one, of the optimizer and of each weight."""
    return count.astype(jnp.float32) + 1, jnp.where(born <= count, count - born, count).astype(jnp.float32) + 1
