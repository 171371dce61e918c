"""ReDo: recycling dormant units."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import chex
import jax
import optax

from wr_jax._arguments import as_key, number
from wr_jax._link import Method, Turn, link_clock, make_link, needed
from wr_jax._rule import Draw, Outcome, apply_rule
from wr_jax._settings import Initializers
from wr_jax.methods._units import ByLayer, activity, dormant, pick_activations, recycle, shares, units_state
from wr_jax.methods._wiring import Layer, Wiring, checked, find_layers, plan_units


def apply_redo(
    params: Any,
    rng: chex.PRNGKey,
    wiring: Wiring,
    initializers: Initializers,
    *,
    activations: Mapping[str, Any],
    tau: float = 0.1,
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

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"hidden": {"kernel": jnp.full((1, 2), 5.0)}, "head": {"kernel": jnp.full((2, 1), 5.0)}}
        >>> seen, ones = {"hidden": jnp.array([[0.0, 3.0]])}, jax.nn.initializers.ones
        >>> after = apply_redo(params, jax.random.key(0), {"hidden": "head"}, ones, activations=seen)
        >>> print(after["hidden"]["kernel"], after["head"]["kernel"].T)
        [[1. 5.]] [[0. 5.]]

    References:
        Sokar, Agarwal, Castro and Evci, "The Dormant Neuron Phenomenon in Deep Reinforcement Learning", 2023.
    """
    key, layers = as_key(rng), find_layers(params, wiring)
    plan, values, flat = plan_units(params, wiring, initializers)
    rule = _Redo(layers, pick_activations(layers, activations), number("tau", tau, under=1))
    return plan.merge(flat, apply_rule(plan, rule, values, plan.pick(flat), key)[0])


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
    """`apply_redo` as a link, whose state is a `UnitsState`. The other arguments are those of `wr.weights_reset`.

    Pass every update its batch's activations: `tx.update(grads, opt_state, params, activations=...)`. They are
    read only when a reset is due.
    """
    wiring, tau = dict(checked(wiring)), number("tau", tau, under=1)

    def turn(params: Any, state: Any, extra: dict[str, Any]) -> Turn:
        layers, activations = find_layers(params, wiring), needed(extra, "activations", "by layer", "redo")
        return Turn(_Redo(layers, pick_activations(layers, activations), tau), state)

    plan = functools.partial(plan_units, wiring=wiring, initializers=initializers)
    method = Method(plan, turn, lambda params, state: units_state(state, wiring), idle_is_frozen=False)
    return make_link(method, rng, link_clock(steps_per_epoch, every, stop_epoch), check)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Redo:
    layers: tuple[Layer, ...] = dataclasses.field(metadata={"static": True})
    activations: ByLayer
    tau: Any

    def __call__(self, draw: Draw) -> Outcome:
        chosen = dormant(activity(self.layers, self.activations), self.tau)
        return recycle(self.layers, chosen, draw, {"dormant": shares(chosen)})
