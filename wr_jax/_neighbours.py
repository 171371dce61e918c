"""Looks at the optax transformations around a link, and refuses those that a reset cannot work beside.

Their harm is slow: schedule-free pulls the old weights back by about 1/t a step, and no update tells that from
honest descent. Only their state gives them away, and optax shows a link none but its own. So we read the
argument `state` of the optax functions that are calling us. Under `jit` that happens once, while tracing.
"""

import collections
import inspect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax

from wr_jax._initializers import weights_by_path
from wr_jax._plan import Plan

_COPY = "keeps a copy of the weights, which undoes a reset"
_DISTANCE = "reads a reset as distance travelled, which inflates its step size"
_HOSTILE = {
    optax.contrib.ScheduleFreeState: f"A schedule-free optimizer {_COPY}",
    optax.contrib.COCOBState: f"`cocob` {_COPY}",
    optax.contrib.MechanicState: f"`mechanize` {_COPY}",
    optax.contrib.MadgradState: f"`madgrad` {_COPY}",
    optax.contrib.SAMState: f"`sam` {_COPY}",
    optax.LookaheadState: f"`lookahead` {_COPY}",
    optax.contrib.DoGState: f"`dog` {_DISTANCE}",
    optax.contrib.DoWGState: f"`dowg` {_DISTANCE}",
    optax.contrib.ProdigyState: f"`prodigy` {_DISTANCE}",
    optax.ScaleByLBFGSState: "`lbfgs` keeps the loss and curvature of the old weights",
}
_SKIPPING = {optax.MultiStepsState: "MultiSteps", optax.ApplyIfFiniteState: "apply_if_finite"}
_CHAINS = (tuple, dict, collections.OrderedDict)
_OFF = " To go on regardless, pass `check=False`."


class Place(NamedTuple):
    """Where a link stands.

    Attributes:
        followed: Whether another link of a chain comes after it.
        fixed_dtypes: Whether a wrapper needs its updates to keep their dtypes.
    """

    followed: bool
    fixed_dtypes: bool


def find_place(plan: Plan, own_state: Any, *, counts_steps: bool, check: bool) -> Place:
    """The place of the link that calls this. With `check`, raises if that place would spoil it."""
    callers = list(_callers())
    states = [state for _, state in callers]
    for name, state in callers if check else ():
        if name.startswith("flatten."):
            raise ValueError(
                "The link is inside `optax.flatten`, which hides the layers and their shapes from it. Chain it after "
                f"the wrapper.{_OFF}"
            )
        if counts_steps and (wrapper := _SKIPPING.get(type(state))):
            raise ValueError(
                f"The link is inside `optax.{wrapper}`, which hides some updates from it, so its epochs would "
                "be longer than yours. Chain it after the wrapper, or use `steps_per_epoch=None` and pass "
                "`epoch=`. If `steps_per_epoch` counts only the updates that get through, pass `check=False`."
            )
    if check:
        refuse_hostile(plan, states[-1:], _OFF)

    def is_ours(node: Any) -> bool:
        return node is own_state

    chains = [[*state.values()] if isinstance(state, dict) else state for state in states if type(state) in _CHAINS]
    followed = any(not any(map(is_ours, jax.tree.leaves(chain[-1], is_ours))) for chain in chains)
    return Place(followed, any(type(state) is optax.ApplyIfFiniteState for state in states))


def refuse_hostile(plan: Plan, state: Any, advice: str = "") -> None:
    """Raises if `state` belongs to an optimizer that fights a reset of the selected leaves."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _HOSTILE):
        # Under `optax.partition` it may be in charge of other leaves only. Lookahead's copy is in `params`.
        if type(node) in _HOSTILE and (type(node) is optax.LookaheadState or mentions(plan, node)):
            raise ValueError(
                f"{_HOSTILE[type(node)]}. Use another optimizer, or call `wr.reset` between epochs and then "
                f"initialise this one anew.{advice}"
            )


def mentions(plan: Plan, state: Any) -> bool:
    """Whether `state` holds an array for any selected leaf."""
    shapes, known = {leaf.path: leaf.shape for leaf in plan.leaves}, set(plan.paths)
    for path, array in weights_by_path(state).items():
        segments = path.split("/")
        endings = ("/".join(segments[start:]) for start in range(len(segments) + 1))
        owner = next((ending for ending in endings if ending in known), None)
        flattened = owner is None and array.ndim == 1 and array.size >= sum(map(math.prod, shapes.values())) > 0
        # A scalar, such as Adam's `b2`, may share its name with a leaf.
        if flattened or (owner in shapes and (array.ndim or not shapes[owner or ""])):
            return True
    return False


def _callers() -> Iterator[tuple[str, Any]]:
    """The name and state of each transformation around the link, from the inside out."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("optax.") and "state" in frame.f_locals:
            yield frame.f_code.co_qualname, frame.f_locals["state"]
        frame = frame.f_back
