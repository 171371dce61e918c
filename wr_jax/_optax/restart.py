"""Makes an optimizer forget the history of some weights."""

from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from wr_jax._optax.history import find_moments
from wr_jax._optax.state import RestartState
from wr_jax._select.paths import by_path, closest, with_leaves
from wr_jax._sharding import allow_transfers, with_auto_axes


@allow_transfers
def restart(opt_state: Any, mask: Any = None) -> Any:
    """Lets some weights, or all, go on as under a new optimizer. Schedules go on as they were.

    Args:
        opt_state: Any tree that holds the state of `restartable` or `with_restart`, such as that of a chain.
        mask: Booleans at the paths of the parameters, as `return_mask=True` gives them. A leaf broadcasts to its
            weights, and may stand for a whole layer, as in `{"head": True}`. None restarts every weight that can be.

    Returns:
        `opt_state`, with the moments of those weights at their initial values.

    Examples:
        >>> import optax
        >>> from wr_jax import restartable
        >>> tx, w = restartable(optax.sgd(1.0, momentum=0.5)), jnp.zeros(2)
        >>> _, state = tx.update(jnp.ones(2), tx.init(w))
        >>> print(tx.update(jnp.ones(2), restart(state, jnp.array([True, False])))[0])
        [-1.  -1.5]
    """
    nodes, treedef = jax.tree.flatten(opt_state, is_leaf=lambda node: isinstance(node, RestartState))
    if not (states := [node for node in nodes if isinstance(node, RestartState)]):
        raise TypeError(
            "`opt_state` holds no state of `wr.restartable(optimizer)`. In NNX, pass `optimizer.opt_state`."
        )
    masks = _by_weight(True if mask is None else mask, [path for state in states for path in state.born])
    return treedef.unflatten(_restarted(node, masks) if isinstance(node, RestartState) else node for node in nodes)


def _restarted(state: RestartState, masks: dict[str, Any]) -> RestartState:
    flat, treedef = jax.tree.flatten(state.optimizer_state)
    born = {path: dict(ages) for path, ages in state.born.items()}
    for moment in find_moments(state.optimizer_state, born.keys() & masks.keys()):
        array, mask, ages = flat[moment.position], masks[moment.path], state.born[moment.path]
        if moment.factored and (moment.kind[1] != "v" or array.shape == (1,)):
            mask = jnp.all(mask)  # History that weights share goes only when all of them do.
        if any(m not in (1, n) or n is None for m, n in zip_longest(jnp.shape(mask)[::-1], array.shape[::-1]) if m):
            raise ValueError(f"`mask` has shape {jnp.shape(mask)} for {moment.path!r}, which has shape {array.shape}.")
        flat[moment.position] = _where(mask, state.initial[moment.name], array)
        if moment.counter is not None:
            born[moment.path][moment.age_name] = _where(mask, flat[moment.counter], ages[moment.age_name])
    return state._replace(optimizer_state=treedef.unflatten(flat), born=born)


def _by_weight(mask: Any, paths: list[str]) -> dict[str, Any]:
    """For each of `paths`, the leaf of `mask` that stands at it or above it."""
    given = by_path(mask)
    above = {path: ["", *[path[:at] for at, x in enumerate(path) if x in "./"], path] for path in paths}
    owners = {path: prefix for path in paths for prefix in above[path] if prefix in given}
    for path in sorted(given.keys() - owners.values()):
        if not owners or (not isinstance(given[path], Tracer) and np.any(given[path])):
            raise ValueError(f"`mask` has {path!r}, which is not among the restartable layers. {closest(path, paths)}")
    if wrong := [path for path, leaf in given.items() if jnp.result_type(leaf) != jnp.bool_]:
        raise TypeError(f"`mask` must hold booleans, but it has {jnp.result_type(given[wrong[0]])} at {wrong[0]!r}.")
    return {path: given[prefix] for path, prefix in owners.items()}


@jax.jit
def _where(mask: Any, value: Any, boxed: Any) -> Any:
    value, array = jax.tree.leaves((value, boxed))  # An NNX optimizer keeps each array in a box.
    # States that were stacked by `vmap` have one value for each lane.
    value = jnp.expand_dims(value.astype(array.dtype), range(value.ndim, array.ndim))
    arrays = jnp.expand_dims(mask, range(array.ndim - jnp.ndim(mask))), value, array
    return with_leaves(boxed, {0: with_auto_axes(lambda arrays: jnp.where(*arrays), arrays, like=array)})
