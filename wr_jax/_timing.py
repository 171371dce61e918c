"""When a reset happens."""

import dataclasses
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer

from wr_jax._arguments import INT32_MAX, whole_number
from wr_jax._select.paths import ARRAY_TYPES, outside_equinox, with_leaves

_LONGEST_FADE = 10_000  # Updates.


def when[Carry](flag: Any, fn: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`fn(carry)` if `flag`, else `carry` at no cost.

    Under `vmap`, `jax.lax.cond` would run `fn` on every step. This runs it only when one of the mapped runs
    needs it, and each follows its own flag. Outside `jit` it is a Python `if`.

    Args:
        flag: One boolean, traced or not.
        fn: Returns a tree with the structure, shapes and dtypes of `carry`.
        carry: Any tree. Leaves that JAX cannot trace, such as the functions in an Equinox model, must stay as
            they are. Use the result: changes in place, as to an NNX module, are lost under `jit`.

    Returns:
        `fn(carry)` or `carry`.

    Examples:
        >>> halve_if_large = jax.vmap(lambda x: when(x > 2, lambda x: x / 2, x))
        >>> print(halve_if_large(jnp.array([1.0, 8.0])))
        [1. 4.]
    """
    if getattr(flag, "shape", ()) != ():
        raise TypeError(f"`flag` must be one boolean, but it has shape {flag.shape}. For several use `jax.vmap`.")
    if not isinstance(flag, Tracer):
        return fn(carry) if jax.device_get(flag) else carry
    flag, (flat, treedef) = jnp.asarray(flag, bool), jax.tree.flatten(carry)
    data = outside_equinox(treedef) if any(isinstance(x, Real) for x in flat) else ()
    old = {at: x for at, x in enumerate(flat) if isinstance(x, ARRAY_TYPES) or (at in data and isinstance(x, Real))}

    def branch(arrays: dict[int, Any]) -> dict[int, Any]:
        # A lane that does not follow `fn` takes no gradient through it, not even a NaN.
        given = {at: jax.lax.select(flag, x, jax.lax.stop_gradient(x)) for at, x in arrays.items()}
        new = treedef.flatten_up_to(fn(with_leaves(carry, given)))
        if changed := [x for at, x in enumerate(flat) if at not in old and x != new[at]]:
            raise TypeError(f"`fn` changed {changed[0]!r}, which JAX cannot trace. Make it an array.")
        return {at: x if new[at] is given[at] else jax.lax.select(flag, new[at], x) for at, x in arrays.items()}

    if isinstance(some := _any_lane(flag), Tracer):
        return with_leaves(carry, jax.lax.cond(some, branch, lambda arrays: arrays, old))
    # Under `vmap` alone, `cond` would compile on each call.
    return when(some, lambda _: with_leaves(carry, branch(old)), carry)


@jax.custom_batching.custom_vmap
def _any_lane(flags: jax.Array) -> jax.Array:
    """`flags`, or under `vmap` their OR over the lanes."""
    return flags


@_any_lane.def_vmap
def _(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any_lane(flags.any(axis=0) if batched[0] else flags), False


@dataclasses.dataclass(frozen=True, repr=False)
class FadingRate:
    """What `fading_rate` returns."""

    epochs: int
    start: float
    steps_per_epoch: int | None = None

    @property
    def stop_epoch(self) -> int:
        """The first number of completed epochs at which the rate is 0."""
        return math.ceil(self._end)

    @property
    def _end(self) -> float:
        return 9 * self.epochs / 10

    def __call__(self, epoch: Any) -> jax.Array:
        length = min(self._end, _LONGEST_FADE / self.steps_per_epoch) if self.steps_per_epoch else self._end
        faded = (jnp.asarray(epoch, jnp.float32) - (self._end - length)) / length
        return self.start * jnp.clip(1 - faded, 0, 1) ** 2

    def __repr__(self) -> str:
        steps = f", steps_per_epoch={self.steps_per_epoch}" if self.steps_per_epoch else ""
        return f"wr.fading_rate({self.epochs}, {self.start}{steps})"


def fading_rate(epochs: int, start: float = 1.0, *, steps_per_epoch: int | None = None) -> FadingRate:
    """A rate that needs no tuning: it starts strong, and fades to 0 at nine tenths of the run.

    The rate is `start` times the square of the share of the fade that is left. The run passes through every strength
    of reset, so keep the weights of the epoch with the lowest validation loss.

    Args:
        epochs: The length of the run.
        start: The rate at the start.
        steps_per_epoch: The number of updates in an epoch. With it, the fade takes at most 10,000 updates, and a
            longer run stays at `start` until then, which gains more. Without it, the fade begins at once.

    Returns:
        A schedule of the epoch, to use as a rate in `weights_reset` or `reset_if_due`.

    Examples:
        >>> print(fading_rate(20, steps_per_epoch=100)(jnp.array([0, 9, 18])))
        [1.   0.25 0.  ]
        >>> print(fading_rate(20, steps_per_epoch=2500)(jnp.array([0, 14, 16, 18])))
        [1.   1.   0.25 0.  ]
    """
    if isinstance(start, bool) or not isinstance(start, Real) or not 0 <= float(start) <= 1:
        raise ValueError(
            f"`start` must be a number from 0 to 1, not {start!r}. The call is "
            "`fading_rate(epochs, start, steps_per_epoch=...)`."
        )
    steps = None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch, least=1)
    return FadingRate(whole_number("epochs", epochs, least=1), float(start), steps)


class Clock(NamedTuple):
    """The timing rules. Without `steps_per_epoch`, the caller counts the epochs."""

    steps_per_epoch: int | None
    every: int
    stop_epoch: int

    def is_due(self, epoch: Any) -> Any:
        """Whether the epoch that starts after `epoch` completed ones starts with a reset."""
        return (epoch >= 1) & (epoch % self.every == 0) & (epoch < self.stop_epoch)

    def tick(self, epoch: Any, step: Any, offset: Any, epoch_from_caller: Any) -> tuple[Any, Any, tuple[Any, ...]]:
        """One update of a transformation, from the three counts in its state.

        Returns:
            The epochs completed before this update, whether it resets, and the three counts after it.
        """
        if self.steps_per_epoch is None:
            given = jnp.asarray(epoch_from_caller, jnp.int32)
            # A count that falls has begun anew. Ours goes on by one, so that no key is used twice.
            now = jnp.where((step > 0) & (given + offset < epoch), epoch + 1, given + offset)
            done = jnp.where(now == epoch, jnp.minimum(step, INT32_MAX - 1) + 1, 1)
            return now, (step > 0) & (now > epoch) & self.is_due(now), (now, done, now - given)
        last = step >= self.steps_per_epoch - 1
        counts = jnp.where(last, epoch + 1, epoch), jnp.where(last, 0, step + 1), offset
        return epoch, (step == 0) & self.is_due(epoch), counts


def make_clock(steps_per_epoch: Any, every: Any, stop_epoch: Any) -> Clock:
    """Checks the timing arguments."""
    steps = None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch, least=1)
    stop = INT32_MAX if stop_epoch is None else whole_number("stop_epoch", stop_epoch, least=0)
    return Clock(steps, whole_number("every", every, least=1), stop)
