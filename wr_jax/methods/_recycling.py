"""What the methods that recycle units share: which leaves they take, their batch, and the recycling itself."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from wr_jax._draw.values import Selection, at_least_float32
from wr_jax._optax.transformation import needed
from wr_jax._select.plan import Plan
from wr_jax._settings import NO_INITIALIZERS, Initializers, Settings
from wr_jax._sharding import refuse_shards, with_auto_axes
from wr_jax._units.activations import by_unit
from wr_jax._units.diagnose import check_units, is_dormant
from wr_jax._units.find import Units
from wr_jax._units.groups import Group, Part


class UnitsState(NamedTuple):
    """The `method` in the state of a method that works on units.

    Attributes:
        dormant: Each group's share of dormant units. For `continual_backprop`, those that were silent on the last
            batch; for `calibrated_partial_reset`, those that had no gradient on it; otherwise those that the last
            reset found.
        usage: For each group, the `Usage` of `continual_backprop`, or the utility of `calibrated_partial_reset`.
    """

    dormant: dict[str, jax.Array]
    usage: Any


def units_state(units: Units, usage: Any = None) -> UnitsState:
    """The state before the first update."""
    return UnitsState({name: jnp.zeros(group.shape[:-1], jnp.float32) for name, group in units.groups.items()}, usage)


class UnitSettings(Settings):
    """Selects the leaves that a method draws, and those that it changes with no initializer.

    Each of the two is named by fields of `Group`.
    """

    def __init__(
        self,
        units: Units,
        initializers: Initializers,
        drawn: Sequence[str] = ("kernels", "others"),
        changed: Sequence[str] = ("biases", "outgoing"),
    ) -> None:
        if not (groups := check_units(units).groups.values()):
            raise ValueError(f"`units` has no selected group, so there is nothing to recycle.\n{units}")

        def rates(fields: Sequence[str]) -> dict[str, float]:
            return {part.path: 1.0 for group in groups for field in fields for part in getattr(group, field)}

        super().__init__(rates(drawn), initializers)
        self._changed = Settings(rates(changed), NO_INITIALIZERS)

    def plan(self, params: Any) -> tuple[Plan, list[Any]]:
        drawn, flat = super().plan(params)
        return _joined(self._changed.plan(params)[0], drawn), flat


@functools.lru_cache(maxsize=64)
def _joined(changed: Plan, drawn: Plan) -> Plan:
    leaves = {leaf.position: leaf._replace(rate=0) for leaf in changed.leaves + drawn.leaves}
    return dataclasses.replace(drawn, leaves=tuple(leaves[at] for at in sorted(leaves)))


def batch_of(extra: Mapping[str, Any], method: str) -> dict[str, Any]:
    """The `inputs=` of an update."""
    return {"inputs": needed(extra, "inputs", "a tuple of the model's inputs", method)}


def measure_batch(fn: Callable[..., Any], units: Units, params: Any, inputs: Any, axis_name: Any) -> dict[str, Any]:
    """`Units.measure` of this replica's part of the batch."""
    if not isinstance(inputs, tuple | list):
        raise TypeError(
            f"`inputs` must be a tuple of the model's inputs, as in `inputs=(x,)`, not a {type(inputs).__name__}."
        )
    if axis_name is None and (manual := jax.sharding.get_abstract_mesh().manual_axes):
        raise ValueError(
            f"Each device along {list(manual)} has its own batch, so replicas would recycle different units. Pass "
            "the `axis_name` of your `pmap` or `shard_map`, or `axis_name=()` if the devices train separate models."
        )
    return units.measure(fn, params, tuple(inputs))


def over_replicas(measures: Any, axis_name: Any) -> Any:
    """The mean over the replicas that each hold a part of the batch."""
    return measures if axis_name in (None, ()) else jax.lax.pmean(measures, axis_name)


