"""Finds, in an optax optimizer's state, what it remembers of each weight."""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import jax
import numpy as np

from wr_jax._optax.state import RestartState, WeightsResetState
from wr_jax._select.paths import by_path, weights_by_path
from wr_jax._select.plan import Plan

# The states whose fields, but for a count and Muon's constants, have the structure of the parameters. By name
# (`ScaleByAdamState` is "Adam"), because optax does not export every class.
_KNOWN = {"Trace", "Ema", "Muon", "Factored", "Adam", "Amsgrad", "Belief", "Lion", "Rss", "AdaDelta", "Rprop"}
_KNOWN |= {"Rms", "RmsWithCount", "RStdDev"}


class Moment(NamedTuple):
    """One array of history.

    Attributes:
        position: Its place among the leaves of the optimizer's state.
        path: That of its weights.
        record: The number of the state that holds it, among those that we know.
        kind: That state's class name, and its field there.
        counter: The place of the step count that may debias it, if there is one.
        factored: Whether it is adafactor's, which has shapes of its own.
        name: Its key in `RestartState.initial`.
        age_name: Its key in `RestartState.born`. Moments of one shape share their ages.
    """

    position: int
    path: str
    record: int
    kind: tuple[str, str]
    counter: int | None
    factored: bool
    name: str
    age_name: str


def find_moments(state: Any, paths: Container[str]) -> list[Moment]:
    """The arrays in an optimizer's `state` that a restart of the leaves at `paths` must clear."""
    treedef, moments = jax.tree.structure(state), []
    numbered = jax.tree.leaves(treedef.unflatten(range(treedef.num_leaves)), _is_known)
    for record, node in enumerate(filter(_is_known, numbered)):
        for field, tree in _histories(node).items():
            counted = "count" in node._fields and optax_name(node) != "ScaleByLionState" and field != "nu_max"
            counter = jax.tree.leaves(node.count)[0] if counted else None
            name, factored = f"{record}_{field}", optax_name(node) == "FactoredState"
            facts = record, (optax_name(node), field), counter, factored, name, name if factored else str(record)
            moments += [Moment(at, path, *facts) for path, at in by_path(tree).items() if path in paths]
    return moments


def refuse_unknown(plan: Plan, state: Any) -> None:
    """Raises if `state` holds history of a selected leaf that `find_moments` would miss."""
    name, cannot = type(state).__name__, "The optimizer cannot be restarted"
    if isinstance(state, RestartState):
        raise ValueError(f"{cannot} twice over. Wrap it once, whole: `wr.with_restart(optimizer, first, second)`.")
    if name in ("MultiStepsState", "ConditionallyTransformState"):
        raise ValueError(
            f"{cannot} through a {name}. Put `restartable` or `with_restart` inside that wrapper instead, and give "
            "any reset `steps_per_epoch=None` and `epoch=`."
        )
    if _is_known(state):
        if not {path for tree in _histories(state).values() for path in by_path(tree)} <= set(plan.paths):
            raise ValueError(f"{cannot}: a wrapper such as `optax.flatten` has reshaped its {name}. Remove it.")
    elif not isinstance(state, WeightsResetState):
        children, treedef = jax.tree.flatten(state, is_leaf=lambda node: node is not state and _is_record(node))
        for child in filter(_is_record, children):
            refuse_unknown(plan, child)
        if mentions(plan, treedef.unflatten(None if _is_record(child) else child for child in children)):
            raise ValueError(
                f"{cannot} for some weights alone: we do not know its {name}. Use `optax.chain(optimizer, reset)`, "
                "which leaves the optimizer's state as it is."
            )


def mentions(plan: Plan, state: Any) -> bool:
    """Whether `state` holds an array for any selected leaf."""
    shapes, known = {leaf.path: leaf.shape for leaf in plan.leaves}, set(plan.paths)
    for path, array in weights_by_path(state).items():
        segments = path.split("/")
        endings = ("/".join(segments[start:]) for start in range(len(segments) + 1))
        owner = next((ending for ending in endings if ending in known), None)
        flattened = owner is None and np.ndim(array) == 1 and array.size >= sum(map(math.prod, shapes.values())) > 0
        # A scalar, such as Adam's `b2`, may share its name with a leaf.
        if flattened or (owner in shapes and (np.ndim(array) or not shapes[owner or ""])):
            return True
    return False


def optax_name(node: Any) -> str:
    """The name of a node's class, if that is optax's."""
    return type(node).__name__ if type(node).__module__.startswith("optax.") else ""


def _is_known(node: Any) -> bool:
    return optax_name(node).removeprefix("ScaleBy").removesuffix("State") in _KNOWN


def _histories(node: Any) -> dict[str, Any]:
    return {field: tree for field, tree in node._asdict().items() if field not in ("count", "ns_coeffs")}


def _is_record(node: Any) -> bool:
    return isinstance(node, tuple) and type(node).__name__.endswith("State")
