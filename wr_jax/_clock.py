"""When a reset is due."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from wr_jax._arguments import INT32_MAX, whole_number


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
            return told, due, told, jnp.where(told == epoch, jnp.minimum(step, INT32_MAX - 1) + 1, 1)
        last = step >= self.steps_per_epoch - 1
        return epoch, (step == 0) & self.is_due(epoch), jnp.where(last, epoch + 1, epoch), jnp.where(last, 0, step + 1)


def make_clock(steps_per_epoch: Any, every: Any, stop_epoch: Any) -> Clock:
    """Checks the timing arguments."""
    return Clock(
        None if steps_per_epoch is None else whole_number("steps_per_epoch", steps_per_epoch, least=1),
        whole_number("every", every, least=1),
        INT32_MAX if stop_epoch is None else whole_number("stop_epoch", stop_epoch, least=0),
    )
