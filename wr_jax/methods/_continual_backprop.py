"""Continual backprop: replacing the least useful units, a few at a time."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from wr_jax._arguments import INT32_MAX, as_key, whole_number
from wr_jax._draw.values import Selection
from wr_jax._optax.transformation import Transformation
from wr_jax._reset import apply_rule
from wr_jax._select.paths import by_path
from wr_jax._settings import Initializers
from wr_jax._sharding import allow_transfers, with_auto_axes
from wr_jax._timing import make_clock
from wr_jax._units.activations import by_unit
from wr_jax._units.diagnose import check_units, is_dormant
from wr_jax._units.find import Units
from wr_jax._units.groups import Group
from wr_jax.methods._options import number
from wr_jax.methods._recycling import (
    UnitSettings,
    UnitsState,
    batch_of,
    measure_batch,
    recycle,
    units_state,
)


class Usage(NamedTuple):
    """What continual backprop remembers of a group of units.

    Attributes:
        utility: Each unit's running mean, before the correction for its age.
        age: Its number of steps since it was replaced.
        owed: For each layer, the fraction of a unit that is carried over.
    """

    utility: jax.Array
    age: jax.Array
    owed: jax.Array


@allow_transfers
def initial_usage(units: Units) -> dict[str, Usage]:
    """The `usage` for the first call of `apply_continual_backprop`.

    Args:
        units: From `wr.find_units`.

    Returns:
        A `Usage` for each group, under its name.

    Examples:
        >>> import jax.numpy as jnp
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> print(initial_usage(units)["hidden"].age)
        [0 0]
    """
    shapes = {name: group.shape for name, group in check_units(units).groups.items()}
    return {name: Usage(jnp.zeros(x, "f4"), jnp.zeros(x, "i4"), jnp.zeros(x[:-1], "f4")) for name, x in shapes.items()}


@allow_transfers
def apply_continual_backprop(
    params: Any,
    rng: chex.PRNGKey,
    units: Units,
    initializers: Initializers,
    *,
    inputs: Sequence[Any],
    usage: Mapping[str, Usage],
    replacement_rate: float = 1e-4,
    decay: float = 0.99,
    maturity: int = 100,
    axis_name: Hashable | None = None,
    return_mask: bool = False,
) -> Any:
    """One step: updates each unit's utility, and recycles the least useful, as `apply_redo` does.

    Utility is a running mean of the unit's mean absolute activation times its mean absolute outgoing weight. Where a
    channel is flattened into a dense layer, that product is taken at each place and then averaged.

    Args:
        params: As for `apply_redo`.
        rng: As for `apply_redo`.
        units: As for `apply_redo`.
        initializers: As for `apply_redo`.
        inputs: As for `apply_redo`.
        usage: From `initial_usage`, and then from the last call.
        replacement_rate: The share of a layer's mature units to replace at each step. Fractions are carried over.
        decay: Of the running mean.
        maturity: A unit is mature after more than this many steps.
        axis_name: As for `apply_redo`.
        return_mask: As for `apply_redo`.

    Returns:
        The parameters, the next `usage`, and the mask if it was asked for.

    Examples:
        >>> import jax.numpy as jnp
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> after, usage = apply_continual_backprop(
        ...     params, jax.random.key(0), units, jax.nn.initializers.ones, inputs=(x,), usage=initial_usage(units),
        ...     replacement_rate=0.5, maturity=0,
        ... )
        >>> print(after["hidden"], usage["hidden"].age)
        [[1. 5.]] [0 1]

    References:
        Dohare et al., "Loss of Plasticity in Deep Continual Learning", Nature 632, 2024.
    """
    key, settings, options = as_key(rng), UnitSettings(units, initializers), _options(replacement_rate, decay, maturity)
    shapes = {name: jnp.shape(each[0]) for name, each in usage.items()} if isinstance(usage, Mapping) else None
    if shapes != {name: group.shape for name, group in units.groups.items()}:
        raise ValueError("`usage` does not fit these units. Start it with `initial_usage(units)`.")
    state, due = _observe(units, options, axis_name, params, units_state(units, dict(usage)), inputs)
    fixed = {"groups": units.groups, "options": options}
    params, state, *mask = apply_rule(
        _replace_owed, settings, params, key, fixed, state=state, due=due, return_mask=return_mask
    )
    return params, state.usage, *mask


def continual_backprop(
    units: Units,
    initializers: Initializers,
    *,
    replacement_rate: float = 1e-4,
    decay: float = 0.99,
    maturity: int = 100,
    axis_name: Hashable | None = None,
    rng: chex.PRNGKey,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_continual_backprop` as an optax transformation.

    Pass every update its batch: `tx.update(grads, opt_state, params, inputs=(x,))`. The method has no period, so the
    model is run on every batch, and the state's `epoch` counts updates.

    Args:
        units: As for `apply_continual_backprop`.
        initializers: As for `apply_continual_backprop`.
        replacement_rate: As for `apply_continual_backprop`.
        decay: As for `apply_continual_backprop`.
        maturity: As for `apply_continual_backprop`.
        axis_name: As for `apply_continual_backprop`.
        rng: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`, with a `UnitsState` for its `method`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> tx = wr.with_restart(optax.adam(1e-3), continual_backprop(units, wr.he_normal(), rng=jax.random.key(0)))
        >>> updates, state = tx.update(params, tx.init(params), params, inputs=(x,))
    """
    options = _options(replacement_rate, decay, maturity)
    return Transformation(
        _replace_owed,
        UnitSettings(units, initializers),
        make_clock(1, 1, None),
        rng,
        check,
        inputs=lambda params, extra: batch_of(extra, "continual_backprop"),
        first_state=lambda params: units_state(units, initial_usage(units)),
        measure=lambda params, inputs: {"groups": units.groups, "options": options},
        observe=functools.partial(_observe, units, options, axis_name),
    ).as_optax()


