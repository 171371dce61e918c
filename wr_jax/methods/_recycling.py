"""What the methods that recycle units share: which leaves they take, their batch, and the recycling itself."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from wr_jax._draw.values import Selection
from wr_jax._optax.transformation import needed
from wr_jax._select.plan import Plan
from wr_jax._settings import NO_INITIALIZERS, Initializers, Settings
from wr_jax._sharding import refuse_shards, with_auto_axes
from wr_jax._units.diagnose import check_units, is_dormant
from wr_jax._units.find import Units
from wr_jax._units.groups import Group


class UnitsState(NamedTuple):
    """The `method` in the state of `redo` and `continual_backprop`.

    Attributes:
        dormant: Each group's share of dormant units. For `continual_backprop`, those that were silent on the last
            batch; otherwise those that the last reset found.
        usage: The `Usage` of `continual_backprop`.
    """

    dormant: dict[str, jax.Array]
    usage: Any


def units_state(units: Units, usage: Any = None) -> UnitsState:
    """The state before the first update."""
    return UnitsState({name: jnp.zeros(group.shape[:-1], jnp.float32) for name, group in units.groups.items()}, usage)


class UnitSettings(Settings):
    """Selects every leaf that recycling can change. Biases and outgoing weights need no initializer."""

    def __init__(self, units: Units, initializers: Initializers) -> None:
        if not (groups := check_units(units).groups.values()):
            raise ValueError(f"`units` has no selected group, so there is nothing to recycle.\n{units}")
        super().__init__({part.path: 1.0 for x in groups for part in x.kernels + x.others}, initializers)
        self._zeroed = Settings({part.path: 1.0 for x in groups for part in x.biases + x.outgoing}, NO_INITIALIZERS)

    def plan(self, params: Any) -> tuple[Plan, list[Any]]:
        drawn, flat = super().plan(params)
        return _joined(self._zeroed.plan(params)[0], drawn), flat


@functools.lru_cache(maxsize=64)
def _joined(zeroed: Plan, drawn: Plan) -> Plan:
    leaves = {leaf.position: leaf._replace(rate=0) for leaf in zeroed.leaves + drawn.leaves}
    return dataclasses.replace(drawn, leaves=tuple(leaves[at] for at in sorted(leaves)))


def batch_of(extra: Mapping[str, Any], method: str) -> dict[str, Any]:
    """The `inputs=` of an update."""
    return {"inputs": needed(extra, "inputs", "a tuple of the model's inputs", method)}


def measure_batch(fn: Callable[..., Any], units: Units, params: Any, inputs: Any, axis_name: Any) -> dict[str, Any]:
    """`Units.measure`, averaged over the replicas that each hold a part of the batch."""
    if not isinstance(inputs, tuple | list):
        raise TypeError(
            f"`inputs` must be a tuple of the model's inputs, as in `inputs=(x,)`, not a {type(inputs).__name__}."
        )
    if axis_name is None and (manual := jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(
            f"Each device along {list(manual)} has its own batch, so replicas would recycle different units. Pass "
            "the `axis_name` of your `pmap` or `shard_map`, or `axis_name=()` if the devices train separate models."
        )
    measures = units.measure(fn, params, tuple(inputs))
    return measures if axis_name in (None, ()) else jax.lax.pmean(measures, axis_name)


def recycle_dormant(
    selection: Selection, weights: Any, key: Any, state: Any, *, groups: Any, scores: Any, tau: Any
) -> Any:
    """The rule of ReDo: recycles the units whose score is at most `tau` times their layer's mean."""
    chosen = {name: is_dormant(score, tau) for name, score in scores.items()}
    shares = {name: units.astype(jnp.float32).mean(-1) for name, units in chosen.items()}
    return *recycle(groups, chosen, selection, weights, key), state and state._replace(dormant=shares)


def recycle(
    groups: Mapping[str, Group], chosen: Mapping[str, Any], selection: Selection, weights: Any, key: Any
) -> Any:
    """The masks and values that give the chosen units fresh incoming weights, and zero biases and outgoing weights."""
    refuse_shards(selection.plan.by_path(weights))

    def spread(arrays: Any) -> list[list[jax.Array]]:
        weights, chosen, trainable = arrays
        drawn, zeroed = (selection.plan.by_path([jnp.zeros_like(w, bool) for w in weights]) for _ in range(2))
        for name, group in groups.items():
            units = jnp.append(chosen[name].ravel(), False)  # For the id -1.
            if trainable is not None:
                # Half a recycling would change the output. One idle reader, such as a later task's head, is fine.
                trains = selection.plan.by_path(trainable)
                for parts in (group.kernels, group.outgoing):
                    units &= jnp.stack([trains[part.path] for part in parts]).any()
            for masks, parts in ((drawn, group.kernels + group.others), (zeroed, group.biases + group.outgoing)):
                for path, ids in parts:
                    masks[path] |= units[ids]
        return [list(drawn.values()), list(zeroed.values())]

    drawn, zeroed = with_auto_axes(spread, (weights, chosen, selection.trainable), like=[list(weights)] * 2)
    # A weight from one recycled unit to another is zero.
    values = [jnp.where(mask, 0, xi) for mask, xi in zip(zeroed, selection.fresh(weights, key), strict=True)]
    return [a | b for a, b in zip(drawn, zeroed, strict=True)], values
