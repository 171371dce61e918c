"""Where fresh values come from."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from wr_jax._select.guards import DEFAULT_AXES, Kind
from wr_jax._select.paths import weights_by_path
from wr_jax._sharding import allow_transfers

Axes = int | Sequence[int]

# The quantile of a normal cut at 2 sigma and rescaled to variance 1 is x P(s) / Q(s), where x is uniform on
# [-1, 1] and s = 1 - x**2. A minimax fit, highest power first. Its error is under 4e-6, and it stays inside
# the cut.
_P = (4.90830257, 31.8326499, 19.8944664, 2.27369095)
_Q = (8.41360261, 23.4419487, 10.459051, 1.0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ScaledNormal:
    """What `he_normal` and `glorot_normal` return: a normal cut at 2 sigma, called as `init(key, shape, dtype)`."""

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
                "schedule: wrap only the optimizer in it, and chain the reset after that."
            )
        if jnp.dtype(dtype).itemsize > 4:  # The fit has float32's precision, and is real.
            unit = jax.nn.initializers.variance_scaling(1, "fan_in", "truncated_normal", (), ())
            return unit(key, shape, dtype) * (math.sqrt(math.prod(shape)) * self.std(shape))
        bits = jax.random.bits(key, shape, jnp.uint32)
        x = jax.lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32) * 2.0**-31
        s = 1 - x * x
        std = self.std(shape)
        return (x * horner([std * p for p in _P], s) / horner(_Q, s)).astype(dtype)

    def __repr__(self) -> str:
        defaults = {"in_axis": (-2,), "out_axis": (-1,), "batch_axis": ()}
        options = (f"{name}={vars(self)[name]}" for name in defaults if vars(self)[name] != defaults[name])
        return f"{self.name}({', '.join(options)})"


def horner(coefficients: Sequence[Any], x: jax.Array) -> Any:
    """A polynomial, highest power first. `jnp.polyval` is a loop, which XLA cannot fuse."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def _scaled_normal(name: str, *axes: Axes) -> ScaledNormal:
    return ScaledNormal(name, *_as_tuples(axes))


def _as_tuples(axes: Sequence[Axes]) -> Any:
    return tuple(tuple(a) if isinstance(a, Sequence) else (a,) for a in axes)


def he_normal(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = ()) -> ScaledNormal:
    """He's initializer: the distribution and options of `jax.nn.initializers.he_normal`, drawn faster.

    The variance is `2 / fan_in`. On a 1-D shape both fans are its length, as in Keras.

    Args:
        in_axis: The axis or axes of a kernel's inputs.
        out_axis: Those of its outputs.
        batch_axis: Those that count independent layers.

    Returns:
        An initializer, `init(key, shape, dtype)`. Its method `std(shape)` gives its spread.

    Examples:
        >>> he_normal()(jax.random.key(0), (200, 3)).shape
        (200, 3)
        >>> he_normal().std((200, 3))
        0.1
    """
    return _scaled_normal("he_normal", in_axis, out_axis, batch_axis)


def glorot_normal(in_axis: Axes = -2, out_axis: Axes = -1, batch_axis: Axes = ()) -> ScaledNormal:
    """Glorot's initializer: the distribution and options of `jax.nn.initializers.glorot_normal`, drawn faster.

    The variance is `2 / (fan_in + fan_out)`.

    Args:
        in_axis: As for `he_normal`.
        out_axis: As for `he_normal`.
        batch_axis: As for `he_normal`.

    Returns:
        An initializer, as `he_normal` does.

    Examples:
        >>> glorot_normal().std((150, 50))
        0.1
    """
    return _scaled_normal("glorot_normal", in_axis, out_axis, batch_axis)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class JaxInitializer:
    """One of `jax.nn.initializers`, equal to any other with the same options, so that it need not be traced anew."""

    fn: Callable[..., Any] = dataclasses.field(compare=False)
    options: tuple[Any, ...]

    def __call__(self, *arguments: Any) -> jax.Array:
        return self.fn(*arguments)


def by_value(fn: Any) -> JaxInitializer | None:
    """`fn` as a `JaxInitializer`, if it is JAX's own and its options cannot change."""
    if _is_from_jax(fn):
        cells = [cell.cell_contents for cell in fn.__closure__ or ()]
        options = [option for cell in cells for option in (cell if type(cell) is tuple else [cell])]
        if all(isinstance(option, str | int | float | type | None) for option in options):
            return JaxInitializer(fn, (fn.__code__, fn.__defaults__, *cells))


def _is_from_jax(fn: Any) -> bool:
    is_there = getattr(fn, "__globals__", None) is jax.nn.initializers.zeros.__globals__
    return is_there and fn.__code__.co_varnames[0] == "key"


