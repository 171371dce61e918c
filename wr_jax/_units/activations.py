"""Runs a jaxpr, and keeps the arrays that the readers of some groups read."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from wr_jax._sharding import with_auto_axes
from wr_jax._units.groups import Group
from wr_jax._units.trace import body_of, scan_layout

Place = tuple[int, ...]


def run(jaxpr: Any, arguments: Sequence[Any], places: set[Place]) -> tuple[list[Any], dict[Place, Any]]:
    """A jaxpr's outputs, and the arrays at `places`. Those in a scan are stacked."""
    kept = {}
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read(var: Any) -> Any:
        return var.val if type(var) is Literal else known[var]

    for number, equation in enumerate(jaxpr.eqns):
        inputs, here = list(map(read, equation.invars)), {place[1:] for place in places if place[0] == number}
        if any(len(place) > 1 for place in here):
            descend = _run_scan if equation.primitive.name == "scan" else _run_call
            outputs, found = descend(equation, inputs, here)
        else:
            with equation.ctx.manager:
                outputs = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
            outputs = outputs if equation.primitive.multiple_results else [outputs]
            found = {place: inputs[place[0]] for place in here}
        known.update(zip(equation.outvars, outputs, strict=True))
        kept |= {(number, *place): array for place, array in found.items()}
    return list(map(read, jaxpr.outvars)), kept


def _run_call(equation: Any, inputs: list[Any], places: set[Place]) -> Any:
    return run(body_of(equation.params), inputs, places)


def _run_scan(equation: Any, inputs: list[Any], places: set[Place]) -> Any:
    body, params = body_of(equation.params), equation.params
    start, end = scan_layout(body, [jnp.shape(x) for x in inputs], [var.aval.shape for var in equation.outvars])

    def turn(carry: list[Any], xs: list[Any]) -> Any:
        outputs, kept = run(body, [*inputs[:start], *carry, *xs], places)
        return outputs[: end - start], (outputs[end - start :], kept)

    carry, (ys, kept) = jax.lax.scan(turn, inputs[start:end], inputs[end:], params["length"], params["reverse"])
    return carry + ys, kept


def as_matrix(group: Group, kept: dict[Place, Any]) -> jax.Array:
    """A group's activations in float32, as (*layers, rows, units). Each place in an image or a sequence is a row."""

    def stacked(arrays: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([by_unit(group, x, tap.ids) for x, tap in zip(arrays, group.taps, strict=True)], axis=-2)

    return with_auto_axes(stacked, [kept[tap.place] for tap in group.taps])


def by_unit(group: Group, array: jax.Array, ids: np.ndarray) -> jax.Array:
    """An array's entries in float32, as (*layers, rows, units). Rows that share an entry of `ids` are adjacent."""
    own = [at for at, size in enumerate(ids.shape) if size > 1]
    flat = jnp.moveaxis(array, own, range(len(own))).reshape(ids.size, -1)
    order = np.argsort(ids, axis=None, kind="stable")[np.sum(ids < 0) :]
    flat = flat if np.array_equal(order, np.arange(ids.size)) else flat[order]
    return flat.reshape(*group.shape, -1).swapaxes(-1, -2).astype(jnp.float32)
