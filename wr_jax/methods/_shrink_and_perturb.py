"""Shrink and perturb."""

from typing import Any

import chex
import jax
import optax

from wr_jax._arguments import as_key, number
from wr_jax._draw import wide
from wr_jax._link import Method, always, link_clock, make_link
from wr_jax._rule import Draw, Outcome, apply_rule
from wr_jax._settings import Initializers, Rates, Settings


def apply_shrink_and_perturb(
    params: Any, rng: chex.PRNGKey, rates: Rates, initializers: Initializers, *, shrink: float, perturb: float
) -> Any:
    """Moves weights part of the way to a fresh draw: `w <- shrink w + perturb xi`.

    The first four arguments are those of `wr.reset`. The published method has a rate of 1.

    Args:
        shrink: From 0 to 1.
        perturb: At least 0. Pairs in use are 0.4 and 0.1, 0.8 and 0.2, and 0.5 and 0.5.

    Examples:
        >>> w, ones = jax.numpy.full(2, 4.0), jax.nn.initializers.ones
        >>> print(apply_shrink_and_perturb(w, jax.random.key(0), 1.0, ones, shrink=0.5, perturb=0.25))
        [2.25 2.25]

    References:
        Ash and Adams, "On Warm-Starting Neural Network Training", 2020.
    """
    key, rule = as_key(rng), jax.tree_util.Partial(_blend, *_factors(shrink, perturb))
    plan, values, flat = Settings(rates, initializers, scheduled=False).plan(params)
    return plan.merge(flat, apply_rule(plan, rule, values, plan.pick(flat), key)[0])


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
    """`apply_shrink_and_perturb` as a link. The other arguments, and the state, are those of `wr.weights_reset`."""
    method = Method(Settings(rates, initializers, scheduled=True).plan, always(_blend, *_factors(shrink, perturb)))
    return make_link(method, rng, link_clock(steps_per_epoch, every, stop_epoch), check)


def _factors(shrink: Any, perturb: Any) -> tuple[Any, Any]:
    return number("shrink", shrink, most=1), number("perturb", perturb)


def _blend(shrink: Any, perturb: Any, draw: Draw) -> Outcome:
    pairs = zip(draw.old, draw.fresh(), strict=True)
    return Outcome(draw.masks(), [shrink * w.astype(wide(w.dtype)) + perturb * xi for w, xi in pairs])
