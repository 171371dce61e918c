"""FIRE: each kernel becomes the nearest orthogonal one."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._arguments import whole_number
from wr_jax._draw.initializers import Axes, he_normal, kind_of
from wr_jax._draw.values import Selection, at_least_float32
from wr_jax._reset import apply_rule
from wr_jax._select.guards import doubt_about_axes
from wr_jax._select.paths import WHOLE_TREE, weights_by_path
from wr_jax._select.roles import role_of
from wr_jax._settings import NO_INITIALIZERS, Settings
from wr_jax._sharding import allow_transfers, refuse_shards, with_auto_axes


@allow_transfers
def apply_fire(
    params: Any,
    layers: str | Sequence[str] = WHOLE_TREE,
    *,
    steps: int = 10,
    in_axis: Axes = -2,
    out_axis: Axes = -1,
    batch_axis: Axes = (),
    return_mask: bool = False,
) -> Any:
    """Makes each kernel orthogonal, and gives it a standard size. Use it where the task changes.

    A matrix is divided by its Frobenius norm, takes `steps` steps of `X <- 1.5 X - 0.5 X X^T X`, and is scaled by
    `sqrt(out / in)`. A convolution goes tap by tap, and is also divided by its number of taps. Nothing is drawn.
    Biases, norms and embeddings stay as they are.

    Args:
        params: As for `wr.reset`.
        layers: Patterns, as in `rates`, for the layers to change.
        steps: From 5 to 10 is in use. Fewer leave small singular values further below the rest.
        in_axis: The axis or axes of the kernels' inputs. For PyTorch's layout, 1. A kernel whose layout is in doubt
            is refused. If the kernels differ in layout, make one call for each.
        out_axis: Those of their outputs. For PyTorch's layout, 0.
        batch_axis: Those that count independent layers.
        return_mask: As for `wr.reset`.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> print(apply_fire({"kernel": jnp.array([[3.0, 0.0], [0.0, -1.0]])})["kernel"].round(4))
        [[ 1.  0.]
         [ 0. -1.]]

    References:
        The authors' code: github.com/isaac7778/FIRE, `vision/interventions/fire.py`.
    """
    patterns, steps = [layers] if isinstance(layers, str) else layers, whole_number("steps", steps, least=0)
    taken = Settings(dict.fromkeys(patterns, 1.0), NO_INITIALIZERS).plan(params)[0].leaves
    shapes = {path: np.shape(w) for path, w in weights_by_path(params).items()}
    if not (paths := [leaf.path for leaf in taken if role_of(leaf.path, shapes) == "kernel"]):
        raise ValueError(f"`layers` is {layers!r}, which takes no kernel.")
    axes = kind_of(he_normal(in_axis, out_axis, batch_axis)).axes
    for path in paths:
        if reason := doubt_about_axes(axes, path, shapes):
            raise ValueError(
                f"The layout of {path!r}, of shape {shapes[path]}, is in doubt: {reason}. Take such kernels in a "
                "call of their own, with their `in_axis`, `out_axis` and `batch_axis`, counted from 0."
            )
    settings = Settings({path or WHOLE_TREE: 1.0 for path in paths}, NO_INITIALIZERS)
    inputs = {"axes": _Static(axes), "steps": steps}
    return apply_rule(_orthogonalise, settings, params, jax.random.key(0), inputs, return_mask=return_mask)


@jax.tree_util.register_static
class _Static(tuple):
    """Numbers that `jit` must not trace."""


def _orthogonalise(selection: Selection, weights: Any, key: Any, state: None, *, axes: Any, steps: Any) -> Any:
    refuse_shards(selection.plan.by_path(weights))

    def one(w: jax.Array, steps: Any) -> jax.Array:
        inputs, outputs, layers = ([at % w.ndim for at in group] for group in axes)
        fan_in, fan_out, count = (math.prod(w.shape[at] for at in group) for group in (inputs, outputs, layers))
        # The longer side comes first, so that `X^T X` is the smaller product.
        last = inputs + outputs if fan_in >= fan_out else outputs + inputs
        moved = jnp.moveaxis(w, last, range(-len(last), 0)).astype(at_least_float32(w.dtype))
        x = moved.reshape(-1, max(fan_in, fan_out), min(fan_in, fan_out))
        norm = jnp.linalg.norm(x, axis=(1, 2), keepdims=True).astype(x.dtype)
        x = jax.lax.fori_loop(0, steps, lambda _, x: _newton_schulz(x), x / jnp.where(norm == 0, 1, norm))
        scaled = x * (math.sqrt(fan_out / fan_in) * count / len(x))
        return jnp.moveaxis(scaled.reshape(moved.shape), range(-len(last), 0), last)

    values = with_auto_axes(lambda both: [one(w, both[1]) for w in both[0]], (weights, steps), like=list(weights))
    return [jnp.ones_like(w, bool) for w in weights], values, state


def _newton_schulz(x: jax.Array) -> jax.Array:
    return 1.5 * x - 0.5 * jnp.matmul(x, jnp.matmul(x.conj().mT, x, precision="highest"), precision="highest")
