"""Knowledge evolution, with weight-level splitting (WELS)."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax._arguments import as_key
from wr_jax._draw.random import key_words, wrap_words
from wr_jax._draw.values import Selection
from wr_jax._optax.transformation import Transformation
from wr_jax._reset import apply_rule
from wr_jax._settings import Initializers, Rates, Settings
from wr_jax._timing import make_clock


def _evolve(selection: Selection, weights: list[Any], key: jax.Array, state: Any, *, mask_rng: jax.Array) -> Any:
    """The state, if there is one, is the key of the first mask and whether that has been drawn."""
    if state is not None:
        words = jnp.where(state["drawn"], state["mask_rng"], key_words(mask_rng))
        mask_rng, state = wrap_words(words), {"drawn": jnp.bool_(True), "mask_rng": words}
    return selection.masks(weights, mask_rng), selection.fresh(weights, key), state


def apply_knowledge_evolution(
    params: Any,
    rng: chex.PRNGKey,
    rates: Rates,
    initializers: Initializers,
    *,
    mask_rng: chex.PRNGKey,
    return_mask: bool = False,
) -> Any:
    """Redraws the same weights every time, with new values. The rest are never reset.

    A rate is the share redrawn, such as 0.5 or 0.2. The authors' `split_rate` is the share kept, or 1 less the rate.

    Args:
        params: As for `wr.reset`.
        rng: As for `wr.reset`.
        rates: As for `wr.reset`.
        initializers: As for `wr.reset`.
        mask_rng: The same key on every call. The weights redrawn are `wr.reset_mask(params, mask_rng, rates)`.
        return_mask: As for `wr.reset`.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> w, init, keys = jax.numpy.zeros(50), jax.nn.initializers.normal(), jax.random.split(jax.random.key(0), 3)
        >>> first, second = (apply_knowledge_evolution(w, key, 0.5, init, mask_rng=keys[0]) for key in keys[1:])
        >>> print(((first == second) == (first == 0)).all())
        True

    References:
        Taha, Shrivastava and Davis, "Knowledge Evolution in Neural Networks", 2021.
    """
    key, inputs = as_key(rng), {"mask_rng": as_key(mask_rng)}
    return apply_rule(_evolve, Settings(rates, initializers), params, key, inputs, return_mask=return_mask)


def knowledge_evolution(
    rates: Rates,
    initializers: Initializers,
    *,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_knowledge_evolution` as an optax transformation, with the timing of `wr.weights_reset`.

    Its `mask_rng` is the key of its first reset: `rng`, or the `rng=` passed to that update.

    Args:
        rates: As for `wr.weights_reset`.
        initializers: As for `wr.weights_reset`.
        rng: As for `wr.weights_reset`.
        steps_per_epoch: As for `wr.weights_reset`.
        every: As for `wr.weights_reset`.
        stop_epoch: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`.

    Examples:
        >>> reset = knowledge_evolution(0.5, jax.nn.initializers.normal(), rng=jax.random.key(0), steps_per_epoch=96)
        >>> tx = optax.chain(optax.adam(1e-3), reset)
    """
    settings, clock = Settings(rates, initializers, scheduled=True), make_clock(steps_per_epoch, every, stop_epoch)
    if clock.steps_per_epoch == clock.every == 1:
        raise ValueError(
            "`steps_per_epoch` and `every` are both 1, so the same weights would be redrawn after every update and "
            "could never train. Use a longer period."
        )
    return Transformation(
        _evolve,
        settings,
        clock,
        rng,
        check,
        inputs=lambda params, extra: {"mask_rng": extra["rng"]},
        first_state=lambda params: {"drawn": jnp.zeros((), bool), "mask_rng": jnp.zeros(2, jnp.uint32)},
    ).as_optax()
