"""Turns the axes that a trace has joined into groups of units, and says where each unit's weights are."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from wr_jax._units.axes import Axis, atoms, coordinates, terms
from wr_jax._units.trace import FACTS, HEAD, RESIDUAL, VISIBLE, Read


class Part(NamedTuple):
    """A leaf that has weights of a group's units.

    Attributes:
        ids: For each weight, the flat index of its unit, or -1. It broadcasts to the leaf.
    """

    path: str
    ids: np.ndarray


class Tap(NamedTuple):
    """An array that a group's readers read. `ids` is as in `Part`, with a leading axis for each scan around it."""

    place: tuple[int, ...]
    ids: np.ndarray


class NextBias(NamedTuple):
    """The bias of a dense layer that reads a group.

    Attributes:
        axes: The axes of that layer's kernel that the bias has, in the bias's order.
    """

    path: str
    kernel: Part
    axes: tuple[int, ...]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Units that some weights produce and others read.

    Attributes:
        shape: The independent layers of a `vmap` or `scan`, if any, and then the number of units.
        kind: "units", "heads" or "residual".
        kernels: The weights that produce them.
        biases: The weights that are added straight to that product.
        others: Their other weights, such as a norm's or a depthwise convolution's.
        outgoing: The weights that read them.
    """

    name: str
    shape: tuple[int, ...]
    kind: str
    kernels: tuple[Part, ...]
    biases: tuple[Part, ...]
    others: tuple[Part, ...]
    outgoing: tuple[Part, ...]
    taps: tuple[Tap, ...]
    next_biases: tuple[NextBias, ...]


def find_groups(leaves: dict[int, tuple[str, Sequence[Axis]]], reads: list[Read]) -> tuple[list[Group], dict[str, str]]:
    """The groups, and for each layer that is left out, the reason. `leaves` has each weight's path and axes."""
    holders: dict[Axis, set[int]] = collections.defaultdict(set)
    producers: dict[Axis, list[Read]] = collections.defaultdict(list)
    readers: dict[Axis, list[Read]] = collections.defaultdict(list)
    for at, (_, axes) in leaves.items():
        for atom in atoms(axes):
            holders[atom].add(at)
    for read in reads:
        for table, axes in ((producers, read.produced), (readers, read.contracted)):
            for atom in set(atoms(axes)):
                table[atom].append(read)

    def holding(unit: Iterable[Axis]) -> set[int]:
        return set.intersection(*[holders[atom] for atom in unit])

    def layer(read: Read) -> str:
        path, axes = leaves[max(read.weights.leaves, key=lambda at: len(leaves[at][1]))]
        return "/".join([path.rpartition("/")[0] or path, *[str(x.only) for x in axes if x.only is not None]])

    found: dict[frozenset[Axis], tuple[list[Axis], Read]] = {}
    for read in reads:
        for term in itertools.product(*map(terms, read.contracted)):
            usable = [atom for part in term for atom in part if atom.marks <= set(FACTS) - {VISIBLE}]
            options = [
                [x for x in usable if made.weights.leaves & holders[x]] for atom in usable for made in producers[atom]
            ]
            if unit := max(options, key=lambda unit: (_has(unit, HEAD), len(unit)), default=None):
                unit = [atom for atom in unit if HEAD in atom.marks] or unit
                found.setdefault(frozenset(unit), (unit, read))

    groups, left_out, covered, order = [], {}, set(), {read: at for at, read in enumerate(reads)}
    for unit, read in found.values():
        members = holding(unit)
        # A grouped convolution shares its groups with the layer before it, as the layers of a stack do.
        shared = [
            x for x in dict.fromkeys(atoms([*read.scans, *read.batch])) if x not in unit and members <= holders[x]
        ]
        stack = [x for x in shared if all(_is_whole(x, leaves[at][1]) for at in members)]
        whole = stack + [x for x in shared if x not in stack] + unit
        makers = [x for x in dict.fromkeys(x for atom in unit for x in producers[atom]) if x.weights.leaves & members]
        takers = [x for x in dict.fromkeys(x for atom in unit for x in readers[atom]) if _carries(x, unit)]
        first, outgoing = min(makers, key=order.__getitem__), {at for x in takers for at in x.weights.factors & members}
        kernels = {at for x in makers for at in x.weights.leaves & members}
        if not all(x.weights.factors & members for x in takers):
            left_out[layer(first)] = "its outgoing weights are changed before use, so zeros would not cut it off"
        elif kernels & outgoing or any(_is_repeated(whole, leaves[at][1]) for at in members):
            left_out[layer(first)] = "the same weights produce and read it"
        else:
            biases = {at for x in makers for at in x.biases & members} - kernels - outgoing
            roles = kernels, biases, members - kernels - biases - outgoing, outgoing
            a, b, c, d = (tuple(Part(leaves[at][0], _ids(leaves[at][1], whole)) for at in sorted(x)) for x in roles)
            once = {id(x.activations): x for x in reversed(takers)}.values()
            taps = tuple(Tap(x.place, _ids([*x.scans, *x.activations.filled()], whole)) for x in once)
            shape = (*[x.size for x in stack], math.prod(x.size for x in whole[len(stack) :]))
            kind = "residual" if _has(unit, RESIDUAL) else "heads" if _has(unit, HEAD) else "units"
            later = tuple(bias for x in takers if kind != "heads" for bias in _next_bias(x, leaves, whole))
            groups.append((order[first], Group(layer(first), shape, kind, a, b, c, d, taps, later)))
            covered |= set(makers)

    grouped = set().union(*found)
    for read in reads:
        marks = [atom.marks for atom in atoms(read.produced) if VISIBLE not in atom.marks]
        reasons = sorted(set().union(*marks) - set(FACTS))
        if any(HEAD in atom.marks and atom in grouped for atom in atoms(read.produced)):
            reasons = ["several query heads share each of its heads"]
        if reasons and read not in covered:
            left_out.setdefault(layer(read), reasons[0])
    return _named_apart([group for _, group in sorted(groups, key=lambda pair: pair[0])]), left_out


