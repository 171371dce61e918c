"""Works out, once per kind of call, which leaf gets which rate and which initializer."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from wr_jax._select.guards import Kind, check_weight_norms, use_of
from wr_jax._select.paths import assign, closest, outside_equinox, paths_of
from wr_jax._select.roles import Shape

ZEROS, ONES = -1, -2  # In place of an initializer's number, for a bias or a gain under one that is meant for kernels.
# Each pattern with what a plan must know of its value. For a rate that is its shape, or None for a plain 0.
RateKinds = tuple[tuple[str, Shape | None], ...]
InitializerKinds = tuple[tuple[str, Kind], ...]


class Leaf(NamedTuple):
    """A selected leaf.

    Attributes:
        position: Its place in `jax.tree.leaves(params)`.
        rate: Its pattern's place among the rates.
        initializer: Its pattern's place among the initializers, or `ZEROS` or `ONES`.
        stream: The name of the random stream of its fresh values.
        order: Its axes in the order that the initializer expects, which under `torch_layout` is not their own.
    """

    position: int
    path: str
    shape: Shape
    rate: int
    initializer: int
    stream: str
    order: tuple[int, ...]

    @property
    def drawn_shape(self) -> Shape:
        """The shape that its initializer sees."""
        return tuple(self.shape[at] for at in self.order)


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
        leaf = Leaf(position, path, shape, rate, ZEROS, path, tuple(range(len(shape))))
        leaves.append(leaf if initializers is None else _with_source(leaf, initializers, matches, weights))
    if initializers is not None:
        ignored = [path for path, matches in zip(paths, rate_of, strict=True) if not matches]
        check_weight_norms([leaf.path for leaf in leaves], ignored)
    return Plan(treedef, tuple(paths), tuple(leaves), tuple(ties))


def check_rate_shape(what: str, rate: Shape, path: str, shape: Shape) -> None:
    """An array of rates lines up with the leaf's leading axes, and never enlarges it."""
    if len(rate) > len(shape) or any(r not in (1, s) for r, s in zip(rate, shape, strict=False)):
        raise ValueError(
            f"{what} has shape {rate}, which does not line up with the leading axes of {path!r}, "
            f"of shape {shape}. Select that leaf by its own pattern, or use `jax.vmap` for several rates."
        )


def _with_source(leaf: Leaf, kinds: InitializerKinds, matches: list[int], weights: Mapping[str, Shape]) -> Leaf:
    if not matches:
        raise ValueError(
            f"{leaf.path!r} is selected, but `initializers` has no pattern for it. "
            "Add one, or leave the leaf out. A plain rate of 0 does that; a traced one does not."
        )
    pattern, kind = kinds[matches[0]]
    use = use_of(kind, [kinds[at][0] for at in matches], leaf.path, weights)
    return leaf._replace(
        initializer=ZEROS if use == "zeros" else ONES if use == "ones" else matches[0],
        stream=f"from_init {pattern}" if kind.scale == "tree" else leaf.path,
        order=(*leaf.order[2:], 1 - use, use) if isinstance(use, int) else leaf.order,
    )


def refuse_tied(plan: Plan, flat: Sequence[Any]) -> None:
    """A selected array that is in the tree twice would come back as two. A vector of zeros or ones may be shared."""
    places = collections.defaultdict(list)
    for path, leaf in zip(plan.paths, flat, strict=True):
        places[id(leaf)].append(path)
    for w in plan.pick(flat):
        is_concrete, paths = isinstance(w, jax.Array | np.ndarray) and not isinstance(w, Tracer), places[id(w)]
        if len(paths) > 1 and is_concrete and (w.ndim > 1 or len(np.unique(w)) > 1):
            raise ValueError(
                f"{paths[0]!r} and {paths[1]!r} are one array, and a reset would untie them. Keep tied weights in the "
                "tree once, as `nnx.state(model, nnx.Param)` does. If they are not meant to be tied, pass "
                "`jax.tree.map(jnp.copy, params)`."
            )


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