class _Options(NamedTuple):
    replacement_rate: Any
    decay: Any
    maturity: int


def _options(replacement_rate: Any, decay: Any, maturity: Any) -> _Options:
    rate = number("replacement_rate", replacement_rate, most=1)
    return _Options(rate, number("decay", decay, under=1), whole_number("maturity", maturity, least=0))


def _replace_owed(selection: Selection, weights: Any, key: Any, state: Any, *, groups: Any, options: _Options) -> Any:
    """The rule: replaces the whole number of units that each layer owes."""
    chosen, usage = {}, {}
    for name, (utility, age, owed) in state.usage.items():
        mature = age > options.maturity
        corrected = jnp.where(mature, utility / (1 - options.decay ** age.astype(jnp.float32)), jnp.inf)
        ranks = jnp.argsort(jnp.argsort(corrected)).astype(jnp.float32)
        chosen[name] = out = mature & (ranks < jnp.floor(owed)[..., None])
        usage[name] = Usage(jnp.where(out, 0, utility), jnp.where(out, 0, age), owed % 1)
    return *recycle(groups, chosen, selection, weights, key), state._replace(usage=usage)


def _observe(units: Units, options: _Options, axis_name: Any, params: Any, state: UnitsState, inputs: Any) -> Any:
    """The state, brought up to date, and whether any layer owes a whole unit."""
    activity, weights = measure_batch(_mean_at_each_place, units, params, inputs, axis_name), by_path(params)
    outgoing = {name: [weights[part.path] for part in group.outgoing] for name, group in units.groups.items()}
    return _age(units.groups, activity, outgoing, state.usage, options)


def _mean_at_each_place(group: Group, matrix: jax.Array) -> jax.Array:
    """Mean absolute values as (*layers, places, units). There are several places only after a flatten."""
    ids, *rest = [x.ids.ravel() for x in (*group.taps, *group.outgoing)]
    are_alike = len(group.taps) == 1 and all(np.array_equal(ids, other) for other in rest)
    places = int(np.sum(ids == 0)) if are_alike else 1
    return jnp.abs(matrix).reshape(*group.shape[:-1], places, -1, group.shape[-1]).mean(-2)


@jax.jit
def _age(groups: Mapping[str, Group], activity: Any, outgoing: Any, usage: Any, options: _Options) -> Any:
    def magnitude(group: Group, kernels: list[jax.Array]) -> jax.Array:
        matrices = [by_unit(group, w, part.ids) for w, part in zip(kernels, group.outgoing, strict=True)]
        total = sum(_mean_at_each_place(group, matrix) * matrix.shape[-2] for matrix in matrices)
        return jnp.asarray(total) / sum(matrix.shape[-2] for matrix in matrices)

    older, silent = {}, {}
    for name, (utility, age, owed) in usage.items():
        weights = with_auto_axes(functools.partial(magnitude, groups[name]), jax.lax.stop_gradient(outgoing[name]))
        age = jnp.minimum(age, INT32_MAX - 1) + 1
        running = options.decay * utility + (1 - options.decay) * (activity[name] * weights).mean(-2)
        utility = jnp.where(jnp.isfinite(running), running, utility)  # One overflow must not last for ever.
        owed += options.replacement_rate * jnp.sum(age > options.maturity, -1, dtype=jnp.float32)
        older[name] = Usage(utility.astype(jnp.float32), age, owed.astype(jnp.float32))
        silent[name] = is_dormant(activity[name].mean(-2), 0).astype(jnp.float32).mean(-1)
    return UnitsState(silent, older), jnp.stack([each.owed.max() for each in older.values()]).max() >= 1