def _next_bias(read: Read, leaves: dict[int, tuple[str, Sequence[Axis]]], unit: Sequence[Axis]) -> list[NextBias]:
    """The reader's bias, if it has one entry for each of the reader's outputs."""
    if not read.is_dense or len(read.plain_biases) != 1:
        return []
    (kernel, kernel_axes), (bias, bias_axes) = leaves[min(read.weights.leaves)], leaves[min(read.plain_biases)]
    own, wanted = ([x.root if x.only is None else x.only for x in axes] for axes in (kernel_axes, bias_axes))
    axes = tuple(own.index(key) if key in own else -1 for key, x in zip(wanted, bias_axes, strict=True) if x.size > 1)
    summed = atoms(x for at, x in enumerate(kernel_axes) if at not in axes)
    fits = -1 not in axes and set(summed) <= set(atoms(read.contracted))
    return [NextBias(bias, Part(kernel, _ids(kernel_axes, unit)), axes)] if fits else []


def _has(unit: Sequence[Axis], fact: str) -> bool:
    return any(fact in atom.marks for atom in unit)


def _carries(read: Read, unit: Sequence[Axis]) -> bool:
    return set(unit) <= set(atoms([*read.activations.axes, *read.contracted]))


def _is_whole(atom: Axis, axes: Sequence[Axis]) -> bool:
    return any(axis.root is atom for axis in axes)


def _is_repeated(unit: Sequence[Axis], axes: Sequence[Axis]) -> bool:
    return any(sum(max(term.count(atom) for term in terms(axis)) for axis in axes) != 1 for atom in unit)


def _ids(axes: Sequence[Axis], unit: Sequence[Axis]) -> np.ndarray:
    def along(at: int, vector: np.ndarray) -> np.ndarray:
        return vector.reshape((-1,) + (1,) * (len(axes) - at - 1))

    ids = np.zeros((1,) * len(axes), np.int32)
    for atom in unit:
        at = next((at for at, axis in enumerate(axes) if atom in atoms([axis])), None)
        if at is None:
            return np.full_like(ids, -1)
        index = along(at, coordinates(axes[at], atom))
        ids = np.where((ids < 0) | (index < 0), -1, ids * atom.size + index).astype(np.int32)
    for at, axis in enumerate(axes):
        if axis.only is not None:
            ids = np.where(along(at, np.arange(axis.size) == axis.only), ids, -1)
    return ids


def _named_apart(groups: list[Group]) -> list[Group]:
    """Several groups of one layer take the paths of their kernels, and if need be a number."""
    for rename in (lambda group, _: group.kernels[0].path, lambda group, number: f"{group.name}/{number}"):
        counts, seen = collections.Counter(group.name for group in groups), collections.defaultdict(itertools.count)
        groups = [
            dataclasses.replace(x, name=rename(x, next(seen[x.name]))) if counts[x.name] > 1 else x for x in groups
        ]
    return groups
