"""ReDo: recycling dormant units."""

from collections.abc import Mapping
from typing import Any

import chex
import optax

from wr_jax._arguments import as_key
from wr_jax._draw.values import Selection
from wr_jax._optax.transformation import Transformation, needed
from wr_jax._reset import apply_rule
from wr_jax._settings import Initializers
from wr_jax._timing import make_clock
from wr_jax.methods._options import number
from wr_jax.methods._units import activity, dormant, pick_activations, recycle, shares, units_state
from wr_jax.methods._wiring import UnitSettings, Wiring, checked, find_layers


def _redo(selection: Selection, weights: Any, key: Any, state: Any, *, layers: Any, activations: Any, tau: Any) -> Any:
    chosen = dormant(activity(layers, activations), tau)
    return *recycle(layers, chosen, selection, weights, key), state and state._replace(dormant=shares(chosen))


def apply_redo(
    params: Any,
    rng: chex.PRNGKey,
    wiring: Wiring,
    initializers: Initializers,
    *,
    activations: Mapping[str, Any],
    tau: float = 0.1,
    return_mask: bool = False,
) -> Any:
    """Gives each dormant unit fresh incoming weights, a bias of zero, and outgoing weights of zero.

    Args:
        params: As for `wr.reset`.
        rng: As for `wr.reset`.
        wiring: For each dense or convolutional layer to recycle, by its whole path, the layers that read its
            units, norms included: `{"conv": ["norm", "dense"], "dense": ["policy", "value"]}`.
        initializers: As for `wr.reset`. They must cover those layers' kernels, and their norms.
        activations: For each of those layers, its output on a batch, after the nonlinearity.
        tau: A unit is dormant if its mean absolute activation is at most this times its layer's. From 0 to 0.1
            is in use.
        return_mask: As for `wr.reset`.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> params = {"hidden": {"kernel": jnp.full((1, 2), 5.0)}, "head": {"kernel": jnp.full((2, 1), 5.0)}}
        >>> seen, ones = {"hidden": jnp.array([[0.0, 3.0]])}, jax.nn.initializers.ones
        >>> after = apply_redo(params, jax.random.key(0), {"hidden": "head"}, ones, activations=seen)
        >>> print(after["hidden"]["kernel"], after["head"]["kernel"].T)
        [[1. 5.]] [[0. 5.]]

    References:
        Sokar, Agarwal, Castro and Evci, "The Dormant Neuron Phenomenon in Deep Reinforcement Learning", 2023.
    """
    key, inputs = as_key(rng), _inputs(params, wiring, activations, number("tau", tau, under=1))
    return apply_rule(_redo, UnitSettings(wiring, initializers), params, key, inputs, return_mask=return_mask)


def redo(
    wiring: Wiring,
    initializers: Initializers,
    *,
    tau: float = 0.1,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_redo` as an optax transformation, with the timing of `wr.weights_reset`.

    Pass every update its batch's activations: `tx.update(grads, opt_state, params, activations=...)`. They are
    read only when a reset is due.

    Args:
        wiring: As for `apply_redo`.
        initializers: As for `apply_redo`.
        tau: As for `apply_redo`.
        rng: As for `wr.weights_reset`.
        steps_per_epoch: As for `wr.weights_reset`.
        every: As for `wr.weights_reset`.
        stop_epoch: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`.

    Examples:
        >>> import jax
        >>> from wr_jax import he_normal, with_restart
        >>> reset = redo({"hidden": "head"}, he_normal(), rng=jax.random.key(0), steps_per_epoch=1000)
        >>> tx = with_restart(optax.adam(1e-3), reset)
    """
    wiring, tau = dict(checked(wiring)), number("tau", tau, under=1)

    def inputs(params: Any, extra: Any) -> dict[str, Any]:
        return _inputs(params, wiring, needed(extra, "activations", "by layer", "redo"), tau)

    settings, clock = UnitSettings(wiring, initializers), make_clock(steps_per_epoch, every, stop_epoch)
    return Transformation(_redo, settings, clock, rng, check, inputs, lambda params: units_state(wiring)).as_optax()


def _inputs(params: Any, wiring: Wiring, activations: Any, tau: Any) -> dict[str, Any]:
    layers = find_layers(params, wiring)
    return {"layers": layers, "activations": pick_activations(layers, activations), "tau": tau}
