"""Masks and fresh values for the selected leaves. They are drawn under `jit`, where they fuse into their use."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wr_jax._draw.program import Program
from wr_jax._draw.random import bernoulli, key_words, named, wrap_words
from wr_jax._select.plan import Leaf, Plan
from wr_jax._sharding import refuse_shards, with_auto_axes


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
            return [bernoulli(named(words, leaf.path), rates[leaf.rate], leaf.shape) for leaf in self.plan.leaves]

        return with_auto_axes(draw, (weights, key_words(key), self.rates), like=list(weights))

    def fresh(self, weights: Sequence[Any], key: jax.Array) -> list[Any]:
        """A new value for each weight, with its leaf's dtype and sharding: `xi` in Equation 1."""
        words, old, fresh = key_words(key), self.plan.by_path(weights), {}
        for at, leaves in self.plan.by_initializer.items():
            like = [old[leaf.path] for leaf in leaves]
            arrays = self.sources[at], [named(words, leaf.stream) for leaf in leaves], like
            draw = functools.partial(_draw, leaves)
            values = draw(arrays) if is_placed(self.sources[at]) else with_auto_axes(draw, arrays, like=like)
            fresh |= zip(leaves, values, strict=True)
        return [fresh[leaf].astype(old[leaf.path].dtype) for leaf in self.plan.leaves]


def _draw(leaves: Sequence[Leaf], arrays: Any) -> list[Any]:
    source, streams, weights = arrays
    if isinstance(source, Program | list):
        return source if isinstance(source, list) else source(*streams)
    columns = zip(leaves, streams, weights, strict=True)
    return [draw_leaf(source, leaf, wrap_words(words), w.dtype) for leaf, words, w in columns]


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