def kind_of(init: Any) -> Kind:
    """What decides an initializer's values."""
    if type(init) is ScaledNormal:
        return Kind("fans", (init.in_axis, init.out_axis, init.batch_axis))
    if type(init) is TorchLayout:
        return kind_of(init.initializer)._replace(is_torch=True)
    if not _is_from_jax(fn := init.fn if type(init) is JaxInitializer else init):
        return Kind("tree" if type(init) in (FromInit, FromParams) else "function")
    name = fn.__qualname__.partition(".")[0]
    if name == "variance_scaling":
        options = inspect.getclosurevars(fn).nonlocals
        return Kind("fans", _as_tuples([options[axis] for axis in ("in_axis", "out_axis", "batch_axis")]))
    if name in ("normal", "truncated_normal", "uniform"):
        return Kind("spread")
    return Kind("constant" if name in ("zeros", "ones", "constant") else "function")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TorchLayout:
    """What `torch_layout` returns."""

    initializer: Callable[..., Any]


def torch_layout(initializer: Callable[..., Any]) -> TorchLayout:
    """An initializer for leaves that are named and laid out as in PyTorch, such as those of a safetensors file.

    A `weight` of rank 2 or more gets `initializer`, with its fans read as (out, in, ...). If its bias shows that it
    is (in, out, ...), as in GPT-2's `Conv1D`, it is read that way. A 1-D `weight` and a `running_var` get ones. A
    `bias`, a `running_mean` and LoRA's `lora_B` get zeros. An embedding gets `initializer` only if that has a fixed
    spread, as `normal(0.02)` has. Any other leaf is refused.

    Args:
        initializer: One for JAX's layout, with its default axes, such as `he_normal()`.

    Returns:
        A value for `initializers`.

    Examples:
        >>> from wr_jax import describe
        >>> params = {"fc.weight": jnp.ones((10, 200)), "fc.bias": jnp.ones(10), "norm.weight": jnp.ones(200)}
        >>> {row.path: row.std for row in describe(params, 1.0, torch_layout(he_normal())).rows}
        {'fc.bias': 0.0, 'fc.weight': 0.1, 'norm.weight': 0.0}
    """
    if not callable(initializer):
        found = type(initializer).__name__
        raise TypeError(f"`torch_layout` takes one initializer, such as `wr.he_normal()`, not a {found}.")
    if kind_of(initializer).axes != DEFAULT_AXES:
        raise ValueError("`torch_layout` says where the axes are, so give it an initializer with its default axes.")
    return TorchLayout(initializer)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class FromInit:
    """What `from_init` returns."""

    fn: Callable[[jax.Array], Any]


def from_init(fn: Callable[[jax.Array], Any]) -> FromInit:
    """Takes fresh values from the model's own initialisation, which is right for any architecture.

    Layers that are not selected are never computed. Outside `jit`, each reset traces `fn` again, and so sees any
    change to the model. To save that time, pass `jax.jit(fn)`.

    Args:
        fn: Maps a key to a tree with the paths of `params`, such as
            `lambda key: model.init(key, x)["params"]`.

    Returns:
        A value for `initializers`.

    Examples:
        >>> from wr_jax import reset
        >>> fresh = from_init(lambda key: {"gain": jnp.ones(2), "w": jax.random.normal(key, (2, 2))})
        >>> print(reset({"gain": jnp.zeros(2), "w": jnp.zeros((2, 2))}, jax.random.key(0), 1.0, fresh)["gain"])
        [1. 1.]
    """
    if not callable(fn):
        raise TypeError(
            f"`from_init` takes a function from a key to parameters, not {type(fn).__name__}. "
            "For a tree of values use `from_params`."
        )
    return FromInit(fn)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FromParams:
    """What `from_params` returns: arrays by path, which `jit` takes as arguments."""

    arrays: dict[str, Any] = dataclasses.field(repr=False)


@allow_transfers
def from_params(tree: Any) -> FromParams:
    """Takes fresh values from a stored tree, such as the initial or the pretrained weights.

    The arrays are copied, so training may donate the originals.

    Args:
        tree: Arrays at the paths of `params`. It needs only the selected layers.

    Returns:
        A value for `initializers`.

    Examples:
        >>> from wr_jax import reset
        >>> pretrained = from_params({"w": jnp.array([1.0, 2.0])})
        >>> print(reset({"w": jnp.zeros(2)}, jax.random.key(0), 1.0, pretrained)["w"])
        [1. 2.]
    """
    found = weights_by_path(tree)
    if not found:
        raise TypeError(
            f"`from_params` takes a tree of floating-point arrays, and this {type(tree).__name__} holds none. "
            "For a function use `from_init`."
        )
    return FromParams({path: x if type(x) is jax.ShapeDtypeStruct else jnp.copy(x) for path, x in found.items()})
