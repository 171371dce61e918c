"""What ReDo and continual backprop share: how active units are, and recycling some of them."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from wr_jax._draw.values import Selection
from wr_jax._sharding import allow_transfers, refuse_shards, with_auto_axes
from wr_jax.methods._options import number
from wr_jax.methods._wiring import Layer, Wiring, find_layers

ByLayer = dict[str, jax.Array]


class UnitsState(NamedTuple):
    """The `method` in the state of `redo` and `continual_backprop`.

    Attributes:
        dormant: Each layer's share of dormant units. For `redo`, those that it last recycled; for
            `continual_backprop`, those that were silent on the last batch.
        usage: The `Usage` of `continual_backprop`.
    """

    dormant: ByLayer
    usage: Any


@allow_transfers
def dormant_share(params: Any, wiring: Wiring, activations: Mapping[str, Any], *, tau: float = 0.0) -> ByLayer:
    """Each layer's share of units whose mean absolute activation is at most `tau` times the layer's.

    Args:
        params: As for `apply_redo`.
        wiring: As for `apply_redo`.
        activations: As for `apply_redo`.
        tau: As for `apply_redo`.

    Returns:
        The shares, under the layers' paths.

    Examples:
        >>> params = {"hidden": {"kernel": jnp.ones((3, 4))}, "head": {"kernel": jnp.ones((4, 1))}}
        >>> print(dormant_share(params, {"hidden": "head"}, {"hidden": jnp.array([[1.0, 0.0, 2.0, 3.0]])})["hidden"])
        0.25
    """
    layers = find_layers(params, wiring)
    return _dormant_share(layers, pick_activations(layers, activations), number("tau", tau))


def units_state(wiring: Wiring, usage: Any = None) -> UnitsState:
    """The state before the first update."""
    return UnitsState({name: jnp.zeros((), jnp.float32) for name in wiring}, usage)


def pick_activations(layers: Sequence[Layer], activations: Any) -> ByLayer:
    """Checks that each layer has activations, one for each unit."""
    for layer in layers:
        if not isinstance(activations, Mapping) or layer.name not in activations:
            found = f"the keys {list(activations)}" if isinstance(activations, Mapping) else "no keys"
            raise ValueError(f"`activations` must map {layer.name!r} to the output of its units, but it has {found}.")
        shape = getattr(activations[layer.name], "shape", None)
        if shape is None or len(shape) < -layer.axis or shape[layer.axis] != layer.units or 0 in shape:
            found = f"a {type(activations[layer.name]).__name__}" if shape is None else f"of shape {shape}"
            raise ValueError(
                f"`activations` for {layer.name!r} is {found}, but it must be an array with the layer's "
                f"{layer.units} units on axis {layer.axis}. Take it after the nonlinearity and before any flatten."
            )
    return {layer.name: activations[layer.name] for layer in layers}


def activity(layers: Sequence[Layer], activations: ByLayer) -> ByLayer:
    """Each unit's mean absolute activation."""
    refuse_shards({f"activations/{name}": x for name, x in activations.items()})

    def mean(layer: Layer, x: jax.Array) -> jax.Array:
        return jnp.abs(jnp.moveaxis(x, layer.axis, -1)).astype(jnp.float32).reshape(-1, layer.units).mean(0)

    return with_auto_axes(lambda given: {layer.name: mean(layer, given[layer.name]) for layer in layers}, activations)


def dormant(means: ByLayer, tau: Any) -> ByLayer:
    """Which units are dormant. In a layer that is silent, all are; in one that overflowed, none."""
    return {name: (mean <= tau * mean.mean()) & jnp.isfinite(mean.mean()) for name, mean in means.items()}


def shares(chosen: ByLayer) -> ByLayer:
    """Each layer's share of chosen units."""
    return {name: units.astype(jnp.float32).mean() for name, units in chosen.items()}


def recycle(layers: Sequence[Layer], chosen: ByLayer, selection: Selection, weights: Any, key: Any) -> tuple[Any, Any]:
    """The chosen units get fresh incoming weights, a bias of zero, and outgoing weights of zero."""
    if selection.trainable is not None:
        # Half a recycling would change the output. A reader that is idle, as a later task's head is, stops nothing.
        trains = selection.plan.by_path(selection.trainable)
        chosen = {
            layer.name: chosen[layer.name]
            & trains[layer.own[0].leaf.path]
            & jnp.stack([trains[leaf.path] for leaf, _ in layer.outgoing]).any()
            for layer in layers
        }
    refuse_shards(selection.plan.by_path(weights))

    def spread(arrays: Any) -> list[list[jax.Array]]:
        old, chosen = arrays
        sides = []
        for side in map(operator.attrgetter, ("own", "outgoing")):
            masks = selection.plan.by_path([jnp.zeros_like(w, bool) for w in old])
            for layer in layers:
                for leaf, run in side(layer):
                    view = masks[leaf.path].reshape(-1, layer.units, run)
                    masks[leaf.path] = (view | chosen[layer.name][None, :, None]).reshape(leaf.shape)
            sides.append(list(masks.values()))
        return sides

    own, cut = with_auto_axes(spread, (weights, chosen), like=[list(weights)] * 2)
    # A weight from one recycled unit to another is cut.
    new = [jnp.where(mask, 0, xi) for mask, xi in zip(cut, selection.fresh(weights, key), strict=True)]
    return [a | b for a, b in zip(own, cut, strict=True)], new


@jax.jit
def _dormant_share(layers: Sequence[Layer], activations: ByLayer, tau: Any) -> ByLayer:
    return shares(dormant(activity(layers, activations), tau))
