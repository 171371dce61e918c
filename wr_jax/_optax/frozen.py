"""Tells frozen leaves from those that train, with no work between resets.

A frozen leaf that was redrawn would never recover. One that merely has no gradient yet is still fresh. So a leaf that
training has never moved is best left alone, whatever the reason.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._sharding import with_auto_axes
from wr_jax._timing import when


def track_movement(checksums: Any, moved: Any, due: Any, weights: Any, updates: Any, others: Sequence[Any]) -> Any:
    """Takes checksums at the first update, and compares them when a reset is due. Returns the first two arguments.

    Args:
        checksums: One for each selected leaf, and a last one for all the others. Zeros until they are taken.
        moved: For each of those, whether it has been seen to move.
        due: Whether this update resets.
        weights: The selected leaves.
        updates: Their updates.
        others: The other weights.
    """
    others = [w for w in others if not jax.typeof(w).manual_axis_type.varying]  # Shards would not agree.
    is_needed = (checksums == 0).any() | (due & ~moved[:-1].all())
    return when(is_needed, lambda carry: _COMPARE((*carry, due, weights, updates, others)), (checksums, moved))


def _compare(arrays: Any) -> Any:
    first, moved, due, weights, updates, others = jax.lax.stop_gradient(arrays)
    sums, moving = zip(*map(_read, [*weights, *others], [*updates, *[0] * len(others)]), strict=True)
    now = jnp.stack([*sums[: len(weights)], sum(sums[len(weights) :], jnp.uint32(0))]) | 1
    first = jnp.where(first == 0, now, first)
    moved |= (now != first) | jnp.stack([*moving[: len(weights)], jnp.bool_(False)])
    # While nothing has moved, a reset takes every leaf. That is not training, so begin again after it.
    return jnp.where(due & ~moved.any(), 0, first), moved


@jax.jit
def _read(array: jax.Array, update: Any) -> tuple[jax.Array, jax.Array]:
    """A leaf's checksum, and whether its update moves it. If both are used, XLA fuses them into one kernel."""
    values = (jnp.real(array) + jnp.imag(array) if jnp.iscomplexobj(array) else array).astype(jnp.float32)
    # Adding an update of zero turns -0.0 into 0.0.
    bits = jax.lax.bitcast_convert_type(jnp.where(values == 0, 0, values), jnp.uint32)
    for _ in range(2):  # Mixed, so that steps up and down do not cancel.
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x45D9F3B)
    arrays, zeros = (bits, jnp.broadcast_to(update != 0, bits.shape)), (np.uint32(0), np.False_)
    return jax.lax.reduce(arrays, zeros, lambda a, b: (a[0] + b[0], a[1] | b[1]), range(bits.ndim))


_COMPARE = jax.jit(lambda arrays: with_auto_axes(_compare, arrays))
