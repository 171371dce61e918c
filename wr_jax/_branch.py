"""A branch that costs nothing when it is not taken, under `vmap` too."""

from collections.abc import Callable
from typing import Any

import jax


def when(predicate: Any, fn: Callable[[Any], Any], operand: Any) -> Any:
    """`fn(operand)` if `predicate`, else `operand` at no cost.

    Under `vmap`, a plain `cond` would become a select and run `fn` on every step. This keeps the branch, and
    takes it when any lane needs it. So `fn` must itself leave the other lanes as they are.
    """
    return jax.lax.cond(any_lane(predicate), fn, lambda operand: operand, operand)


@jax.custom_batching.custom_vmap
def any_lane(flags: jax.Array) -> jax.Array:
    """`flags`, or under `vmap` their OR over the lanes."""
    return flags


@any_lane.def_vmap
def _(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return any_lane(flags.any(axis=0) if batched[0] else flags), False
