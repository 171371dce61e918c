"""Calibrated partial resets: each unit moves a little towards a recycled one, by how little gradient it gets."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax._arguments import as_key
from wr_jax._draw.values import Selection, at_least_float32
from wr_jax._optax.transformation import Transformation
from wr_jax._reset import apply_rule
from wr_jax._settings import Initializers
from wr_jax._sharding import refuse_shards, with_auto_axes
from wr_jax._timing import make_clock
from wr_jax._units.find import Units
from wr_jax.methods._options import gradient_of, number
from wr_jax.methods._recycling import UnitSettings, UnitsState, for_each_id, trainable_by_path, units_state
from wr_jax.methods._regrama import gradient_scores


def apply_calibrated_partial_reset(
    params: Any,
    rng: chex.PRNGKey,
    units: Units,
    initializers: Initializers,
    *,
    utility: Mapping[str, Any],
    replacement_rate: float = 0.015,
    sharpness: float = 16.0,
    return_mask: bool = False,
) -> Any:
    """Moves each unit's incoming weights to `(1 - r) w + r xi`, and its outgoing weights to `(1 - r) w`.

    For a unit of utility `u`, `r = replacement_rate min(1, 2 sigmoid(-sharpness (u - 1)))`. Biases and norms stay.

    Args:
        params: As for `apply_redo`.
        rng: As for `apply_redo`.
        units: As for `apply_redo`.
        initializers: As for `wr.reset`. They must cover the units' kernels.
        utility: For each group, a running mean of `gradient_scores`. The authors start it from 1 after each reset.
        replacement_rate: The `r` of each unit whose utility is at most 1, which is the mean of its layer.
        sharpness: How fast `r` falls above that.
        return_mask: Whether to return a mask of the weights that moved too.

    Returns:
        What `wr.reset` returns.

    Examples:
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.full((1, 2), 4.0), "head": jnp.full((2, 1), 4.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> after = apply_calibrated_partial_reset(
        ...     params, jax.random.key(0), units, jax.nn.initializers.ones,
        ...     utility={"hidden": jnp.array([0.0, 3.0])}, replacement_rate=0.5,
        ... )
        >>> print(after["hidden"], after["head"].T)
        [[2.5 4. ]] [[2. 4.]]

    References:
        The authors' code: github.com/LucMc/continual-learning, `optim/cpr.py`.
    """
    key, settings = as_key(rng), _settings(units, initializers)
    shapes = {name: jnp.shape(u) for name, u in utility.items()} if isinstance(utility, Mapping) else None
    if shapes != {name: group.shape for name, group in units.groups.items()}:
        raise ValueError("`utility` does not fit these units. It must be like the result of `gradient_scores`.")
    inputs = _options(units, replacement_rate, sharpness) | {"utility": dict(utility)}
    return apply_rule(_blend, settings, params, key, inputs, return_mask=return_mask)


def calibrated_partial_reset(
    units: Units,
    initializers: Initializers,
    *,
    replacement_rate: float = 0.015,
    sharpness: float = 16.0,
    decay: float = 0.99,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_calibrated_partial_reset` as an optax transformation, with the timing of `wr.weights_reset`.

    It takes the gradient as `regrama` does. The weights move only a little, so even under `wr.with_restart` the
    optimizer keeps its history, as in the authors' code.

    Args:
        units: As for `apply_calibrated_partial_reset`.
        initializers: As for `apply_calibrated_partial_reset`.
        replacement_rate: As for `apply_calibrated_partial_reset`.
        sharpness: As for `apply_calibrated_partial_reset`.
        decay: Of the running mean of `gradient_scores`, which starts from 1 after each reset.
        rng: As for `wr.weights_reset`.
        steps_per_epoch: As for `wr.weights_reset`. 1,000 is in use.
        every: As for `wr.weights_reset`.
        stop_epoch: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`, with a `UnitsState` for its `method`.

    Examples:
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> reset = calibrated_partial_reset(units, wr.he_normal(), rng=jax.random.key(0), steps_per_epoch=1000)
        >>> tx = wr.with_restart(optax.adam(1e-3), reset)
        >>> updates, state = tx.update(params, tx.init(params), params)
    """
    settings, options = _settings(units, initializers), _options(units, replacement_rate, sharpness)
    decay = number("decay", decay, under=1)
    return Transformation(
        _blend_and_forget,
        settings,
        make_clock(steps_per_epoch, every, stop_epoch),
        rng,
        check,
        inputs=lambda params, extra: {"grad": gradient_of(extra, "calibrated_partial_reset")},
        first_state=lambda params: units_state(units, {x: jnp.ones(g.shape, "f4") for x, g in units.groups.items()}),
        measure=lambda params, grad: options,
        observe=lambda before, after, state, grad: _averaged(state.usage, gradient_scores(grad, units), decay),
        restarts=None,
    ).as_optax()


def _settings(units: Units, initializers: Initializers) -> UnitSettings:
    return UnitSettings(units, initializers, drawn=["kernels"], changed=["outgoing"])


def _options(units: Units, replacement_rate: Any, sharpness: Any) -> dict[str, Any]:
    rate = number("replacement_rate", replacement_rate, most=1)
    return {"groups": units.groups, "rate": rate, "sharpness": number("sharpness", sharpness)}


@jax.jit
def _averaged(utility: Any, scores: Any, decay: Any) -> UnitsState:
    silent = {name: (score == 0).astype(jnp.float32).mean(-1) for name, score in scores.items()}
    return UnitsState(silent, jax.tree.map(lambda u, x: (decay * u + (1 - decay) * x).astype(u.dtype), utility, scores))


def _blend_and_forget(selection: Selection, weights: Any, key: Any, state: UnitsState, **options: Any) -> Any:
    masks, values, _ = _blend(selection, weights, key, None, utility=state.usage, **options)
    return masks, values, state._replace(usage=jax.tree.map(jnp.ones_like, state.usage))


def _blend(
    selection: Selection, weights: Any, key: Any, state: None, *, groups: Any, utility: Any, rate: Any, sharpness: Any
) -> Any:
    refuse_shards(selection.plan.by_path(weights))

    def blend(arrays: Any) -> list[list[jax.Array]]:
        weights, fresh, utility, trainable = arrays
        old, xi = ([x.astype(at_least_float32(x.dtype)) for x in each] for each in (weights, fresh))
        new, xi, trains = *map(selection.plan.by_path, (old, xi)), trainable_by_path(selection.plan, trainable)
        shares = {x: rate * jnp.minimum(1, 2 * jax.nn.sigmoid(-sharpness * (u - 1))) for x, u in utility.items()}
        # A kernel between two groups first fades as outgoing weights, and then takes its share of the fresh ones.
        for field in ("outgoing", "kernels"):
            for name, group in groups.items():
                for path, ids in getattr(group, field):
                    r = for_each_id(group, shares[name], trains)[ids].astype(new[path].dtype)
                    new[path] = (1 - r) * new[path] + (r * xi[path] if field == "kernels" else 0)
        values = [x.astype(w.dtype) for x, w in zip(new.values(), weights, strict=True)]
        return [[x != w for x, w in zip(values, weights, strict=True)], values]

    arrays = weights, selection.fresh(weights, key), utility, selection.trainable
    return *with_auto_axes(blend, arrays, like=[list(weights)] * 2), state
