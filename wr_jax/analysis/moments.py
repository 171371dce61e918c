"""What a reset does to the mean and variance of a layer (Section 3.5 of the paper)."""

from typing import Any, NamedTuple

import chex
import jax
import numpy as np

import wr_jax as wr
from wr_jax._select.paths import paths_of


class Moments(NamedTuple):
    """The mean and variance of a layer's weights."""

    mean: float
    var: float

    @property
    def second(self) -> float:
        """The mean square, which Equation 3 is about."""
        return self.var + self.mean**2


class MomentComparison(NamedTuple):
    """One leaf's moments before a reset, and after it by the equations and by measurement."""

    path: str
    rate: float
    before: Moments
    predicted: Moments
    measured: Moments


def moments_of(weights: Any) -> Moments:
    """The moments of an array's values."""
    values = np.asarray(weights, np.float64)
    return Moments(float(values.mean()), float(values.var()))


def moments_after_reset(before: Moments, rate: float, *, init_var: float, init_mean: float = 0.0) -> Moments:
    """The moments of a mixture of old and fresh weights. With `init_mean=0`, Equations 2 and 4.

    Examples:
        >>> moments_after_reset(Moments(mean=2.0, var=3.0), 0.5, init_var=1.0)
        Moments(mean=1.0, var=3.0)
    """
    if not 0 <= rate <= 1:
        raise ValueError(f"`rate` is {rate}, but it must be from 0 to 1.")
    gap = init_mean - before.mean
    var = before.var + rate * (init_var - before.var) + rate * (1 - rate) * gap**2
    return Moments(before.mean + rate * gap, var)


def compare_moments(
    params: Any, rng: chex.PRNGKey, rates: wr.Rates, initializers: wr.Initializers
) -> list[MomentComparison]:
    """Resets once, and sets each selected leaf's predicted moments beside the measured ones.

    The arguments are those of `reset`. The initializer's spread is the one that `describe` gives. Its mean is taken
    as zero, as in the paper, unless a draw puts it over 5 standard errors away. An array of rates counts as its mean.
    """
    selected = {row.path: row for row in wr.describe(params, rates, initializers).rows if row.initializer}
    reset_key, fresh_key = jax.random.split(rng)
    after = wr.reset(params, reset_key, rates, initializers)
    fresh = wr.reset(params, fresh_key, {path or "**": 1.0 for path in selected}, initializers)
    comparisons = []
    for path, *leaves in zip(paths_of(params), *map(jax.tree.leaves, (params, fresh, after)), strict=True):
        if path in selected:
            before, init, measured = map(moments_of, leaves)
            rate, std = selected[path].rate, selected[path].std or 0.0
            centred = init.mean**2 * leaves[0].size < 25 * init.var
            predicted = moments_after_reset(before, rate, init_var=std**2, init_mean=0.0 if centred else init.mean)
            comparisons.append(MomentComparison(path, rate, before, predicted, measured))
    return comparisons
