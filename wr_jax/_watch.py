"""The link's `check`: did the last reset reach the weights, and do the selected layers train?

A reset records a few probes: replaced weights, with their old values and where they should land. The next
update looks at them again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._branch import any_lane, when
from wr_jax._plan import Plan
from wr_jax._roles import is_bias
from wr_jax._sharding import automatic, mesh_of

_LEAVES = 4  # The largest selected leaves are probed,
_PROBES = 64  # each at this many replaced weights,
_CANDIDATES = 2**18  # found on a grid of at most this many.

_OFF = " If this is intended, pass `check=False`."
_MESSAGES = (
    "The last reset did not reach the weights: something after the link changed its update, or the update was "
    "not applied. Put the link last in `optax.chain`, after the optimizer, the learning rate, any clipping and "
    "any EMA of the updates." + _OFF,
    "The optimizer undid the last reset in one update: it seems to keep a copy of the weights. Use another "
    "optimizer, or call `wr.reset` between epochs and then initialise this one anew." + _OFF,
    "The link gives float32 updates to 16-bit weights, so that a reset lands exactly, and adding them has "
    "promoted the weights. Use `optax.apply_updates`, which casts back, or `wr.reset_if_due`." + _OFF,
    "`epoch` rose on two updates in a row. A reset replaces its update, so with one update an epoch the weights never "
    "train. Use `wr.reset_if_due`, or a larger `every`." + _OFF,
)


class Watch(NamedTuple):
    """What the check remembers. Only `moved` depends on the parameters.

    Attributes:
        pending: Whether the last update was a reset, whose probes are still to be read.
        places: Each probe's place on its leaf's grid.
        old: Its value before the reset.
        target: The value that the reset gave it.
        pace: For each probed leaf, the mean square of the ordinary update that the reset displaced.
        moved: For each selected leaf, whether it has had a nonzero update.
        others: A checksum of the other leaves at the first update.
        widened: The number of 16-bit leaves that get float32 updates; -1 before the first update.
    """

    pending: jax.Array
    places: jax.Array
    old: jax.Array
    target: jax.Array
    pace: jax.Array
    moved: jax.Array
    others: jax.Array
    widened: jax.Array


def start(selected: int) -> Watch:
    """The state before the first update."""
    probes = (_LEAVES, _PROBES)
    return Watch(
        pending=jnp.zeros((), bool),
        places=jnp.zeros(probes, jnp.int32),
        old=jnp.zeros(probes, jnp.float32),
        target=jnp.zeros(probes, jnp.float32),
        pace=jnp.zeros((_LEAVES, 1), jnp.float32),
        moved=jnp.zeros(max(selected, 1), bool),
        others=jnp.zeros((), jnp.uint32),
        widened=jnp.full((), -1, jnp.int32),
    )


def is_busy(watch: Watch, weights: Sequence[Any]) -> jax.Array:
    """Whether `inspect` has anything to do. In a healthy run: the first update, and the one after a reset."""
    return watch.pending | ~watch.moved.all() | _promoted(watch, weights)


def record(watch: Watch, due: Any, weights: Sequence[Any], masks: Sequence[Any], jumps: Sequence[Any]) -> Watch:
    """Places the probes of a reset whose updates are `jumps`."""

    def place(probed: Any) -> Any:
        rows = []
        for weight, mask, jump in probed:
            replaced = _grid(mask) > 0
            # Spare probes repeat the first, which changes no verdict.
            (index,) = jnp.nonzero(replaced, size=_PROBES, fill_value=-1)
            index = jnp.where(index < 0, jnp.maximum(index[0], 0), index).astype(jnp.int32)
            old, precision = _grid(weight)[index], jnp.finfo(weight.dtype)
            target = jax.lax.reduce_precision(old + _grid(jump)[index], precision.nexp, precision.nmant)
            rows.append((index, old, jnp.where(replaced[index], target, old)))
        return [_table(column) for column in zip(*rows, strict=True)]

    index, old, target = automatic(place, _largest(weights, masks, jumps))
    placed = watch._replace(pending=jnp.bool_(True), places=index, old=old, target=target)
    return jax.tree.map(functools.partial(jnp.where, due), placed, watch)


def inspect(
    plan: Plan,
    watch: Watch,
    resets: jax.Array,
    weights: Sequence[Any],
    others: Sequence[Any],
    steps: Sequence[Any],
    *,
    widened: int,
    followed: bool,
    timed: bool,
    idle_is_frozen: bool,
) -> Watch:
    """Stops the run if it has found a fault.

    Args:
        resets: For each selected leaf, whether this update is about to reset it.
        steps: The updates that reach the link.
        followed: Whether another link comes after this one.
        timed: Whether resets follow a clock. Those that do not may well come on two updates in a row.
        idle_is_frozen: False where dead layers and unused heads are to be expected.
    """

    def look(arrays: Any) -> Any:
        watch, resets, weights, others, steps = jax.lax.stop_gradient(arrays)
        probed = list(zip(_largest(weights, steps), watch.places, strict=False))
        landed = _table([_grid(weight)[index] for (weight, _), index in probed])
        step = _table([_grid(step)[index] for (_, step), index in probed])
        repeated = watch.pending & resets.any() & timed
        faults = jnp.stack([*_judge(watch, landed, step, followed), _promoted(watch, weights), repeated])

        def track(_: Any) -> Any:
            return watch.moved | jnp.stack([jnp.any(step != 0) for step in steps]), _checksum(others)

        moved, checksum = when(~watch.moved.all(), track, (watch.moved, watch.others))
        # With no movement anywhere, the gradients are zero and nothing is frozen.
        training = moved.any() | ((watch.widened >= 0) & (checksum != watch.others))
        frozen = resets & idle_is_frozen & training & ~(moved | _excused(plan, moved))
        pace = _table([jnp.mean(_grid(step, 4096) ** 2, keepdims=True) for (_, step), _ in probed])
        checksum = jnp.where(watch.widened < 0, checksum, watch.others)
        return jnp.concatenate([faults, frozen]), watch._replace(pace=pace, moved=moved | resets, others=checksum)

    faults, watch = automatic(look, (watch, resets, weights, others, steps))
    messages = _MESSAGES + tuple(frozen_message(leaf.path) + _OFF for leaf in plan.leaves)
    return watch._replace(pending=_stop_if(faults, messages, mesh_of(weights)), widened=jnp.int32(widened))


def frozen_message(path: str) -> str:
    """The error for a selected leaf that does not train."""
    return (
        f"{path!r} is selected, but the optimizer has never updated it. A frozen layer would be redrawn and "
        "never train again. Unfreeze it, or leave it out."
    )


def _judge(watch: Watch, landed: jax.Array, step: jax.Array, followed: bool) -> tuple[jax.Array, jax.Array]:
    """Whether the reset was distorted on its way, and whether `step` takes it back."""
    old, target = watch.old, watch.target
    landed, step = jnp.where(old != target, landed, old), jnp.where(old != target, step, 0)
    jump, miss, travel = (jnp.sum(x**2) for x in (target - old, landed - target, landed - old))

    # A projection of the weights also misses the target. But where it lands depends on the target alone,
    # while a later link of the chain makes the distance travelled depend on the jump. See which fits better.
    as_projection, as_link = _roughness(target, landed), _roughness(target - old, landed - old)
    # Where the old weights are all alike, both fit. A link then nudges every one; a projection leaves some.
    nudged = jnp.all((landed != old) | (old == target)) & (travel < jump / 16)
    stayed = (as_link <= as_projection) & nudged
    distorted = (miss > jump / 50**2) & ((4 * as_link < as_projection) | stayed)
    probes = 1 + jnp.sum(watch.places != watch.places[:, :1])
    if followed:
        distorted &= probes >= 4
    else:
        # Only the caller can have scaled or dropped the update, and that fits exactly. A projection that takes
        # stored values back to where they were does not.
        distorted &= (probes >= 12) & (as_link <= jnp.ptp(landed - old, axis=1).sum() / 20)

    returned = (jnp.sum((landed + step - old) ** 2) < travel / 100) & (
        jnp.sum(step**2) > 16 * jnp.sum(jnp.where(old != target, watch.pace, 0))
    )
    return watch.pending & distorted, watch.pending & returned


def _roughness(x: jax.Array, y: jax.Array) -> jax.Array:
    """How far `y` is from a monotone function of `x`, summed over the rows."""
    rises = jnp.diff(jnp.take_along_axis(y, jnp.argsort(x), axis=1))
    return jnp.minimum(jnp.maximum(rises, 0).sum(1), jnp.maximum(-rises, 0).sum(1)).sum()


def _promoted(watch: Watch, weights: Sequence[Any]) -> jax.Array:
    return sum(weight.dtype.itemsize < 4 for weight in weights) < watch.widened


def _excused(plan: Plan, moved: jax.Array) -> jax.Array:
    """A bias may have no gradient in a layer that trains: an attention key's has none. Nor has an empty leaf."""
    layers = [leaf.path.rpartition("/")[0] for leaf in plan.leaves]
    layer = np.unique(layers, return_inverse=True)[1]
    trains = jnp.zeros_like(moved).at[layer].max(moved)[layer]
    biases = np.array([is_bias(leaf.path) for leaf in plan.leaves])
    return (trains & biases) | np.array([0 in leaf.shape for leaf in plan.leaves])


