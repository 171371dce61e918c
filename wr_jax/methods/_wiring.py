"""Works out, from the user's word on which layer feeds which, where each unit's weights are."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from wr_jax._select.paths import closest
from wr_jax._select.plan import Leaf, Plan
from wr_jax._select.roles import is_bias
from wr_jax._settings import NO_INITIALIZERS, Initializers, Settings

_KERNELS = ("kernel", "w", "weight")
Wiring = Mapping[str, str | Sequence[str]]


class Piece(NamedTuple):
    """A leaf that has weights of every unit of a layer. Reshaped to `(-1, units, run)`, its axis 1 is the unit."""

    leaf: Leaf
    run: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layer:
    """A layer whose units may be recycled.

    Attributes:
        axis: The axis of its activations that counts the units.
        own: Its kernel and bias, and the leaves of its norms.
        drawn: The paths among those that get fresh values. The bias gets zeros.
        outgoing: The kernels that read it.
    """

    name: str
    units: int
    axis: int
    own: tuple[Piece, ...]
    drawn: tuple[str, ...]
    outgoing: tuple[Piece, ...]


def find_layers(params: Any, wiring: Wiring) -> tuple[Layer, ...]:
    """The layers that `wiring` names, in alphabetical order."""
    return _find_layers(_everything(params), checked(wiring))


class UnitSettings(Settings):
    """Selects every leaf that recycling can change. Only incoming weights need an initializer."""

    def __init__(self, wiring: Wiring, initializers: Initializers) -> None:
        super().__init__(1.0, initializers)
        self._wiring, self._given = dict(checked(wiring)), initializers

    def plan(self, params: Any) -> tuple[Plan, list[Any]]:
        layers = find_layers(params, self._wiring)
        drawn, flat = Settings({path: 1.0 for layer in layers for path in layer.drawn}, self._given).plan(params)
        return _with_zeros(drawn, _everything(params), layers), flat


def checked(wiring: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """`wiring`, hashable and in order."""
    pairs = []
    for layer, readers in wiring.items() if isinstance(wiring, Mapping) else ():
        pairs.append((layer, tuple(readers) if isinstance(readers, list | tuple) else (readers,)))
    if not pairs or not all(isinstance(name, str) for layer, readers in pairs for name in (layer, *readers)):
        raise TypeError(
            "`wiring` must map the path of each layer to the path, or a list of the paths, of the layers that read "
            f"its units, as in {{'Dense_0': 'Dense_1'}}. It is {wiring!r:.80}."
        )
    return tuple(sorted(pairs))


def _everything(params: Any) -> Plan:
    return Settings(1.0, NO_INITIALIZERS).plan(params)[0]


@functools.lru_cache(maxsize=64)
def _with_zeros(drawn: Plan, everything: Plan, layers: tuple[Layer, ...]) -> Plan:
    paths = {piece.leaf.path for layer in layers for piece in (*layer.own, *layer.outgoing)}
    leaves = {leaf.path: leaf for leaf in everything.leaves if leaf.path in paths}
    leaves |= {leaf.path: leaf._replace(rate=0) for leaf in drawn.leaves}
    return dataclasses.replace(drawn, leaves=tuple(leaves.values()))


@functools.lru_cache(maxsize=64)
def _find_layers(everything: Plan, wiring: tuple[tuple[str, tuple[str, ...]], ...]) -> tuple[Layer, ...]:
    readers = [reader for _, each in wiring for reader in each]
    if twice := next((reader for reader in readers if readers.count(reader) > 1), None):
        raise ValueError(
            f"`wiring` names {twice!r} twice as a reader. Where layers are added or joined, cutting one unit's "
            "outgoing weights would cut other units too. Leave such layers out."
        )
    return tuple(_layer(everything, name, each) for name, each in wiring)


def _layer(everything: Plan, name: str, readers: Sequence[str]) -> Layer:
    kernel, rest = _split(everything, name)
    if kernel is None:
        raise ValueError(f"`wiring` names {name!r}, which has no kernel. List a norm among its layer's readers.")
    out_axis = _axes(kernel)[1]
    units = kernel.shape[out_axis]
    if odd := next((leaf for leaf in rest if not is_bias(leaf.path) or math.prod(leaf.shape) != units), None):
        raise ValueError(
            f"`wiring` names {name!r}, which is not a plain dense or convolutional layer: beside a kernel of shape "
            f"{kernel.shape} it has {odd.path!r}, of shape {odd.shape}."
        )
    own = [Piece(kernel, math.prod(kernel.shape[out_axis + 1 :]))]
    own += [Piece(bias, 1) for bias in rest]
    drawn, outgoing = [kernel.path], []
    for reader in readers:
        matrix, vectors = _split(everything, reader)
        if matrix is not None:
            outgoing.append(_outgoing(name, kernel, units, matrix))
        elif all(math.prod(leaf.shape) == units for leaf in vectors):
            own += [Piece(leaf, 1) for leaf in vectors]
            drawn += [leaf.path for leaf in vectors]
        else:
            raise ValueError(
                f"`wiring` says that {reader!r} reads {name!r}, but it has no kernel, and is not a norm with one "
                f"value for each of the {units} units."
            )
    if not outgoing:
        raise ValueError(f"`wiring` gives {name!r} no reader with a kernel, so its units have no outgoing weights.")
    axis = 1 - len(kernel.shape) if _units_first(kernel) else -1
    return Layer(name, units, axis, tuple(own), tuple(drawn), tuple(outgoing))


def _outgoing(name: str, kernel: Leaf, units: int, matrix: Leaf) -> Piece:
    in_axis = _axes(matrix)[0]
    inputs, run = matrix.shape[in_axis], math.prod(matrix.shape[in_axis + 1 :])
    flattened = len(kernel.shape) > 2 and len(matrix.shape) == 2 and inputs % units == 0
    if inputs != units and not flattened:
        raise ValueError(
            f"`wiring` says that {matrix.path!r}, which has {inputs} inputs, reads the {units} units of {name!r}. "
            "The numbers must be equal, or a multiple where a convolution is flattened into a dense layer."
        )
    # Flattened with channels last, channel c feeds the rows c, c + units, ...; with channels first, a block.
    return Piece(matrix, run * inputs // units if _units_first(matrix) else run)


def _split(everything: Plan, layer: str) -> tuple[Leaf | None, list[Leaf]]:
    """A layer's kernel, if it has one, and its other leaves."""
    leaves = [leaf for leaf in everything.leaves if leaf.path.rpartition("/")[0] == layer]
    if not leaves:
        layers = list(dict.fromkeys(leaf.path.rpartition("/")[0] for leaf in everything.leaves))
        raise ValueError(f"`wiring` names {layer!r}, which is not the whole path of a layer. {closest(layer, layers)}")
    kernel = next((leaf for leaf in leaves if leaf.path.rpartition("/")[2] in _KERNELS and len(leaf.shape) > 1), None)
    if kernel and any(
        is_bias(leaf.path) and leaf.shape == kernel.shape and math.prod(leaf.shape) > max(leaf.shape) for leaf in leaves
    ):
        raise ValueError(f"`wiring` names {layer!r}, a norm with several values for each unit. That is not supported.")
    return kernel, [leaf for leaf in leaves if leaf is not kernel]


def _axes(kernel: Leaf) -> tuple[int, int]:
    """The axis of a kernel's inputs, and that of its units."""
    if _units_first(kernel):
        return 1, 0
    last = len(kernel.shape) - 1
    # Haiku stores a transposed convolution as (..., out, in), and by default names it `conv2_d_transpose`.
    swapped = last > 1 and re.search(r"transpose[^/]*/w$", kernel.path, re.IGNORECASE)
    return (last, last - 1) if swapped else (last - 1, last)


def _units_first(kernel: Leaf) -> bool:
    """Equinox's `weight` is (out, in, ...), and its images have their channels first."""
    return kernel.path.rpartition("/")[2] == "weight"
