"""ReGraMa: recycling the units that get little gradient."""

import functools
from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax._arguments import as_key
from wr_jax._optax.transformation import Transformation
from wr_jax._reset import apply_rule
from wr_jax._select.paths import by_path
from wr_jax._settings import Initializers
from wr_jax._sharding import allow_transfers
from wr_jax._timing import make_clock
from wr_jax._units.diagnose import check_units
from wr_jax._units.find import Units
from wr_jax._units.groups import Group
from wr_jax.methods._options import gradient_of, number
from wr_jax.methods._recycling import UnitSettings, magnitudes, recycle_dormant, units_state


@allow_transfers
def gradient_scores(grad: Any, units: Units) -> dict[str, jax.Array]:
    """Each unit's mean absolute gradient of its incoming weights, over the mean of its layer.

    Args:
        grad: The gradient of the loss, with the structure of `params`.
        units: From `wr.find_units`.

    Returns:
        For each group, an array of its shape. A layer whose gradient is all zero, or not finite, ranks nothing: each
        of its units scores 1.

    Examples:
        >>> import wr_jax as wr
        >>> grad, x = {"hidden": jnp.array([[-1.0, 3.0]]), "head": jnp.ones((2, 1))}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], grad, x)
        >>> print(gradient_scores(grad, units)["hidden"])
        [0.5 1.5]
    """
    groups, given = check_units(units).groups, by_path(grad)
    paths = [part.path for group in groups.values() for part in group.kernels]
    if missing := [path for path in paths if path not in given]:
        raise ValueError(f"`grad` has no array at {missing[0]!r}. It must have the structure of `params`.")
    return _scores(groups, {path: given[path] for path in paths})


def apply_regrama(
    params: Any,
    rng: chex.PRNGKey,
    units: Units,
    initializers: Initializers,
    *,
    grad: Any,
    tau: float = 0.01,
    return_mask: bool = False,
) -> Any:
    """Recycles, as `apply_redo` does, each unit whose score from `gradient_scores` is at most `tau`.

    Args:
        params: As for `apply_redo`.
        rng: As for `apply_redo`.
        units: As for `apply_redo`.
        initializers: As for `apply_redo`.
        grad: The gradient of the loss on a batch, with the structure of `params`. Under data parallelism, its mean
            over the replicas.
        tau: From 0 to 0.01 is in use.
        return_mask: As for `apply_redo`.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> model = lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"]
        >>> units, grad = wr.find_units(model, params, x), jax.grad(lambda p: model(p, x).sum())(params)
        >>> print(apply_regrama(params, jax.random.key(0), units, jax.nn.initializers.ones, grad=grad)["hidden"])
        [[1. 5.]]

    References:
        Liu et al., "Measure Gradients, Not Activations! Enhancing Neuronal Activity in Deep Reinforcement
        Learning", 2025.
    """
    key, settings = as_key(rng), UnitSettings(units, initializers)
    inputs = _inputs(units, number("tau", tau, under=1), params, grad)
    return apply_rule(recycle_dormant, settings, params, key, inputs, return_mask=return_mask)


def regrama(
    units: Units,
    initializers: Initializers,
    *,
    tau: float = 0.01,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_regrama` as an optax transformation, with the timing of `wr.weights_reset`.

    `wr.with_restart` hands it the gradient. At the end of a plain chain it sees none, so pass that again:
    `tx.update(grads, opt_state, params, grad=grads)`.

    Args:
        units: As for `apply_regrama`.
        initializers: As for `apply_regrama`.
        tau: As for `apply_regrama`.
        rng: As for `wr.weights_reset`.
        steps_per_epoch: As for `wr.weights_reset`.
        every: As for `wr.weights_reset`.
        stop_epoch: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`, with a `UnitsState` for its `method`.

    Examples:
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> reset = regrama(units, wr.he_normal(), rng=jax.random.key(0), steps_per_epoch=1000)
        >>> tx = wr.with_restart(optax.adam(1e-3), reset)
        >>> updates, state = tx.update(params, tx.init(params), params)
    """
    return Transformation(
        recycle_dormant,
        UnitSettings(units, initializers),
        make_clock(steps_per_epoch, every, stop_epoch),
        rng,
        check,
        inputs=lambda params, extra: {"grad": gradient_of(extra, "regrama")},
        first_state=lambda params: units_state(units),
        measure=functools.partial(_inputs, units, number("tau", tau, under=1)),
    ).as_optax()


def _inputs(units: Units, tau: Any, params: Any, grad: Any) -> dict[str, Any]:
    return {"groups": units.groups, "scores": gradient_scores(grad, units), "tau": tau}


@jax.jit
def _scores(groups: Mapping[str, Group], grads: Mapping[str, Any]) -> dict[str, jax.Array]:
    scores = {}
    for name, group in groups.items():
        each = magnitudes(group, group.kernels, grads)[..., 0, :]
        mean = each.mean(-1, keepdims=True)
        scores[name] = jnp.where(jnp.isfinite(mean) & (mean > 0), each / mean, 1)
    return scores
