"""Refuses optax wrappers and optimizers that a reset cannot work beside.

Their harm is slow: schedule-free pulls the old weights back by about 1/t a step, and no update tells that from
honest descent. Only their state gives them away, and optax shows a link none but its own. So we read the
argument `state` of the optax functions that are calling us. Under `jit` that happens once, while tracing.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import jax
import optax

from wr_jax._plan import Plan
from wr_jax._selection import paths_of

_COPY = "keeps a copy of the weights, which undoes a reset"
_DISTANCE = "reads a reset as distance travelled, which inflates its step size"
_HOSTILE = {
    optax.contrib.ScheduleFreeState: f"A schedule-free optimizer {_COPY}",
    optax.contrib.COCOBState: f"`cocob` {_COPY}",
    optax.contrib.MechanicState: f"`mechanize` {_COPY}",
    optax.LookaheadState: f"`lookahead` {_COPY}",
    optax.contrib.DoGState: f"`dog` {_DISTANCE}",
    optax.contrib.DoWGState: f"`dowg` {_DISTANCE}",
    optax.contrib.ProdigyState: f"`prodigy` {_DISTANCE}",
    optax.ScaleByLBFGSState: "`lbfgs` keeps the loss and curvature of the old weights",
}
_SKIPPING = {optax.MultiStepsState: "MultiSteps", optax.ApplyIfFiniteState: "apply_if_finite"}


def check_neighbours(plan: Plan, *, counts_steps: bool) -> None:
    """Raises if the link that calls this is in a chain or a wrapper that would spoil it."""
    states = list(_callers_states())
    for state in states:
        if counts_steps and (wrapper := _SKIPPING.get(type(state))):
            raise ValueError(
                f"The link is inside `optax.{wrapper}`, which hides some updates from it, so its epochs would "
                "be longer than yours. Chain it after the wrapper, or use `steps_per_epoch=None` and pass "
                "`epoch=`. If `steps_per_epoch` counts only the updates that get through, pass `check=False`."
            )
    refuse_hostile(plan, states[-1:], " To go on regardless, pass `check=False`.")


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
    """Whether `state` holds an array of numbers for any selected leaf."""
    endings = tuple(f"/{leaf.path}" if leaf.path else "" for leaf in plan.leaves)
    pairs = zip(paths_of(state), jax.tree.leaves(state), strict=True)
    return any(
        path.endswith(endings) and getattr(x, "dtype", bool) != bool and (x.ndim or "" not in endings)  # noqa: E721
        for path, x in pairs
    )


def _callers_states() -> Iterator[Any]:
    """The states of the transformations around the link, from the inside out."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("optax.") and "state" in frame.f_locals:
            yield frame.f_locals["state"]
        frame = frame.f_back
