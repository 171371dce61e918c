"""Axes that must be permuted together: a union-find, in which an axis can be cut into pieces or factored.

Concatenation makes a sum of axes, and a reshape a product. Slicing or reshaping a plain axis refines it in place, so
every array that shares it sees the same parts.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np


@dataclasses.dataclass(eq=False)
class Axis:
    """An atom, or a sum or product of two axes, or a `view`: one factor of an axis that has no such factors.

    Attributes:
        only: If it is the axis of a stack whose layers are followed one by one, the layer that is meant.
        marks: What is known of an atom. Its parts inherit that.
        joined: The axis that stands for this one, once they are tied.
    """

    size: int
    kind: Literal["atom", "sum", "product", "view"] = "atom"
    parts: tuple["Axis", ...] = ()
    marks: set[str] = dataclasses.field(default_factory=set)
    joined: "Axis | None" = None
    only: int | None = None

    @property
    def root(self) -> "Axis":
        """The axis that stands for all those tied to this one."""
        root = self
        while root.joined is not None:
            root = root.joined
        if root is not self:
            self.joined = root
        return root

    def become(self, other: "Axis") -> None:
        """Lets `other` stand for this atom."""
        for atom in atoms([other]):
            atom.marks |= self.marks
        self.joined = other


def atoms(axes: Iterable[Axis | None]) -> Iterator[Axis]:
    """The atoms of some axes, outermost first. None is an axis along which an array is constant or broadcast."""
    for axis in axes:
        if axis is not None and (axis := axis.root).size > 1:
            yield from atoms(axis.parts) if axis.parts else [axis]


def has_view(axis: Axis) -> bool:
    """Whether any part of an axis is a view."""
    return axis.root.kind == "view" or any(map(has_view, axis.root.parts))


def mark(axes: Iterable[Axis | None], fact: str) -> None:
    """Notes a fact about every atom of some axes."""
    for atom in atoms(axes):
        atom.marks.add(fact)


def concatenated(axes: Iterable[Axis]) -> Axis:
    """The axes, one after another."""
    axes = [axis for axis in axes if axis.size] or [Axis(0)]
    return functools.reduce(lambda a, b: Axis(a.size + b.size, "sum", (a, b)), axes)


def merged(outer: Axis, inner: Axis) -> Axis:
    """Two axes, reshaped into one."""
    if 1 in (outer.size, inner.size):
        return inner if outer.size == 1 else outer
    a, b = outer.root, inner.root
    if a.kind == b.kind == "view" and a.parts[1:] == () and b.parts == (a,):
        return a.parts[0]
    return Axis(outer.size * inner.size, "product", (outer, inner))


def cut(axis: Axis, at: int) -> tuple[Axis, Axis] | None:
    """The first `at` entries of an axis, and the rest. None if that would cut across its factors."""
    axis = axis.root
    if at in (0, axis.size):
        return (axis, Axis(0)) if at else (Axis(0), axis)
    if axis.kind == "atom":
        axis.become(concatenated(pieces := (Axis(at), Axis(axis.size - at))))
        return pieces
    if axis.kind == "sum":
        first, second = axis.parts
        if at <= first.size:
            return (found := cut(first, at)) and (found[0], concatenated([found[1], second]))
        return (found := cut(second, at - first.size)) and (concatenated([first, found[0]]), found[1])
    if axis.kind == "product" and at % (inner := axis.parts[1]).size == 0:
        return (found := cut(axis.parts[0], at // inner.size)) and (merged(found[0], inner), merged(found[1], inner))
    return None


def factored(axis: Axis, size: int) -> tuple[Axis, Axis]:
    """An axis, reshaped to `(size, -1)`."""
    axis = axis.root
    if size in (1, axis.size):
        return (Axis(1), axis) if size == 1 else (axis, Axis(1))
    if axis.kind == "atom":
        axis.become(merged(*(factors := (Axis(size), Axis(axis.size // size)))))
        return factors
    if axis.kind == "product":
        outer, inner = axis.parts
        if outer.size % size == 0:
            first, second = factored(outer, size)
            return first, merged(second, inner)
        if size % outer.size == 0:
            first, second = factored(inner, size // outer.size)
            return merged(outer, first), second
    # A group norm does this to a concatenation, and then undoes it.
    return (view := Axis(size, "view", (axis,))), Axis(axis.size // size, "view", (view,))


def tie(a: Axis, b: Axis) -> bool:
    """Joins two axes of one size, entry by entry. False if their parts do not line up."""
    a, b = a.root, b.root
    if a is b or a.size <= 1:
        return True
    for one, other in ((a, b), (b, a)):
        if one.kind == "atom" and one not in atoms(other.parts):
            one.become(other)
            return True
    if a.kind != "sum" and b.kind == "sum":
        a, b = b, a
    if {a.kind, b.kind} & {"view", "atom"}:
        return False
    pieces = (cut if a.kind == "sum" else factored)(b, a.parts[0].size)
    if pieces is None or any(piece.kind == "view" for piece in pieces):
        return False
    return all([tie(x, y) for x, y in zip(a.parts, pieces, strict=True)])


def terms(axis: Axis) -> list[list[Axis]]:
    """An axis as a sum of products: the atoms of each term. A view has none."""
    axis = axis.root
    if axis.kind == "sum":
        return [term for part in axis.parts for term in terms(part)]
    if axis.kind == "product":
        return [outer + inner for outer in terms(axis.parts[0]) for inner in terms(axis.parts[1])]
    return [[axis] if axis.kind == "atom" and axis.size > 1 else []]


def coordinates(axis: Axis, atom: Axis) -> np.ndarray:
    """For each entry of `axis`, its index along `atom`, or -1 if it has none."""
    axis = axis.root
    if axis.kind in ("atom", "view"):
        return np.arange(axis.size) if axis is atom else np.full(axis.size, -1)
    first, second = (coordinates(part, atom) for part in axis.parts)
    return np.concatenate([first, second]) if axis.kind == "sum" else np.maximum.outer(first, second).ravel()