def magnitudes(group: Group, parts: Sequence[Part], arrays: Mapping[str, Any], places: int = 1) -> jax.Array:
    """The mean absolute value of each unit's entries in `parts`, as (*layers, places, units)."""

    def mean(picked: list[jax.Array]) -> jax.Array:
        total, count = 0, 0
        for array, (_, ids) in zip(picked, parts, strict=True):
            shared = [at for at, size in enumerate(ids.shape) if size == 1]
            sums = by_unit(group, jnp.abs(array).sum(shared, jnp.float32, keepdims=True), ids)
            total += sums.reshape(*group.shape[:-1], places, -1, group.shape[-1]).sum(-2)
            count += sums.shape[-2] // places * array.size // ids.size
        return jnp.asarray(total) / count

    return with_auto_axes(mean, jax.lax.stop_gradient([arrays[part.path] for part in parts]))


def recycle_dormant(
    selection: Selection, weights: Any, key: Any, state: Any, *, groups: Any, scores: Any, tau: Any
) -> Any:
    """The rule of ReDo: recycles the units whose score is at most `tau` times their layer's mean."""
    chosen = {name: is_dormant(score, tau) for name, score in scores.items()}
    shares = {name: units.astype(jnp.float32).mean(-1) for name, units in chosen.items()}
    return *recycle(groups, chosen, selection, weights, key), state and state._replace(dormant=shares)


def recycle(
    groups: Mapping[str, Group],
    chosen: Mapping[str, Any],
    selection: Selection,
    weights: Any,
    key: Any,
    means: Mapping[str, Any] = {},
) -> Any:
    """The masks and values that give the chosen units fresh incoming weights, and zero biases and outgoing weights.

    If a group has `means`, the mean activations of its chosen units move into the biases that follow.
    """
    refuse_shards(selection.plan.by_path(weights))

    def spread(arrays: Any) -> list[list[jax.Array]]:
        weights, chosen, trainable, means, fresh = arrays
        values, trains = selection.plan.by_path(weights), trainable_by_path(selection.plan, trainable)
        drawn, zeroed, shifts = ({path: jnp.zeros_like(w, bool) for path, w in values.items()} for _ in range(3))
        for name, group in groups.items():
            units = for_each_id(group, chosen[name], trains)
            for masks, parts in ((drawn, group.kernels + group.others), (zeroed, group.biases + group.outgoing)):
                for path, ids in parts:
                    masks[path] |= units[ids]
            for path, (kernel, ids), axes in group.next_biases if name in means else ():
                w, dtype = selection.plan.by_path(weights)[kernel], at_least_float32(values[path].dtype)
                mean = jnp.where(units & trains[kernel], jnp.append(means[name].ravel(), 0), 0).astype(dtype)
                shift = jnp.einsum(w.astype(dtype) * mean[ids], range(w.ndim), axes).reshape(values[path].shape)
                values[path], shifts[path] = values[path].astype(dtype) + shift, shifts[path] | (shift != 0)
        # A weight from one recycled unit to another is zero.
        xi = selection.plan.by_path(fresh)
        shifted = {x: jnp.where(drawn[x], xi[x], values[x].astype(xi[x].dtype)) if means else xi[x] for x in xi}
        return [[drawn[x] | zeroed[x] | shifts[x] for x in xi], [jnp.where(zeroed[x], 0, shifted[x]) for x in xi]]

    arrays = weights, chosen, selection.trainable, dict(means), selection.fresh(weights, key)
    return with_auto_axes(spread, arrays, like=[list(weights)] * 2)


def trainable_by_path(plan: Plan, trainable: Any) -> dict[str, Any]:
    """`Selection.trainable`, under each leaf's path."""
    return plan.by_path([True] * len(plan.leaves) if trainable is None else trainable)


def for_each_id(group: Group, values: jax.Array, trains: Mapping[str, Any]) -> jax.Array:
    """A value for each unit, to be indexed by `Part.ids`. It is zero for the id -1, and for a frozen group."""
    # Half a recycling would change the output. One idle reader, such as a later task's head, is fine.
    incoming, outgoing = (jnp.array([trains[x.path] for x in parts]).any() for parts in (group.kernels, group.outgoing))
    zero = jnp.zeros(1, values.dtype)
    return jnp.where(incoming & outgoing, jnp.concatenate([values.ravel(), zero]), zero)
