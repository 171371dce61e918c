"""Finds, in an optax optimizer's state, the history of the selected weights."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from wr_jax._neighbours import mentions
from wr_jax._plan import Plan
from wr_jax._selection import paths_of

# The fields that have the structure of the parameters. By name, because optax does not export every class.
_FIELDS = {
    "TraceState": ("trace",),
    "EmaState": ("ema",),
    "ScaleByAdamState": ("mu", "nu"),
    "ScaleByAmsgradState": ("mu", "nu", "nu_max"),
    "ScaleByBeliefState": ("mu", "nu"),
    "ScaleByRmsState": ("nu",),
    "ScaleByRmsWithCountState": ("nu",),
    "ScaleByRStdDevState": ("mu", "nu"),
    "ScaleByRssState": ("sum_of_squares",),
    "ScaleByAdaDeltaState": ("e_g", "e_x"),
    "ScaleByRpropState": ("step_sizes", "prev_updates"),
    "ScaleByLionState": ("mu",),
    "MuonState": ("mu",),
    "FactoredState": ("v_row", "v_col", "v"),
}


class Slot(NamedTuple):
    """One array of history.

    Attributes:
        position: Its place among the leaves of the optimizer's state.
        leaf: Its weights' place in `Plan.leaves`.
        counter: For a second moment that is debiased by a step count, as Adam's is, the place of that count.
        factored: Whether it is adafactor's.
    """

    position: int
    leaf: int
    counter: int | None
    factored: bool


@functools.lru_cache(maxsize=64)
def find_slots(plan: Plan, treedef: Any) -> tuple[Slot, ...]:
    """The arrays, in a state of structure `treedef`, that a restart must clear."""
    selected = {leaf.path: at for at, leaf in enumerate(plan.leaves)}
    slots = []
    for node in filter(_is_known, jax.tree.leaves(treedef.unflatten(range(treedef.num_leaves)), _is_known)):
        factored = isinstance(node, optax.FactoredState)
        for field in _FIELDS[type(node).__name__]:
            tree = getattr(node, field)
            count = node.count if field == "nu" and "count" in node._fields else None
            for path, position in zip(paths_of(tree), jax.tree.leaves(tree), strict=True):
                if path in selected:
                    slots.append(Slot(position, selected[path], count, factored))
    return tuple(slots)


def refuse_unknown(plan: Plan, state: Any) -> None:
    """Raises if `state` holds history of a selected leaf that `find_slots` would miss."""
    if _is_known(state):
        fields = (getattr(state, field) for field in _FIELDS[type(state).__name__])
        if not {path for field in fields for path in paths_of(field)} <= set(plan.paths):
            raise ValueError(
                f"`with_restart` cannot match this {type(state).__name__} to the weights: a wrapper such as "
                "`optax.flatten` has reshaped them. Remove the wrapper."
            )
        return
    if isinstance(state, optax.MultiStepsState | optax.ConditionallyTransformState):
        raise ValueError(
            f"`with_restart` cannot reach through a {type(state).__name__}. Wrap `with_restart(optimizer, link)` "
            "in it instead, with `steps_per_epoch=None`, and pass `epoch=` to `update`."
        )
    for child in jax.tree.leaves(state, is_leaf=lambda node: node is not state and _is_record(node)):
        if _is_record(child) and child is not state:
            refuse_unknown(plan, child)
    if mentions(plan, jax.tree.map(lambda x: None if _is_known(x) else x, state, is_leaf=_is_known)):
        raise ValueError(
            f"`with_restart` does not know how to restart a {type(state).__name__} for some weights alone. Use "
            "`optax.chain(optimizer, link)`, which leaves the optimizer's state as it is."
        )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def measure(optimizer: Any, plan: Plan, like: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """For each slot, its initial value and its decay per step (Adam's `b2`).

    optax keeps both in closures. So we watch the optimizer take a step, on one weight per leaf.
    """

    def filled(value: float, real: bool) -> Any:
        specs = ((shape, dtype) if real else ((1,) * len(shape), jnp.float32) for shape, dtype in like)
        return plan.treedef.unflatten(jnp.full(shape, value, dtype) for shape, dtype in specs)

    # A mask or a partition might go by size or by dtype.
    small, real = (jax.tree.structure(optimizer.init(filled(0, real))) for real in (False, True))
    params, ones = filled(0, small != real), filled(1, small != real)
    flat, treedef = jax.tree.flatten(optimizer.init(params))
    slots = find_slots(plan, treedef)

    def read(flat: list[Any]) -> jax.Array:
        return jnp.array([flat[slot.position].ravel()[0] for slot in slots], jnp.float32)

    def after_step(moment: float) -> jax.Array:
        state = list(flat)
        for slot in slots:
            if slot.counter is not None:
                state[slot.position] = jnp.full_like(flat[slot.position], moment)
        return read(jax.tree.leaves(advance(optimizer, ones, treedef.unflatten(state), params)))

    if all(slot.counter is None for slot in slots):
        return read(flat), jnp.zeros(len(slots), jnp.float32)
    return read(flat), after_step(1) - after_step(0)


def advance(optimizer: Any, grads: Any, state: Any, params: Any) -> Any:
    """The state after a trial update. `reduce_on_plateau` needs a loss, and any will do."""
    return optimizer.update(grads, state, params, value=jnp.float32(1))[1]


def _is_known(node: Any) -> bool:
    return type(node).__module__.startswith("optax.") and type(node).__name__ in _FIELDS


def _is_record(node: Any) -> bool:
    return isinstance(node, tuple) and type(node).__name__.endswith("State")
