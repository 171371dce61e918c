"""Traces a user's initializer or model, and refuses one that would not give new values at each reset."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._draw.initializers import FromInit
from wr_jax._draw.program import Program, trace
from wr_jax._draw.random import wrap_words
from wr_jax._draw.values import draw_leaf, is_placed
from wr_jax._select.paths import weights_by_path
from wr_jax._select.plan import Leaf, pick_fresh
from wr_jax._sharding import mesh_of

_threefry_key = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")


def trace_initializer(init: Any, leaves: Sequence[Leaf], weights: Mapping[str, Any]) -> Program:
    """A program from the words of each leaf's stream to its fresh values."""
    what = "`from_init`" if type(init) is FromInit else "The initializer"

    def draw(keys: list[jax.Array]) -> list[Any]:
        if isinstance(init, FromInit):
            arrays = weights_by_path(init.fn(keys[0]))
        else:
            pairs = zip(leaves, keys, strict=True)
            arrays = {x.path: draw_leaf(init, x, key, jnp.result_type(weights[x.path])) for x, key in pairs}
        return [jnp.asarray(pick_fresh(what, arrays, leaf)) for leaf in leaves]

    def traced(mesh: Any, wrap: Callable[[Any], Any]) -> Program:
        words = [jax.ShapeDtypeStruct((2,), np.uint32)] * len(leaves)
        with jax.sharding.use_abstract_mesh(mesh):
            program = trace(lambda *words: draw(list(map(wrap, words))), *words)
            may_be_fixed = program.consts or not any(program.code.reads)
            again = trace(lambda *words: draw(list(map(wrap, words))), *words) if may_be_fixed else program
        ignores_key = not any(program.code.reads) and "random_bits" in str(program.code.jaxpr)
        if ignores_key or (again is not program and again.contents() != program.contents()):
            raise ValueError(
                f"{what} for {leaves[0].path!r} ignores its key, so every reset would repeat one draw. Draw from that "
                "key with `jax.random`, not with NumPy. To return to fixed values, use `wr.from_params`."
            )
        return program

    # A model that places its own arrays needs the axes explicit, and JAX's own key.
    if (mesh := mesh_of(weights)).explicit_axes and is_placed(program := traced(mesh, _threefry_key)):
        return program
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))
    with contextlib.suppress(Exception):  # Some samplers, such as `poisson`, take only JAX's own key.
        return traced(mesh, wrap_words)
    return traced(mesh, _threefry_key)  # The bits are the same, and any other error comes again.
