"""Paths of leaves, and which pattern takes which path."""

import collections
import difflib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

WHOLE_TREE = "**"


def paths_of(tree: Any) -> list[str]:
    """Each leaf's keys joined by `/`, in the order of `jax.tree.leaves`."""
    keypaths = [keypath for keypath, _ in jax.tree.leaves_with_path(tree)]
    children = collections.defaultdict(set)
    for keypath in keypaths:
        for depth, key in enumerate(keypath):
            children[keypath[:depth]].add(key)

    def unboxed(keypath: Any) -> Any:
        # `nnx.Variable` and `nn.Partitioned` hold their array in a lone attribute `value`.
        boxed = keypath and children[keypath[:-1]] == {jax.tree_util.GetAttrKey("value")}
        return unboxed(keypath[:-1]) if boxed else keypath

    return [jax.tree_util.keystr(unboxed(keypath), simple=True, separator="/") for keypath in keypaths]


def by_path(tree: Any) -> dict[str, Any]:
    """Each leaf, under its path."""
    return dict(zip(paths_of(tree), jax.tree.leaves(tree), strict=True))


def by_pattern(spec: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens one value, or a flat or nested mapping, into (pattern, value) pairs."""
    if not isinstance(spec, Mapping):
        yield prefix[:-1] if prefix else WHOLE_TREE, spec
        return
    for key, value in spec.items():
        yield from by_pattern(value, f"{prefix}{key}/")


def assign(argument: str, patterns: Sequence[str], paths: Sequence[str]) -> list[list[int]]:
    """For each path, the indices of the patterns that match it best: none, one, or several that tie.

    The deeper match wins, then the one with more literal segments. `argument` names the patterns in the
    error for one that matches nothing.
    """
    ranks: list[dict[int, tuple[int, int]]] = [{} for _ in paths]
    by_root = collections.defaultdict(list)
    for at, path in enumerate(paths):
        by_root[path.partition("/")[0]].append(at)
    for index, pattern in enumerate(patterns):
        segments = pattern.split("/")
        literals = sum("*" not in segment for segment in segments)
        candidates = range(len(paths)) if "*" in segments[0] else by_root[segments[0]]
        depths = {at: depth for at in candidates if (depth := _depth(pattern, paths[at])) is not None}
        if not depths:
            raise ValueError(f"`{argument}` pattern {pattern!r} matches no parameter. {closest(pattern, paths)}")
        for at, depth in depths.items():
            ranks[at][index] = (depth, literals)
    return [sorted((i for i in rank if rank[i] == max(rank.values())), key=patterns.__getitem__) for rank in ranks]


def closest(wanted: str, paths: Sequence[str]) -> str:
    """A sentence that offers the paths most like `wanted`."""

    def likeness(path: str) -> float:
        segments, width = path.lower().split("/"), wanted.count("/") + 1
        windows = ("/".join(segments[start : start + width]) for start in range(len(segments)))
        return max(difflib.SequenceMatcher(None, wanted.lower(), window).ratio() for window in windows)

    nearest = ", ".join(map(repr, sorted(paths, key=likeness, reverse=True)[:3]))
    return f"The closest paths are {nearest}."


def _depth(pattern: str, path: str) -> int | None:
    """The number of segments in the shortest prefix of `path` that `pattern` matches."""
    regex, text = _regex(pattern), path + "/"
    if not regex.match(text):
        return None
    ends = [0] + [at + 1 for at, character in enumerate(text) if character == "/"]
    return next(depth for depth, end in enumerate(ends) if regex.fullmatch(text, 0, end))


@functools.lru_cache(maxsize=4096)
def _regex(pattern: str) -> re.Pattern[str]:
    def translate(segment: str) -> str:
        if segment == "**":
            return "(?:[^/]*/)*"
        return "[^/]*".join(map(re.escape, re.split(r"\*+", segment))) + "/"

    return re.compile("".join(map(translate, pattern.split("/"))))
