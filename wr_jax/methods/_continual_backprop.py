"""Continual backprop: replacing the least useful units, a few at a time."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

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
from wr_jax._sharding import allow_transfers
from wr_jax._timing import make_clock
from wr_jax._units.diagnose import check_units, is_dormant
from wr_jax._units.find import Units
from wr_jax._units.groups import Group
from wr_jax.methods._options import number
from wr_jax.methods._recycling import (
    UnitSettings,
    UnitsState,
    batch_of,
    magnitudes,
    measure_batch,
    over_replicas,
    recycle,
    units_state,
)

Utility = Literal["contribution", "adaptable_contribution"]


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


class AdaptableUsage(NamedTuple):
    """`Usage` for `utility="adaptable_contribution"`.

    Attributes:
        mean: Each unit's running mean activation, before the correction for its age.
    """

    utility: jax.Array
    age: jax.Array
    owed: jax.Array
    mean: jax.Array


@allow_transfers
def initial_usage(units: Units, utility: Utility = "contribution") -> dict[str, Any]:
    """The `usage` for the first call of `apply_continual_backprop`.

    Args:
        units: From `wr.find_units`.
        utility: As for `apply_continual_backprop`.

    Returns:
        A `Usage` or an `AdaptableUsage` for each group, under its name.

    Examples:
        >>> import jax.numpy as jnp
        >>> import wr_jax as wr
        >>> params, x = {"hidden": jnp.array([[-5.0, 5.0]]), "head": jnp.full((2, 1), 5.0)}, jnp.ones((4, 1))
        >>> units = wr.find_units(lambda p, x: jax.nn.relu(x @ p["hidden"]) @ p["head"], params, x)
        >>> print(initial_usage(units)["hidden"].age)
        [0 0]
    """

    def first(shape: tuple[int, ...]) -> Any:
        usage = Usage(jnp.zeros(shape, "f4"), jnp.zeros(shape, "i4"), jnp.zeros(shape[:-1], "f4"))
        return AdaptableUsage(*usage, jnp.zeros(shape, "f4")) if _is_adaptable(utility) else usage

    return {name: first(group.shape) for name, group in check_units(units).groups.items()}


@allow_transfers
def apply_continual_backprop(
    params: Any,
    rng: chex.PRNGKey,
    units: Units,
    initializers: Initializers,
    *,
    inputs: Sequence[Any],
    usage: Mapping[str, Any],
    before: Any = None,
    utility: Utility = "contribution",
    replacement_rate: float = 1e-4,
    decay: float = 0.99,
    maturity: int = 100,
    axis_name: Hashable | None = None,
    return_mask: bool = False,
) -> Any:
    """One step: updates each unit's utility, and recycles the least useful, as `apply_redo` does.

    Args:
        params: As for `apply_redo`.
        rng: As for `apply_redo`.
        units: As for `apply_redo`.
        initializers: As for `apply_redo`.
        inputs: As for `apply_redo`.
        usage: From `initial_usage`, and then from the last call.
        before: The parameters before this step's update. If given, the activations are theirs, as in the authors'
            code. Under `jit` that is faster too, as the gradient's forward pass has already computed them.
        utility: What each unit keeps a running mean of. "contribution" is its absolute activation times its mean
            absolute outgoing weight. "adaptable_contribution" is that of the authors' runs on MNIST and regression.
            It takes the activation's distance from its running mean, and divides by the mean absolute incoming
            weight. With it, a replaced unit's mean output moves into the bias of each dense layer that reads it.
            Where a channel is flattened into a dense layer, the product is taken at each place and then averaged.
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
    key, settings = as_key(rng), _settings(units, initializers, utility)
    options, size = _options(replacement_rate, decay, maturity), 3 + _is_adaptable(utility)
    found = {name: (len(x), jnp.shape(x[0])) for name, x in usage.items()} if isinstance(usage, Mapping) else None
    if found != {name: (size, group.shape) for name, group in units.groups.items()}:
        raise ValueError(f"`usage` does not fit these units. Start it with `initial_usage(units, {utility!r})`.")
    before = params if before is None else before
    state = _observe(units, options, axis_name, before, params, units_state(units, dict(usage)), inputs)
    fixed = {"groups": units.groups, "options": options}
    params, state, *mask = apply_rule(
        _replace_owed, settings, params, key, fixed, state=state, due=_owes_a_unit(state), return_mask=return_mask
    )
    return params, state.usage, *mask


