"""The leaves of a tree: their paths, which of them are weights, and which pattern takes which path."""

import collections
import difflib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

WHOLE_TREE = "**"
_SEPARATOR = re.compile("[./]")
ARRAY_TYPES = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def paths_of(tree: Any) -> list[str]:
    """Each leaf's keys joined by `/`, in the order of `jax.tree.leaves`."""
    keypaths = [keypath for keypath, _ in jax.tree.leaves_with_path(tree)]
    children = collections.defaultdict(set)
    for keypath in keypaths:
        for depth, key in enumerate(keypath):
            children[keypath[:depth]].add(key)

    paths = []
    for keypath in keypaths:
        # `nnx.Variable` and `nn.Partitioned` hold their array in a lone attribute `value`.
        while keypath and children[keypath[:-1]] == {jax.tree_util.GetAttrKey("value")}:
            keypath = keypath[:-1]
        paths.append(jax.tree_util.keystr(keypath, simple=True, separator="/"))
    return paths


def by_path(tree: Any) -> dict[str, Any]:
    """Each leaf, under its path."""
    return dict(zip(paths_of(tree), jax.tree.leaves(tree), strict=True))


def weights_by_path(tree: Any) -> dict[str, Any]:
    """The leaves that may be weights, under their paths."""
    return {path: leaf for path, leaf in by_path(tree).items() if is_weight(leaf) or type(leaf) is float}


def with_leaves(tree: Any, leaves: Mapping[Any, Any]) -> Any:
    """`tree` with some leaves replaced, each given under its position in `jax.tree.leaves(tree)`."""
    flat, treedef = jax.tree.flatten(tree)
    return treedef.unflatten([leaves.get(at, leaf) for at, leaf in enumerate(flat)])


def is_weight(leaf: Any) -> bool:
    """Whether a leaf is a floating-point array, real or abstract."""
    return isinstance(leaf, ARRAY_TYPES) and _is_inexact(leaf.dtype)


def outside_equinox(treedef: Any) -> set[int]:
    """The positions of the leaves where a Python number is data, as it is to `jit` and optax.

    In an Equinox module it is a setting, such as a dropout rate, and must stay a Python number.
    """

    def is_module(node: Any) -> bool:
        return any(base.__module__.startswith("equinox.") for base in type(node).__mro__)

    return {at for at in jax.tree.leaves(treedef.unflatten(range(treedef.num_leaves)), is_module) if type(at) is int}


def by_pattern(spec: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens one value, or a flat or nested mapping, into (pattern, value) pairs."""
    if not isinstance(spec, Mapping):
        yield prefix[:-1] if prefix else WHOLE_TREE, spec
        return
    for key, value in spec.items():
        yield from by_pattern(value, f"{prefix}{key}/")


def assign(argument: str, patterns: Sequence[str], paths: Sequence[str], what: str = "parameter") -> list[list[int]]:
    """For each path, the indices of the patterns that match it best: none, one, or several that tie.

    The deeper match wins, then the one with more literal segments. The error for a pattern that matches
    nothing calls the patterns `argument`, and the paths `what`.
    """
    ranks: list[dict[int, tuple[int, int]]] = [{} for _ in paths]
    by_root = collections.defaultdict(list)
    for at, path in enumerate(paths):
        by_root[_SEPARATOR.split(path, 1)[0]].append(at)
    for index, pattern in enumerate(patterns):
        segments = _SEPARATOR.split(pattern)
        literals = sum("*" not in segment for segment in segments)
        candidates = range(len(paths)) if "*" in segments[0] else by_root[segments[0]]
        depths = {at: depth for at in candidates if (depth := _depth(pattern, paths[at])) is not None}
        if not depths:
            raise ValueError(f"`{argument}` pattern {pattern!r} matches no {what}. {closest(pattern, paths)}")
        for at, depth in depths.items():
            ranks[at][index] = (depth, literals)
    return [sorted([i for i in rank if rank[i] == max(rank.values())], key=patterns.__getitem__) for rank in ranks]


def closest(wanted: str, paths: Sequence[str]) -> str:
    """A sentence that offers the paths most like `wanted`."""

    wanted = wanted.lower().replace(".", "/")

    def likeness(path: str) -> float:
        segments, width = _SEPARATOR.split(path.lower()), wanted.count("/") + 1
        windows = ("/".join(segments[start : start + width]) for start in range(len(segments)))
        return max(difflib.SequenceMatcher(None, wanted, window).ratio() for window in windows)

    nearest = ", ".join(map(repr, sorted(paths, key=likeness, reverse=True)[:3]))
    return f"The closest paths are {nearest}."


def _depth(pattern: str, path: str) -> int | None:
    """The number of segments in the shortest prefix of `path` that `pattern` matches."""
    regex, text = _regex(pattern), path + "/"
    if not regex.match(text):
        return None
    ends = [0] + [at + 1 for at, character in enumerate(text) if character in "./"]
    return next(depth for depth, end in enumerate(ends) if regex.fullmatch(text, 0, end))


@functools.lru_cache(maxsize=4096)
def _regex(pattern: str) -> re.Pattern[str]:
    """A dot separates segments as a slash does, but `*` crosses dots."""

    def translate(segment: str) -> str:
        if segment == "**":
            return "(?:.*[./])?"
        return "[^/]*".join(map(re.escape, re.split(r"\*+", segment))) + "[./]"

    return re.compile("".join(map(translate, _SEPARATOR.split(pattern))), re.DOTALL)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
