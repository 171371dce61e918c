"""Trained weights against the distribution that they were drawn from (Figure 3 of the paper)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

_DRAWS = 2**21


class Histogram(NamedTuple):
    """Two densities on the same bins: the weights', and the initializer's."""

    edges: np.ndarray
    density: np.ndarray
    init_density: np.ndarray


def weight_histogram(weights: Any, rng: chex.PRNGKey, initializer: Callable[..., Any], *, bins: int = 80) -> Histogram:
    """Bins an array's values beside those of `initializer(key, shape, dtype)`.

    The initializer's density is estimated from at least two million values, so any initializer will do.
    """
    if not callable(initializer):
        raise TypeError(f"`initializer` must take (key, shape, dtype), as `wr.he_normal()` does, not be {initializer}.")
    values = np.asarray(weights, np.float32)
    if not values.size or not np.isfinite(values).all():
        raise ValueError("`weights` must be finite, and not empty.")
    keys = jax.random.split(rng, math.ceil(_DRAWS / values.size))
    fresh = np.asarray(jax.jit(jax.vmap(lambda key: initializer(key, values.shape, np.float32)))(keys))
    reach = float(max(np.abs(values).max(), np.abs(fresh).max())) or 1.0
    density, edges = np.histogram(values, bins, (-reach, reach), density=True)
    return Histogram(edges, density, np.histogram(fresh, bins, (-reach, reach), density=True)[0])