def continual_backprop(
    units: Units,
    initializers: Initializers,
    *,
    utility: Utility = "contribution",
    replacement_rate: float = 1e-4,
    decay: float = 0.99,
    maturity: int = 100,
    axis_name: Hashable | None = None,
    rng: chex.PRNGKey,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_continual_backprop` as an optax transformation.

    Pass every update its batch: `tx.update(grads, opt_state, params, inputs=(x,))`. The method has no period, so the
    state's `epoch` counts updates. It needs the activations of every batch. Under `jit` it shares them with the
    gradient, if the loss calls the model as `find_units` did; otherwise it runs the model again.

    Args:
        units: As for `apply_continual_backprop`.
        initializers: As for `apply_continual_backprop`.
        utility: As for `apply_continual_backprop`.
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
        _settings(units, initializers, utility),
        make_clock(1, 1, None),
        rng,
        check,
        inputs=lambda params, extra: batch_of(extra, "continual_backprop"),
        first_state=lambda params: units_state(units, initial_usage(units, utility)),
        measure=lambda params, inputs: {"groups": units.groups, "options": options},
        observe=functools.partial(_observe, units, options, axis_name),
        is_due=_owes_a_unit,
        restarts=functools.partial(_without_shifted_biases, units.groups if _is_adaptable(utility) else {}),
    ).as_optax()


class _Options(NamedTuple):
    replacement_rate: Any
    decay: Any
    maturity: int


def _options(replacement_rate: Any, decay: Any, maturity: Any) -> _Options:
    rate = number("replacement_rate", replacement_rate, most=1)
    return _Options(rate, number("decay", decay, under=1), whole_number("maturity", maturity, least=0))


def _is_adaptable(utility: str) -> bool:
    if utility not in ("contribution", "adaptable_contribution"):
        raise ValueError(f'`utility` is {utility!r}, but it must be "contribution" or "adaptable_contribution".')
    return utility != "contribution"


def _settings(units: Units, initializers: Initializers, utility: str) -> UnitSettings:
    return UnitSettings(units, initializers, changed=["biases", "outgoing"] + ["next_biases"] * _is_adaptable(utility))


def _corrected(running: jax.Array, age: jax.Array, options: _Options) -> jax.Array:
    """A running mean that started from zero `age` steps ago, as Adam debiases it."""
    return running / (1 - options.decay ** age.astype(jnp.float32))


@jax.jit
def _owes_a_unit(state: UnitsState) -> jax.Array:
    return jnp.stack([each.owed.max() for each in state.usage.values()]).max() >= 1


def _replace_owed(selection: Selection, weights: Any, key: Any, state: Any, *, groups: Any, options: _Options) -> Any:
    """The rule: replaces the whole number of units that each layer owes."""
    chosen, means, usage = {}, {}, {}
    for name, old in state.usage.items():
        mature = old.age > options.maturity
        ranks = jnp.argsort(jnp.argsort(jnp.where(mature, _corrected(old.utility, old.age, options), jnp.inf)))
        chosen[name] = out = mature & (ranks.astype(jnp.float32) < jnp.floor(old.owed)[..., None])
        usage[name] = jax.tree.map(functools.partial(jnp.where, out, 0), old._replace(owed=None))
        usage[name] = usage[name]._replace(owed=old.owed % 1)
        if isinstance(old, AdaptableUsage):
            means[name] = _corrected(old.mean, old.age, options)
    return *recycle(groups, chosen, selection, weights, key, means), state._replace(usage=usage)


def _without_shifted_biases(groups: Mapping[str, Group], masks: dict[str, Any], state: UnitsState) -> dict[str, Any]:
    """A bias that takes up a unit's mean keeps its history, unless its own unit is new."""
    is_new = {bias.path: jnp.bool_(False) for group in groups.values() for bias in group.next_biases}
    for name, group in groups.items():
        for path, ids in group.biases:
            if path in is_new:
                is_new[path] |= jnp.append(state.usage[name].age.ravel() == 0, False)[ids]
    return {path: jnp.where(is_new.get(path, True), mask, False) for path, mask in masks.items()}


def _observe(
    units: Units, options: _Options, axis_name: Any, before: Any, params: Any, state: UnitsState, inputs: Any
) -> Any:
    """The state after one more batch, from the activations `before` its update and the weights after it."""

    def measure(group: Group, matrix: jax.Array) -> Any:
        places = matrix.reshape(*group.shape[:-1], _places(group), -1, group.shape[-1])
        return (
            places if isinstance(state.usage[group.name], AdaptableUsage) else jnp.abs(places).mean(-2, keepdims=True)
        )

    activations, weights = measure_batch(measure, units, before, inputs, axis_name), by_path(params)
    used = {part.path: weights[part.path] for x in units.groups.values() for part in x.kernels + x.outgoing}
    return _age(axis_name, units.groups, activations, used, state.usage, options)


def _places(group: Group) -> int:
    """The number of places at which each unit has outgoing weights of its own. It is over 1 after a flatten."""
    ids, *rest = [x.ids.ravel() for x in (*group.taps, *group.outgoing)]
    are_alike = len(group.taps) == 1 and all(np.array_equal(ids, other) for other in rest)
    return int(np.sum(ids == 0)) if are_alike else 1


@functools.partial(jax.jit, static_argnums=0)
def _age(axis_name: Any, groups: Mapping[str, Group], activations: Any, weights: Any, usage: Any, options: Any) -> Any:
    """`activations` has each group's as (*layers, places, rows, units)."""

    def averaged(old: jax.Array, new: jax.Array) -> jax.Array:
        running = (options.decay * old + (1 - options.decay) * new).astype(jnp.float32)
        return jnp.where(jnp.isfinite(running), running, old)  # One overflow must not last for ever.

    def over_rows(array: jax.Array) -> jax.Array:
        return over_replicas(array.mean(-2), axis_name)

    older, silent = {}, {}
    for name, old in usage.items():
        group, a = groups[name], activations[name]
        new = old._replace(age=jnp.minimum(old.age, INT32_MAX - 1) + 1)
        activity = over_rows(jnp.abs(a))
        silent[name] = is_dormant(activity.mean(-2), 0).astype(jnp.float32).mean(-1)
        if isinstance(new, AdaptableUsage):
            new = new._replace(mean=averaged(new.mean, over_rows(a).mean(-2)))
            distance = jnp.abs(a - _corrected(new.mean, new.age, options)[..., None, None, :])
            activity = over_rows(distance) / magnitudes(group, group.kernels, weights)
        utility = (activity * magnitudes(group, group.outgoing, weights, _places(group))).mean(-2)
        owed = new.owed + options.replacement_rate * jnp.sum(new.age > options.maturity, -1, dtype=jnp.float32)
        older[name] = new._replace(utility=averaged(new.utility, utility), owed=owed.astype(jnp.float32))
    return UnitsState(silent, older)
