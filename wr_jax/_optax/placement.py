"""Refuses a place in a chain where a reset cannot work.

No update shows the harm: schedule-free pulls the old weights back by about 1/t a step, which looks like honest descent.
Only the other transformations' states give them away, and optax shows ours none but its own. So we read them from
the frames of the optax functions that are calling us. Under `jit` that happens once, while tracing. This file only
ever raises; it decides no value.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import jax

from wr_jax._optax.history import mentions, optax_name
from wr_jax._optax.state import WeightsResetState
from wr_jax._select.plan import Plan

_COPY = "keeps a copy of the weights, which undoes a reset"
_DISTANCE = "reads a reset as distance travelled, which inflates its step size"
# By name, so that importing this needs nothing from `optax.contrib`.
_HOSTILE = {
    "ScheduleFreeState": f"A schedule-free optimizer {_COPY}",
    "COCOBState": f"`cocob` {_COPY}",
    "MechanicState": f"`mechanize` {_COPY}",
    "MadgradState": f"`madgrad` {_COPY}",
    "SAMState": f"`sam` {_COPY}",
    "LookaheadState": f"`lookahead` {_COPY}",
    "DoGState": f"`dog` {_DISTANCE}",
    "DoWGState": f"`dowg` {_DISTANCE}",
    "ProdigyState": f"`prodigy` {_DISTANCE}",
    "DAdaptAdamWState": f"`dadapt_adamw` {_DISTANCE}",
    "ScaleByDistanceOverGradientsState": f"`scale_by_distance_over_gradients` {_DISTANCE}",
    "ScaleByLBFGSState": "`lbfgs` keeps the loss and curvature of the old weights",
}
_SKIPPING = ("MultiSteps", "apply_if_finite", "conditionally_transform", "conditionally_mask")
_RESHAPING = ("flatten", "split_real_and_imaginary", "scale_by_galore")
_OFF = " To go on regardless, pass `check=False`."


def check_placement(plan: Plan, *, counts_steps: bool) -> None:
    """Raises if the optax transformations around the caller would spoil its resets."""
    frame, outermost = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("optax.") or "state" not in frame.f_locals:
            continue
        name, outermost = frame.f_code.co_qualname.partition(".")[0], frame.f_locals["state"]
        if name in _RESHAPING:
            raise ValueError(
                f"The reset is inside `optax.{name}`, which hides the layers and their shapes from it. Chain it "
                f"after the wrapper.{_OFF}"
            )
        if name in _SKIPPING and counts_steps:
            raise ValueError(
                f"The reset is inside `optax.{name}`, which hides some updates from it, so its epochs would "
                "be longer than yours. Chain it after the wrapper, or use `steps_per_epoch=None` and pass "
                "`epoch=`. If `steps_per_epoch` counts only the updates that get through, pass `check=False`."
            )
        if name in ("chain", "named_chain"):
            # A chain collects the states of the transformations that have run in `new_state`.
            later = _children(outermost)[len(frame.f_locals.get("new_state", outermost)) + 1 :]
            if not all(map(_is_reset, later)):
                raise ValueError(
                    "Another transformation follows the reset in its chain, and could scale, clip or average the "
                    "jump to the fresh values. Put the reset last, after the optimizer, the learning rate, any "
                    f"clipping and any EMA of the updates. Only other resets may follow it. Give other layers their "
                    f"own optimizer through `optax.partition`.{_OFF}"
                )
    refuse_hostile(plan, outermost, _OFF)


def refuse_hostile(plan: Plan, state: Any, advice: str = "") -> None:
    """Raises if `state` belongs to an optimizer that fights a reset of the selected leaves."""
    for node in jax.tree.leaves(state, is_leaf=lambda node: optax_name(node) in _HOSTILE):
        # Under `optax.partition` it may be in charge of other leaves only. Lookahead's copy is in `params`.
        if (name := optax_name(node)) in _HOSTILE and (name == "LookaheadState" or mentions(plan, node)):
            raise ValueError(
                f"{_HOSTILE[name]}. Use another optimizer, or call `wr.reset` between epochs and then "
                f"initialise this one anew.{advice}"
            )


def _is_reset(state: Any) -> bool:
    """Whether this is the state of one of our transformations, or of a chain, mask or partition of nothing else."""
    return isinstance(state, WeightsResetState) or set(map(_is_reset, _children(state))) == {True}


def _children(state: Any) -> list[Any]:
    return list(state.values() if isinstance(state, Mapping) else state if isinstance(state, tuple) else ())
