"""Shrink and perturb."""

from typing import Any

import chex
import jax
import optax

from wr_jax._arguments import as_key
from wr_jax._draw.values import Selection, at_least_float32
from wr_jax._optax.transformation import Transformation
from wr_jax._reset import apply_rule
from wr_jax._settings import Initializers, Rates, Settings
from wr_jax._timing import make_clock
from wr_jax.methods._options import number


def _blend(selection: Selection, weights: list[Any], key: jax.Array, state: None, *, shrink: Any, perturb: Any) -> Any:
    def blend(w: jax.Array, xi: jax.Array) -> jax.Array:
        dtype = at_least_float32(w.dtype)
        return shrink * w.astype(dtype) + perturb * xi.astype(dtype)

    return selection.masks(weights, key), list(map(blend, weights, selection.fresh(weights, key))), state


def apply_shrink_and_perturb(
    params: Any,
    rng: chex.PRNGKey,
    rates: Rates,
    initializers: Initializers,
    *,
    shrink: float,
    perturb: float,
    return_mask: bool = False,
) -> Any:
    """Moves weights part of the way to a fresh draw: `w <- shrink w + perturb xi`.

    The published method has a rate of 1.

    Args:
        params: As for `wr.reset`.
        rng: As for `wr.reset`.
        rates: As for `wr.reset`.
        initializers: As for `wr.reset`.
        shrink: From 0 to 1.
        perturb: At least 0. Pairs in use are 0.4 and 0.1, 0.8 and 0.2, and 0.5 and 0.5.
        return_mask: As for `wr.reset`.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> w, ones = jax.numpy.full(2, 4.0), jax.nn.initializers.ones
        >>> print(apply_shrink_and_perturb(w, jax.random.key(0), 1.0, ones, shrink=0.5, perturb=0.25))
        [2.25 2.25]

    References:
        Ash and Adams, "On Warm-Starting Neural Network Training", 2020.
    """
    key, factors = as_key(rng), _factors(shrink, perturb)
    return apply_rule(_blend, Settings(rates, initializers), params, key, factors, return_mask=return_mask)


def shrink_and_perturb(
    rates: Rates,
    initializers: Initializers,
    *,
    shrink: float,
    perturb: float,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_shrink_and_perturb` as an optax transformation, with the timing of `wr.weights_reset`.

    Args:
        rates: As for `wr.weights_reset`.
        initializers: As for `wr.weights_reset`.
        shrink: As for `apply_shrink_and_perturb`.
        perturb: As for `apply_shrink_and_perturb`.
        rng: As for `wr.weights_reset`.
        steps_per_epoch: As for `wr.weights_reset`.
        every: As for `wr.weights_reset`.
        stop_epoch: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`.

    Examples:
        >>> options = {"shrink": 0.5, "perturb": 0.0, "rng": jax.random.key(0), "steps_per_epoch": 1}
        >>> tx, w = shrink_and_perturb(1.0, jax.nn.initializers.zeros, **options), jax.numpy.ones(1)
        >>> state = tx.init(w)
        >>> for _ in range(2):  # Each update adds 1. From the second on, the sum is then halved.
        ...     updates, state = tx.update(jax.numpy.ones(1), state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> print(w)
        [1.5]
    """
    settings, factors = Settings(rates, initializers, scheduled=True), _factors(shrink, perturb)
    clock = make_clock(steps_per_epoch, every, stop_epoch)
    return Transformation(_blend, settings, clock, rng, check, lambda params, extra: factors).as_optax()


def _factors(shrink: Any, perturb: Any) -> dict[str, Any]:
    return {"shrink": number("shrink", shrink, most=1), "perturb": number("perturb", perturb)}
