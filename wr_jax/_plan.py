"""Works out, once per kind of call, which leaf gets which rate and which initializer."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from wr_jax._arguments import ORDER
from wr_jax._by_value import ByValue
from wr_jax._initializers import FromInit
from wr_jax._roles import is_bias, why_not_a_kernel
from wr_jax._selection import assign, closest, paths_of

Shape = tuple[int, ...]
ZEROS = ByValue(jax.nn.initializers.zeros)


class StoredShapes(NamedTuple):
    """What a plan needs to know of a `from_params`."""

    paths: tuple[str, ...]
    shapes: tuple[Shape, ...]


# Each pattern with the static part of its value. A rate is a shape, a schedule, or None for a plain 0.
RateKinds = tuple[tuple[str, Shape | ByValue | None], ...]
InitializerKinds = tuple[tuple[str, ByValue | FromInit | StoredShapes], ...]


class Generated(NamedTuple):
    """Fresh values come from a `from_init`. Its pattern names its random stream."""

    init: FromInit
    pattern: str


class Stored(NamedTuple):
    """Fresh values come from one array of a `from_params`."""

    initializer: int
    array: int


class Leaf(NamedTuple):
    """A selected leaf.

    Attributes:
        position: Its place in `jax.tree.leaves(params)`.
        rate: Its pattern's place among the rates, or a schedule.
        source: Where its fresh values come from. None when only the mask is wanted.
    """

    position: int
    path: str
    shape: Shape
    rate: int | ByValue
    source: ByValue | Generated | Stored | None


class Tie(NamedTuple):
    """Two patterns that match a path equally well, and so must have equal values."""

    argument: str
    first: int
    second: int
    path: str


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The static part of a reset. Equal arguments give the same object, so `jit` hashes it for free."""

    treedef: Any
    paths: tuple[str, ...]
    leaves: tuple[Leaf, ...]
    stored: tuple[Stored, ...]
    ties: tuple[Tie, ...]

    def pick(self, flat: Sequence[Any]) -> list[Any]:
        """The selected ones among all the leaves of a tree."""
        return [flat[leaf.position] for leaf in self.leaves]

    def by_path(self, picked: Sequence[Any]) -> dict[str, Any]:
        """A value for each selected leaf, under its path."""
        return {leaf.path: value for leaf, value in zip(self.leaves, picked, strict=True)}

    def merge(self, flat: Sequence[Any], picked: Sequence[Any]) -> Any:
        """The tree of `flat`, with `picked` in place of the selected leaves."""
        flat = list(flat)
        for leaf, value in zip(self.leaves, picked, strict=True):
            flat[leaf.position] = value
        return self.treedef.unflatten(flat)


@functools.lru_cache(maxsize=256)
def make_plan(
    treedef: Any, shapes: tuple[Shape | None, ...], rates: RateKinds, initializers: InitializerKinds | None
) -> Plan:
    """Matches patterns to a tree. `shapes` has None for each leaf that is not a weight."""
    paths = paths_of(treedef.unflatten([object()] * len(shapes)))
    weights = {path: shape for path, shape in zip(paths, shapes, strict=True) if shape is not None}
    if not weights:
        raise TypeError(f"`params` holds no floating-point array. {ORDER}")
    rate_of = assign("rates", [pattern for pattern, _ in rates], paths)
    initializer_of = assign("initializers", [pattern for pattern, _ in initializers or ()], paths)
    copies = collections.Counter(paths)

    leaves, ties = [], []
    for position, (path, shape) in enumerate(zip(paths, shapes, strict=True)):
        if shape is None or not rate_of[position]:
            continue
        at, *rivals = rate_of[position]
        ties += [Tie("rates", at, rival, path) for rival in rivals]
        pattern, kind = rates[at]
        if kind is None:
            continue
        if copies[path] > 1:
            raise ValueError(f"Two leaves of `params` have the path {path!r}. Rename one of them.")
        if not isinstance(kind, ByValue):
            check_rate_shape(f"`rates` pattern {pattern!r}", kind, path, shape)
        source = None
        if initializers is not None:
            if not initializer_of[position]:
                raise ValueError(
                    f"{path!r} is selected, but `initializers` has no pattern for it. "
                    "Add one, or leave the leaf out. A plain rate of 0 does that; a traced one does not."
                )
            first, *rivals = initializer_of[position]
            ties += [Tie("initializers", first, rival, path) for rival in rivals]
            source = _source(initializers, initializer_of[position], path, weights)
        leaves.append(Leaf(position, path, shape, kind if isinstance(kind, ByValue) else at, source))

    stored = tuple(leaf.source for leaf in leaves if isinstance(leaf.source, Stored))
    return Plan(treedef, tuple(paths), tuple(leaves), stored, tuple(ties))


def check_rate_shape(what: str, rate: Shape, path: str, shape: Shape) -> None:
    """An array of rates lines up with the leaf's leading axes, and never enlarges it."""
    if len(rate) > len(shape) or any(r not in (1, s) for r, s in zip(rate, shape, strict=False)):
        raise ValueError(
            f"{what} has shape {rate}, which does not line up with the leading axes of {path!r}, "
            f"of shape {shape}. Select that leaf by its own pattern, or use `jax.vmap` for several rates."
        )


def _source(
    initializers: InitializerKinds, matches: Sequence[int], path: str, weights: Mapping[str, Shape]
) -> ByValue | Generated | Stored:
    pattern, kind = initializers[matches[0]]
    if isinstance(kind, FromInit):
        return Generated(kind, pattern)
    if isinstance(kind, StoredShapes):
        array = find("`from_params`", path, kind.paths)
        check_fresh_shape("`from_params`", kind.shapes[array], path, weights[path])
        return Stored(matches[0], array)
    name = path.rpartition("/")[2]
    if not path or any(initializers[at][0].rpartition("/")[2] == name for at in matches):
        return kind
    if is_bias(path):
        return ZEROS
    if reason := why_not_a_kernel(path, weights):
        raise ValueError(
            f"`initializers` pattern {pattern!r} covers {path!r}, of shape {weights[path]}, but using it there "
            f"would be a guess: {reason}. Use `wr.from_init`, or name the leaf: {{{path!r}: initializer}}."
        )
    return kind


def find(what: str, path: str, paths: Sequence[str]) -> int:
    """The place of a selected leaf in the tree that `what` gives."""
    if path not in paths:
        raise ValueError(
            f"The tree of {what} in `initializers` has no array at {path!r}. It must have the paths of "
            f"`params`, from the same root. {closest(path, paths)}"
        )
    return paths.index(path)


def check_fresh_shape(what: str, fresh: Shape, path: str, shape: Shape) -> None:
    """Fresh values are never broadcast: that would give many weights one value."""
    if fresh != shape:
        raise ValueError(
            f"{what} in `initializers` gives shape {fresh} for {path!r}, which has shape {shape}. "
            "It must give one value for each weight."
        )
