"""The states of our transformations. Users' checkpoints hold their fields, so a change needs an upgrade."""

from typing import Any, NamedTuple

import jax


class WeightsResetState(NamedTuple):
    """The state of `weights_reset` and of the transformations in `wr.methods`.

    Attributes:
        epoch: The number of completed epochs.
        step: The number of updates done in the current epoch.
        epoch_offset: `epoch` less the last `epoch=` passed to `update`. It grows when the caller's count falls.
        resets: The number of resets so far.
        replaced: For each selected leaf, under its path, the share that the last reset replaced.
        method: The method's own state, or None. Its fields can also be read here, as in `state.dormant`.
        rng: The key, as raw words, which every checkpoint format can hold.
        stored: The selected arrays of `from_params`. Kept here, they are arguments of a jitted step and not
            constants in it.
        checksums: Of the weights at the first update, for `check` to find frozen leaves.
        moved: Which leaves have been seen to move since.

    Examples:
        >>> import wr_jax as wr
        >>> tx = wr.weights_reset({"head": 1.0}, wr.he_normal(), rng=jax.random.key(0), steps_per_epoch=96)
        >>> state = tx.init({"head": {"kernel": jax.numpy.ones((4, 2))}})
        >>> print(state.resets, state.replaced["head/kernel"])
        0 0.0
    """

    epoch: jax.Array
    step: jax.Array
    epoch_offset: jax.Array
    resets: jax.Array
    replaced: Any
    method: Any
    rng: jax.Array
    stored: Any
    checksums: jax.Array
    moved: jax.Array

    def __getattr__(self, name: str) -> Any:
        if name in getattr(self.method, "_fields", ()):
            return getattr(self.method, name)
        raise AttributeError(f"A WeightsResetState has no {name!r}. Its fields are {', '.join(self._fields)}.")


class RestartState(NamedTuple):
    """The state of `restartable` and of `with_restart`.

    Attributes:
        optimizer_state: The optimizer's own state.
        link_state: Under `with_restart`, the state of its transformation, or a tuple of them if it has
            several.
        initial: The value at which each of the optimizer's moments starts.
        born: For each leaf that can be restarted, under its path, the optimizer's count at each weight's last
            restart. It is empty where no count acts on the moments.

    Examples:
        >>> import optax
        >>> import wr_jax as wr
        >>> print(wr.restartable(optax.adam(1e-3)).init(jax.numpy.ones(2)).optimizer_state[0].mu)
        [0. 0.]
    """

    optimizer_state: Any
    link_state: Any
    initial: Any
    born: Any

    def reset_states(self) -> list[WeightsResetState]:
        """`link_state` as a list, however many transformations there are."""
        return jax.tree.leaves(self.link_state, lambda node: isinstance(node, WeightsResetState))

    def with_resets(self, states: list[WeightsResetState]) -> "RestartState":
        """The inverse of `reset_states`."""
        return self._replace(link_state=states[0] if len(states) == 1 else tuple(states))