def _largest(weights: Sequence[Any], *more: Sequence[Any]) -> list[tuple[Any, ...]]:
    rows = sorted(zip(weights, *more, strict=True), key=lambda row: -row[0].size)
    return jax.lax.stop_gradient(rows[:_LEAVES])


def _grid(array: jax.Array, size: int = _CANDIDATES) -> jax.Array:
    """Evenly spread values, flat. The leading axes, which an array of rates lines up with, are thinned last."""
    strides = []
    for length in array.shape:
        strides.append(math.ceil(length / size) or 1)
        size //= math.ceil(length / strides[-1]) or 1
    values = jnp.real(array[tuple(slice(None, None, stride) for stride in strides)]).ravel()
    return values.astype(jnp.float32) if values.size else jnp.zeros(1, jnp.float32)


def _table(rows: Sequence[jax.Array]) -> jax.Array:
    return jnp.pad(jnp.stack(rows), ((0, _LEAVES - len(rows)), (0, 0)))


def _checksum(arrays: Sequence[Any]) -> jax.Array:
    samples = [_grid(array, 64) for array in arrays] or [jnp.zeros(1, jnp.float32)]
    return jnp.sum(jax.lax.bitcast_convert_type(jnp.concatenate(samples), jnp.uint32), dtype=jnp.uint32)


def _stop_if(faults: jax.Array, messages: Sequence[str], mesh: Any) -> jax.Array:
    """Raises the message of the first fault. Returns False, which the caller must use or `jit` drops the call.

    A pure callback has no effects, so JAX keeps its fast dispatch; and it sits in a branch that a healthy run
    never takes.
    """
    faults = any_lane(faults)

    def throw(faults: Any) -> Any:
        raise RuntimeError(messages[int(np.argmax(faults))])

    def call(faults: jax.Array) -> jax.Array:
        return jax.pure_callback(throw, jax.ShapeDtypeStruct((), bool), faults)

    if mesh.size > 1 and not mesh.manual_axes:
        # Every device must stop, or the rest would wait for ever on the one that did.
        call = jax.shard_map(call, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return jax.lax.cond(faults.any(), call, lambda _: jnp.bool_(False), faults)
