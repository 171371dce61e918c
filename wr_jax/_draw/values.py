"""Masks and fresh values for the selected leaves. They are drawn under `jit`, where they fuse into their use."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._draw.program import Program
from wr_jax._draw.random import bernoulli, key_words, named, wrap_words
from wr_jax._select.plan import Leaf, Plan
from wr_jax._sharding import refuse_shards, with_auto_axes

_SMALL = 4096  # Weights in a leaf.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """The selected leaves, with their rates and initializers.

    Attributes:
        rates: One for each pattern. A leaf's is `rates[leaf.rate]`.
        sources: For each initializer's place, the initializer, its traced form, or its leaves' stored arrays.
        trainable: For each leaf, False if it is frozen. None if that is not known.
    """

    plan: Plan = dataclasses.field(metadata={"static": True})
    rates: list[Any]
    sources: dict[int, Any]
    trainable: Any = None

    def masks(self, weights: Sequence[Any], key: jax.Array) -> list[Any]:
        """Each weight, with the probability of its rate: `m` in Equation 1."""
        refuse_shards(self.plan.by_path(weights))

        def draw(arrays: Any) -> list[Any]:
            _, words, rates = arrays
            leaves = self.plan.leaves
            streams, kinds = [leaf.path for leaf in leaves], [(leaf.shape, leaf.rate) for leaf in leaves]
            return _for_each(
                lambda at, words: bernoulli(words, rates[kinds[at][1]], kinds[at][0]), words, streams, kinds
            )

        return with_auto_axes(draw, (weights, key_words(key), self.rates), like=list(weights))

    def fresh(self, weights: Sequence[Any], key: jax.Array) -> list[Any]:
        """A new value for each weight, with its leaf's dtype and sharding: `xi` in Equation 1."""
        words, old, fresh = key_words(key), self.plan.by_path(weights), {}
        for at, leaves in self.plan.by_initializer.items():
            like = [old[leaf.path] for leaf in leaves]
            arrays = self.sources[at], words, like
            draw = functools.partial(_draw, leaves)
            values = draw(arrays) if is_placed(self.sources[at]) else with_auto_axes(draw, arrays, like=like)
            fresh |= zip(leaves, values, strict=True)
        return [fresh[leaf].astype(old[leaf.path].dtype) for leaf in self.plan.leaves]


def _draw(leaves: Sequence[Leaf], arrays: Any) -> list[Any]:
    source, words, weights = arrays
    if isinstance(source, Program | list):
        return source if isinstance(source, list) else source(*[named(words, leaf.stream) for leaf in leaves])

    def draw(at: int, words: jax.Array) -> Any:
        return draw_leaf(source, leaves[at], wrap_words(words), weights[at].dtype)

    kinds = [(leaf.shape, leaf.order, w.dtype) for leaf, w in zip(leaves, weights, strict=True)]
    return _for_each(draw, words, [leaf.stream for leaf in leaves], kinds)


def _for_each(draw: Callable[[int, Any], Any], words: Any, streams: Sequence[str], kinds: Sequence[Any]) -> list[Any]:
    """`draw(at, key)` for each leaf, with the key of its stream. A leaf's kind begins with its shape.

    The cipher takes XLA longer to compile than a small leaf takes to draw. So those of one kind are drawn together.
    """
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    drawn = {}
    for at, kind in enumerate(kinds):
        groups[kind if math.prod(kind[0]) <= _SMALL else at].append(at)
    for first, *rest in groups.values():
        if rest:
            keys = named(words, [streams[at] for at in (first, *rest)])
            # Without the barrier, XLA would copy the cipher into the pass of each leaf.
            stacked = jax.lax.optimization_barrier(jax.vmap(functools.partial(draw, first))(keys))
            drawn |= {at: _row(stacked, row) for row, at in enumerate((first, *rest))}
        else:
            drawn[first] = draw(first, named(words, streams[first]))
    return [drawn[at] for at in range(len(kinds))]


def _row(stacked: jax.Array, row: int) -> jax.Array:
    """`stacked[row]`, with the index hidden in an array. XLA then compiles one kernel for all rows, not one each."""
    return _indexed(stacked, np.array([row, -1], np.int32))


@jax.jit
def _indexed(stacked: jax.Array, hidden: jax.Array) -> jax.Array:
    index = jax.lax.optimization_barrier(hidden)[0]
    return jax.lax.dynamic_index_in_dim(stacked, index, keepdims=False, allow_negative_indices=False)


def draw_leaf(init: Any, leaf: Leaf, key: jax.Array, dtype: Any) -> Any:
    """Calls an initializer that sees only a shape."""
    drawn = init(key, leaf.drawn_shape, at_least_float32(dtype))
    drawn = getattr(drawn, "value", drawn)  # `nn.with_partitioning` puts the array in a box.
    return jnp.transpose(drawn, np.argsort(leaf.order).tolist()) if jnp.shape(drawn) == leaf.drawn_shape else drawn


def is_placed(source: Any) -> bool:
    """Whether this is the program of a model that shards its own arrays, along explicit axes."""
    return type(source) is Program and any(any(var.aval.sharding.spec) for var in source.code.jaxpr.outvars)


def at_least_float32(dtype: Any) -> Any:
    """The dtype to compute in. Drawn in bfloat16 itself, He's initializer has only 128 distinct values."""
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.float32)
