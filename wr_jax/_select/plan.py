"""Works out, once per kind of call, which leaf gets which rate and which initializer."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wr_jax._arguments import ORDER
from wr_jax._select.paths import assign, closest, outside_equinox, paths_of
from wr_jax._select.roles import is_bias, why_not_a_kernel

Shape = tuple[int, ...]
ZEROS = -1  # In place of an initializer's number, for a bias under one that is meant for kernels.
# Each pattern with what a plan must know of its value. For a rate that is its shape, or None for a plain 0. For an
# initializer it is whether it gives whole trees, as `from_init` and `from_params` do, or sees only a shape.
RateKinds = tuple[tuple[str, Shape | None], ...]
InitializerKinds = tuple[tuple[str, bool], ...]


class Leaf(NamedTuple):
    """A selected leaf.

    Attributes:
        position: Its place in `jax.tree.leaves(params)`.
        rate: Its pattern's place among the rates.
        initializer: Its pattern's place among the initializers, or `ZEROS`.
        stream: The name of the random stream of its fresh values.
    """

    position: int
    path: str
    shape: Shape
    rate: int
    initializer: int
    stream: str


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """The static part of a reset. Equal arguments give the same object, so `jit` hashes it for free.

    Attributes:
        ties: Patterns that match a path equally well, and so must have equal values: the argument's name, their
            two places in it, and the path.
    """

    treedef: Any
    paths: tuple[str, ...]
    leaves: tuple[Leaf, ...]
    ties: tuple[tuple[str, int, int, str], ...]

    @functools.cached_property
    def by_initializer(self) -> dict[int, list[Leaf]]:
        """The selected leaves of each initializer."""
        groups = {}
        for leaf in self.leaves:
            groups.setdefault(leaf.initializer, []).append(leaf)
        return groups

    def pick(self, flat: Sequence[Any]) -> list[Any]:
        """The selected ones among all the leaves of a tree."""
        return [flat[leaf.position] for leaf in self.leaves]

    def by_path(self, picked: Sequence[Any]) -> dict[str, Any]:
        """A value for each selected leaf, under its path."""
        return {leaf.path: value for leaf, value in zip(self.leaves, picked, strict=True)}

    def merge(self, flat: Sequence[Any], picked: Sequence[Any]) -> Any:
        """The tree of `flat`, with `picked` in place of the selected leaves."""
        new = {leaf.position: value for leaf, value in zip(self.leaves, picked, strict=True)}
        return self.treedef.unflatten([new.get(at, value) for at, value in enumerate(flat)])


@functools.lru_cache(maxsize=256)
def make_plan(treedef: Any, shapes: tuple[Any, ...], rates: RateKinds, initializers: InitializerKinds | None) -> Plan:
    """Matches patterns to a tree. `shapes` has each weight's shape, `float` for a Python float, and otherwise None."""
    paths = paths_of(treedef.unflatten([object()] * len(shapes)))
    if float in shapes:
        data = outside_equinox(treedef)
        shapes = tuple(shape if shape is not float else () if at in data else None for at, shape in enumerate(shapes))
    weights = {path: shape for path, shape in zip(paths, shapes, strict=True) if shape is not None}
    if not weights:
        raise TypeError(f"`params` holds no floating-point array. {ORDER}")
    rate_of = assign("rates", [pattern for pattern, _ in rates], paths)
    if len(weights) < len(paths):
        active = [pattern for pattern, shape in rates if shape is not None]
        assign("rates", active, list(weights), "floating-point array, and no other leaf can be reset")
    initializer_of = assign("initializers", [pattern for pattern, _ in initializers or ()], paths)
    copies = collections.Counter(paths)

    leaves, ties = [], []
    for position, (path, shape) in enumerate(zip(paths, shapes, strict=True)):
        if shape is None or not rate_of[position]:
            continue
        rate, *rivals = rate_of[position]
        ties += [("rates", rate, rival, path) for rival in rivals]
        pattern, rate_shape = rates[rate]
        if rate_shape is None:
            continue
        if copies[path] > 1:
            raise ValueError(f"Two leaves of `params` have the path {path!r}. Rename one of them.")
        check_rate_shape(f"`rates` pattern {pattern!r}", rate_shape, path, shape)
        matches = initializer_of[position]
        ties += [("initializers", matches[0], rival, path) for rival in matches[1:]]
        source = (ZEROS, path) if initializers is None else _source(initializers, matches, path, weights)
        leaves.append(Leaf(position, path, shape, rate, *source))
    return Plan(treedef, tuple(paths), tuple(leaves), tuple(ties))


def check_rate_shape(what: str, rate: Shape, path: str, shape: Shape) -> None:
    """An array of rates lines up with the leaf's leading axes, and never enlarges it."""
    if len(rate) > len(shape) or any(r not in (1, s) for r, s in zip(rate, shape, strict=False)):
        raise ValueError(
            f"{what} has shape {rate}, which does not line up with the leading axes of {path!r}, "
            f"of shape {shape}. Select that leaf by its own pattern, or use `jax.vmap` for several rates."
        )


def _source(kinds: InitializerKinds, matches: list[int], path: str, weights: Mapping[str, Shape]) -> tuple[int, str]:
    if not matches:
        raise ValueError(
            f"{path!r} is selected, but `initializers` has no pattern for it. "
            "Add one, or leave the leaf out. A plain rate of 0 does that; a traced one does not."
        )
    pattern, gives_trees = kinds[matches[0]]
    if gives_trees or not path or path.rpartition("/")[2] in [kinds[at][0].rpartition("/")[2] for at in matches]:
        return matches[0], f"from_init {pattern}" if gives_trees else path
    if is_bias(path):
        return ZEROS, path
    if reason := why_not_a_kernel(path, weights):
        raise ValueError(
            f"`initializers` pattern {pattern!r} covers {path!r}, of shape {weights[path]}, but using it there "
            f"would be a guess: {reason}. Use `wr.from_init`, or name the leaf: {{{path!r}: initializer}}."
        )
    return matches[0], path


def pick_fresh(what: str, arrays: Mapping[str, Any], leaf: Leaf) -> Any:
    """A leaf's fresh values, among those that `what` gives. They are never broadcast, which would repeat values."""
    if leaf.path not in arrays:
        raise ValueError(
            f"The tree of {what} in `initializers` has no array at {leaf.path!r}. It must have the paths of "
            f"`params`, from the same root. {closest(leaf.path, list(arrays))}"
        )
    if (shape := np.shape(arrays[leaf.path])) != leaf.shape:
        raise ValueError(
            f"{what} in `initializers` gives shape {shape} for {leaf.path!r}, which has shape {leaf.shape}. "
            "It must give one value for each weight."
        )
    return arrays[leaf.path]
