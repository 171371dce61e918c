"""ReDo: recycling dormant units."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import chex
import jax.numpy as jnp
import optax

from wr_jax._arguments import as_key
from wr_jax._optax.transformation import Transformation
from wr_jax._reset import apply_rule
from wr_jax._settings import Initializers
from wr_jax._sharding import allow_transfers
from wr_jax._timing import make_clock
from wr_jax._units.find import Units
from wr_jax.methods._options import number
from wr_jax.methods._recycling import (
    UnitSettings,
    batch_of,
    measure_batch,
    over_replicas,
    recycle_dormant,
    units_state,
)


@allow_transfers
def apply_redo(
    params: Any,
    rng: chex.PRNGKey,
    units: Units,
    initializers: Initializers,
    *,
    inputs: Sequence[Any],
    tau: float = 0.1,
    axis_name: Hashable | None = None,
    return_mask: bool = False,
) -> Any:
    """Gives each dormant unit fresh incoming weights, a bias of zero, and outgoing weights of zero.

    Args:
        params: As for `wr.reset`.
        rng: As for `wr.reset`.
        units: From `wr.find_units`.
        initializers: As for `wr.reset`. They must cover the units' kernels and norms.
        inputs: A batch to run the model on: the arguments of its `apply_fn` after `params`, as a tuple.
        tau: A unit is dormant if its mean absolute activation is at most this times its layer's. From 0 to 0.1
            is in use.
        axis_name: Inside `pmap` or `shard_map`, the axis along which the batch is split, or `()` if there is none.
        return_mask: As for `wr.reset`.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> after = apply_redo(params, jax.random.key(0), units, jax.nn.initializers.ones, inputs=(x,))
        >>> print(after["hidden"], after["head"].T)
        [[1. 5.]] [[0. 5.]]

    References:
        Sokar, Agarwal, Castro and Evci, "The Dormant Neuron Phenomenon in Deep Reinforcement Learning", 2023.
    """
    key, settings = as_key(rng), UnitSettings(units, initializers)
    scores = _scores(units, number("tau", tau, under=1), axis_name, params, inputs)
    return apply_rule(recycle_dormant, settings, params, key, scores, return_mask=return_mask)


def redo(
    units: Units,
    initializers: Initializers,
    *,
    tau: float = 0.1,
    axis_name: Hashable | None = None,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_redo` as an optax transformation, with the timing of `wr.weights_reset`.

    Pass every update its batch: `tx.update(grads, opt_state, params, inputs=(x,))`. The model is run on it only when
    a reset is due.

    Args:
        units: As for `apply_redo`.
        initializers: As for `apply_redo`.
        tau: As for `apply_redo`.
        axis_name: As for `apply_redo`.
        rng: As for `wr.weights_reset`.
        steps_per_epoch: As for `wr.weights_reset`.
        every: As for `wr.weights_reset`.
        stop_epoch: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`, with a `UnitsState` for its `method`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> reset = redo(units, wr.he_normal(), rng=jax.random.key(0), steps_per_epoch=1000)
        >>> tx = wr.with_restart(optax.adam(1e-3), reset)
        >>> updates, state = tx.update(params, tx.init(params), params, inputs=(x,))
    """
    return Transformation(
        recycle_dormant,
        UnitSettings(units, initializers),
        make_clock(steps_per_epoch, every, stop_epoch),
        rng,
        check,
        inputs=lambda params, extra: batch_of(extra, "redo"),
        first_state=lambda params: units_state(units),
        measure=functools.partial(_scores, units, number("tau", tau, under=1), axis_name),
    ).as_optax()


def _scores(units: Units, tau: Any, axis_name: Any, params: Any, inputs: Any) -> dict[str, Any]:
    scores = measure_batch(lambda group, matrix: jnp.abs(matrix).mean(-2), units, params, inputs, axis_name)
    return {"groups": units.groups, "scores": over_replicas(scores, axis_name), "tau": tau}
