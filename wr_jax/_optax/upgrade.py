"""Opens the optimizer states of releases 0.1 and 0.2."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from optax.tree import zeros_like

from wr_jax._optax.history import Moment, find_moments
from wr_jax._optax.state import RestartState, WeightsResetState

# Checkpoints know these by the names and the order of their fields.
_Watch = collections.namedtuple("Watch", "pending places old target pace moved others widened")
_Reset = collections.namedtuple("WeightsResetState", "epoch step rng stored watch")
_Units = collections.namedtuple("UnitsState", (*_Reset._fields, "dormant", "usage"))
_Restart = collections.namedtuple("RestartState", "optimizer_state link_state initial decay born just_reset")


def upgrade_state[Tree](load: Callable[[Any], Any], like: Tree) -> Tree:
    """Opens a checkpoint of release 0.1 or 0.2.

    Training goes on from where it was, with the same keys. Those releases did not store `resets` and `replaced`,
    which start from 0.

    Args:
        load: Your checkpoint library's way to fill a tree, such as
            `lambda like: flax.serialization.from_bytes(like, data)`. It is given `like` in the old layout.
        like: Any tree that holds today's states, such as a new `TrainState`. Its arrays may be abstract.

    Returns:
        The checkpoint, with the structure of `like`.

    Examples:
        >>> from wr_jax import he_normal, weights_reset
        >>> like = weights_reset(1.0, he_normal(), rng=jax.random.key(0), steps_per_epoch=9).init(jnp.ones((2, 2)))
        >>> print(upgrade_state(lambda old: old._replace(epoch=jnp.int32(7)), like).epoch)
        7
    """
    return _each(_upgraded, like, load(_each(_old_layout, like)))


def _each(fn: Callable[..., Any], like: Any, *more: Any) -> Any:
    return jax.tree.map(fn, like, *more, is_leaf=lambda node: isinstance(node, WeightsResetState | RestartState))


def _old_layout(state: Any) -> Any:
    if isinstance(state, WeightsResetState):
        shapes = (), (4, 64), (4, 64), (4, 64), (4, 1), (len(state.replaced) or 1,), (), ()
        dtypes = "?", "i4", "f4", "f4", "f4", "?", "u4", "i4"
        watch = _Watch(*[np.zeros(state.epoch.shape + x, dtype) for x, dtype in zip(shapes, dtypes, strict=True)])
        fields = state.epoch, state.step, state.rng, state.stored, watch
        return _Units(*fields, state.dormant, state.usage) if hasattr(state, "dormant") else _Reset(*fields)
    if not isinstance(state, RestartState):
        return state
    old = _each(_old_layout, state.optimizer_state)
    for reset in state.reset_states():  # Several resets were one `with_restart` inside another.
        moments = find_moments(state.optimizer_state, reset.replaced)
        vector = np.zeros((*reset.epoch.shape, len(moments)), "f4")
        born = tuple(state.born[moment.path][moment.age_name] for moment in moments if _had_ages(moment))
        old = _Restart(old, _old_layout(reset), vector, vector, born, np.zeros(reset.epoch.shape, bool))
    return old


def _upgraded(like: Any, old: Any) -> Any:
    if isinstance(like, WeightsResetState):
        new: Any = zeros_like(like)._replace(epoch=old.epoch, step=old.step, rng=old.rng, stored=old.stored)
        if hasattr(like, "dormant"):
            new = new._replace(method=new.method._replace(dormant=old.dormant, usage=old.usage))
        return new._replace(moved=new.moved.at[..., :-1].set(old.watch.moved[..., : len(like.replaced)]))
    if not isinstance(like, RestartState):
        return old
    resets, initial, born = [], zeros_like(like.initial), zeros_like(like.born)
    for reset in reversed(like.reset_states()):
        resets.insert(0, _upgraded(reset, old.link_state))
        moments = find_moments(like.optimizer_state, reset.replaced)
        initial |= {moment.name: old.initial[..., at] for at, moment in enumerate(moments)}
        for moment, counts in zip(filter(_had_ages, moments), old.born, strict=True):
            born[moment.path][moment.age_name] = jnp.maximum(born[moment.path][moment.age_name], counts)
        old = old.optimizer_state
    inner = _each(_upgraded, like.optimizer_state, old)
    flat = jax.tree.leaves(inner)
    for moment in filter(lambda moment: moment.factored, find_moments(inner, born)):
        cleared = flat[moment.position] == 0  # Adafactor adds an epsilon to every square.
        born[moment.path][moment.age_name] = jnp.where(cleared.T, flat[moment.counter or 0].T, 0).T
    return RestartState(inner, None, initial, born).with_resets(resets)


def _had_ages(moment: Moment) -> bool:
    return moment.kind[1] == "nu" and moment.counter is not None
