"""Where fresh values come from."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._by_value import ByValue
from wr_jax._selection import by_path

Axes = int | Sequence[int]
ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)

# The quantile of a normal cut at 2 sigma and rescaled to variance 1 is x P(s) / Q(s), where x is uniform on
# [-1, 1] and s = 1 - x**2. A minimax fit, highest power first. Its error is under 4e-6, and it stays inside
# the cut.
_P = (4.90830257, 31.8326499, 19.8944664, 2.27369095)
_Q = (8.41360261, 23.4419487, 10.459051, 1.0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ScaledNormal:
    """A normal cut at 2 sigma, with He's or Glorot's variance."""

    name: str
    in_axis: tuple[int, ...]
    out_axis: tuple[int, ...]
    batch_axis: tuple[int, ...]

    def std(self, shape: Sequence[int]) -> float:
        """The standard deviation of the values drawn for `shape`."""
        size = fan_in = fan_out = math.prod(shape)
        if size == 0:
            return 0.0
        if len(shape) > 1:
            axes = (self.in_axis, self.out_axis, self.batch_axis)
            inputs, outputs, batch = (math.prod(shape[axis] for axis in group) for group in axes)
            fan_in, fan_out = size / (outputs * batch), size / (inputs * batch)
        return math.sqrt(2 / (fan_in if self.name == "he_normal" else fan_in + fan_out))

    def __call__(self, key: jax.Array, shape: Sequence[int] | None = None, dtype: Any = jnp.float32) -> jax.Array:
        if shape is None:
            raise TypeError(
                f"{self} was called without a shape. `optax.inject_hyperparams` takes any callable for a "
                "schedule: wrap only the optimizer in it, and chain the link after that."
            )
        if jnp.dtype(dtype).itemsize > 4:  # The fit has float32's precision, and is real.
            unit = jax.nn.initializers.variance_scaling(1, "fan_in", "truncated_normal", (), ())
            return unit(key, shape, dtype) * (math.sqrt(math.prod(shape)) * self.std(shape))
        bits = jax.random.bits(key, shape, jnp.uint32)
        x = jax.lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32) * 2.0**-31
        s = 1 - x * x
        std = self.std(shape)
        return (x * _horner([std * p for p in _P], s) / _horner(_Q, s)).astype(dtype)

    def __repr__(self) -> str:
        defaults = {"in_axis": (-2,), "out_axis": (-1,), "batch_axis": ()}
        options = (f"{name}={vars(self)[name]}" for name in defaults if vars(self)[name] != defaults[name])
        return f"{self.name}({', '.join(options)})"


def _horner(coefficients: Sequence[float], x: jax.Array) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _scaled_normal(name: str, *axes: Axes) -> ScaledNormal:
    return ScaledNormal(name, *(tuple(a) if isinstance(a, Sequence) else (a,) for a in axes))


def he_normal(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = ()) -> ScaledNormal:
    """He's initializer: the distribution and options of `jax.nn.initializers.he_normal`, drawn faster.

    The variance is `2 / fan_in`. On a 1-D shape both fans are its length, as in Keras.

    Examples:
        >>> he_normal()(jax.random.key(0), (200, 3)).shape
        (200, 3)
        >>> he_normal().std((200, 3))
        0.1
    """
    return _scaled_normal("he_normal", in_axis, out_axis, batch_axis)


def glorot_normal(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = ()) -> ScaledNormal:
    """Glorot's initializer: as `he_normal`, with variance `2 / (fan_in + fan_out)`."""
    return _scaled_normal("glorot_normal", in_axis, out_axis, batch_axis)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FromInit:
    """A model's own `fn(key) -> params`."""

    init: ByValue

    def __repr__(self) -> str:
        return "from_init"


def from_init(fn: Callable[[jax.Array], Any]) -> FromInit:
    """Takes fresh values from the model's own initialisation, which is right for any architecture.

    Layers that are not selected are never computed. Make this once: each new `lambda` compiles anew.

    Args:
        fn: Maps a key to a tree with the paths of `params`, such as
            `lambda key: model.init(key, x)["params"]`.
    """
    if not callable(fn):
        raise TypeError(
            f"`from_init` takes a function from a key to parameters, not {type(fn).__name__}. "
            "For a tree of values use `from_params`."
        )
    return FromInit(ByValue(fn))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FromParams:
    """Stored arrays. Only their paths are static, so `jit` takes the values as arguments."""

    arrays: tuple[Any, ...]
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return "from_params"


def from_params(tree: Any) -> FromParams:
    """Takes fresh values from a stored tree, such as the initial or the pretrained weights.

    The arrays are copied, so training may donate the originals. The tree needs only the selected layers.
    """
    found = weights_by_path(tree)
    if not found:
        raise TypeError(
            f"`from_params` takes a tree of floating-point arrays, and this {type(tree).__name__} holds none. "
            "For a function use `from_init`."
        )
    copies = (x if isinstance(x, jax.ShapeDtypeStruct) else jnp.copy(x) for x in found.values())
    return FromParams(tuple(copies), tuple(found))


def weights_by_path(tree: Any) -> dict[str, Any]:
    """The leaves that are weights, under their paths."""
    return {path: leaf for path, leaf in by_path(tree).items() if is_weight(leaf)}


def is_weight(leaf: Any) -> bool:
    """Whether a leaf is a floating-point array, real or abstract. No other leaf is ever reset."""
    return isinstance(leaf, ARRAY_TYPES) and _is_inexact(leaf.dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
