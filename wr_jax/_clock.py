"""When a reset is due."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

_INT32_MAX = 2**31 - 1


class Clock(NamedTuple):
    """The timing rules. Without `steps_per_epoch`, the caller counts the epochs."""

    steps_per_epoch: int | None
    every: int
    stop_epoch: int

    def is_due(self, epoch: Any) -> Any:
        """Whether the epoch that starts after `epoch` completed ones starts with a reset."""
        return (epoch >= 1) & (epoch % self.every == 0) & (epoch < self.stop_epoch)

    def tick(self, epoch: jax.Array, step: jax.Array, told: Any) -> tuple[Any, Any, Any, Any]:
        """One update of a link.

        Args:
            epoch: Completed epochs, from the state.
            step: Updates done in this epoch, from the state.
            told: The caller's count of completed epochs, if it keeps the count.

        Returns:
            The epochs completed before this update, whether it resets, and the next `epoch` and `step`.
        """
        if self.steps_per_epoch is None:
            told = jnp.asarray(told, jnp.int32)
            due = (step > 0) & (told > epoch) & self.is_due(told)
            return told, due, told, jnp.where(told == epoch, jnp.minimum(step, _INT32_MAX - 1) + 1, 1)
        last = step >= self.steps_per_epoch - 1
        return epoch, (step == 0) & self.is_due(epoch), jnp.where(last, epoch + 1, epoch), jnp.where(last, 0, step + 1)


def make_clock(steps_per_epoch: Any, every: Any, stop_epoch: Any) -> Clock:
    """Checks the timing arguments."""
    return Clock(
        None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch, least=1),
        whole_number("every", every, least=1),
        _INT32_MAX if stop_epoch is None else whole_number("stop_epoch", stop_epoch, least=0),
    )


def whole_number(name: str, value: Any, *, least: int) -> int:
    """Checks a static count."""
    if type(value) is int and least <= value <= _INT32_MAX:
        return value
    if isinstance(value, Tracer):
        raise TypeError(
            f"`{name}` must be a plain whole number, but it is traced. Name it in `static_argnames` of "
            "`jax.jit`, or in `static_args` of `optax.inject_hyperparams`."
        )
    number = value.item() if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not float(number).is_integer():
        hint = " Count the batches: `math.ceil(examples / batch_size)` if the last, short one is used."
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.{hint * (name == 'steps_per_epoch')}")
    if not least <= float(number) <= _INT32_MAX:
        raise ValueError(f"`{name}` must be from {least} to {_INT32_MAX}, not {value!r}.")
    return int(float(number))


def check_counter(name: str, value: Any) -> None:
    """Checks a count that may be traced."""
    if jnp.shape(value) != () or not jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.integer):
        raise TypeError(f"`{name}` must be one integer, traced or not, but it is {value!r}.")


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
