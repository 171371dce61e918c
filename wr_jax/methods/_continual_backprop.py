"""Continual backprop: replacing the least useful units, a few at a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax._arguments import INT32_MAX, as_key, whole_number
from wr_jax._draw.values import Selection
from wr_jax._optax.transformation import Transformation, needed
from wr_jax._reset import apply_rule
from wr_jax._settings import Initializers
from wr_jax._sharding import allow_transfers, with_auto_axes
from wr_jax._timing import make_clock
from wr_jax.methods._options import number
from wr_jax.methods._units import UnitsState, activity, dormant, pick_activations, recycle, shares, units_state
from wr_jax.methods._wiring import Layer, UnitSettings, Wiring, checked, find_layers


class Usage(NamedTuple):
    """What continual backprop remembers of a layer.

    Attributes:
        utility: Each unit's running mean, before the correction for its age.
        age: Its number of steps since it was replaced.
        owed: The fraction of a unit that is carried over.
    """

    utility: jax.Array
    age: jax.Array
    owed: jax.Array


@allow_transfers
def initial_usage(params: Any, wiring: Wiring) -> dict[str, Usage]:
    """The `usage` for the first call of `apply_continual_backprop`.

    Args:
        params: As for `apply_redo`.
        wiring: As for `apply_redo`.

    Returns:
        A `Usage` for each layer, under its path.

    Examples:
        >>> params = {"hidden": {"kernel": jnp.ones((1, 2))}, "head": {"kernel": jnp.ones((2, 1))}}
        >>> print(initial_usage(params, {"hidden": "head"})["hidden"].age)
        [0 0]
    """
    return {
        layer.name: Usage(jnp.zeros(layer.units, "f4"), jnp.zeros(layer.units, "i4"), jnp.zeros((), "f4"))
        for layer in find_layers(params, wiring)
    }


@allow_transfers
def apply_continual_backprop(
    params: Any,
    rng: chex.PRNGKey,
    wiring: Wiring,
    initializers: Initializers,
    *,
    activations: Mapping[str, Any],
    usage: Mapping[str, Usage],
    replacement_rate: float = 1e-4,
    decay: float = 0.99,
    maturity: int = 100,
    return_mask: bool = False,
) -> Any:
    """One step: updates each unit's utility, and recycles the least useful, as `apply_redo` does.

    Utility is a running mean of the unit's mean absolute activation times its mean absolute outgoing weight.

    Args:
        params: As for `apply_redo`.
        rng: As for `apply_redo`.
        wiring: As for `apply_redo`.
        initializers: As for `apply_redo`.
        activations: As for `apply_redo`.
        usage: From `initial_usage`, and then from the last call.
        replacement_rate: The share of a layer's mature units to replace at each step. Fractions are carried over.
        decay: Of the running mean.
        maturity: A unit is mature after more than this many steps.
        return_mask: As for `wr.reset`.

    Returns:
        The parameters, the next `usage`, and the mask if it was asked for.

    Examples:
        >>> params = {"hidden": {"kernel": jnp.full((1, 2), 5.0)}, "head": {"kernel": jnp.full((2, 1), 5.0)}}
        >>> wiring, ones = {"hidden": "head"}, jax.nn.initializers.ones
        >>> after, usage = apply_continual_backprop(
        ...     params, jax.random.key(0), wiring, ones, activations={"hidden": jnp.array([[3.0, 2.0]])},
        ...     usage=initial_usage(params, wiring), replacement_rate=0.5, maturity=0,
        ... )
        >>> print(after["hidden"]["kernel"], usage["hidden"].age)
        [[5. 1.]] [1 0]

    References:
        Dohare et al., "Loss of Plasticity in Deep Continual Learning", Nature 632, 2024.
    """
    key, options = as_key(rng), _options(replacement_rate, decay, maturity)
    shapes = {name: jnp.shape(each[0]) for name, each in usage.items()} if isinstance(usage, Mapping) else None
    if shapes != {layer.name: (layer.units,) for layer in find_layers(params, wiring)}:
        raise ValueError("`usage` does not fit these layers. Start it with `initial_usage(params, wiring)`.")
    inputs = _inputs(params, wiring, activations, options)
    state, due = _observe(params, units_state(wiring, usage), **inputs)
    settings = UnitSettings(wiring, initializers)
    params, state, *mask = apply_rule(
        _replace_owed, settings, params, key, inputs, state=state, due=due, return_mask=return_mask
    )
    return params, state.usage, *mask


def continual_backprop(
    wiring: Wiring,
    initializers: Initializers,
    *,
    replacement_rate: float = 1e-4,
    decay: float = 0.99,
    maturity: int = 100,
    rng: chex.PRNGKey,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`apply_continual_backprop` as an optax transformation.

    Pass every update its batch's activations: `tx.update(grads, opt_state, params, activations=...)`. The method
    has no period, so the state's `epoch` counts updates.

    Args:
        wiring: As for `apply_continual_backprop`.
        initializers: As for `apply_continual_backprop`.
        replacement_rate: As for `apply_continual_backprop`.
        decay: As for `apply_continual_backprop`.
        maturity: As for `apply_continual_backprop`.
        rng: As for `wr.weights_reset`.
        check: As for `wr.weights_reset`.

    Returns:
        A transformation whose state is a `wr.WeightsResetState`.

    Examples:
        >>> from wr_jax import he_normal, with_restart
        >>> reset = continual_backprop({"hidden": "head"}, he_normal(), rng=jax.random.key(0))
        >>> tx = with_restart(optax.adam(1e-3), reset)
    """
    wiring, options = dict(checked(wiring)), _options(replacement_rate, decay, maturity)

    def inputs(params: Any, extra: Any) -> dict[str, Any]:
        return _inputs(params, wiring, needed(extra, "activations", "by layer", "continual_backprop"), options)

    def first_state(params: Any) -> UnitsState:
        return units_state(wiring, initial_usage(params, wiring))

    settings, clock = UnitSettings(wiring, initializers), make_clock(1, 1, None)
    return Transformation(_replace_owed, settings, clock, rng, check, inputs, first_state, _observe).as_optax()


class _Options(NamedTuple):
    replacement_rate: Any
    decay: Any
    maturity: int


def _options(replacement_rate: Any, decay: Any, maturity: Any) -> _Options:
    rate = number("replacement_rate", replacement_rate, most=1)
    return _Options(rate, number("decay", decay, under=1), whole_number("maturity", maturity, least=0))


def _inputs(params: Any, wiring: Wiring, activations: Any, options: _Options) -> dict[str, Any]:
    layers = find_layers(params, wiring)
    return {"layers": layers, "activations": pick_activations(layers, activations), "options": options}


def _replace_owed(
    selection: Selection, weights: Any, key: Any, state: Any, *, layers: Any, options: Any, **_: Any
) -> Any:
    """The rule: replaces the whole number of units that each layer owes."""
    chosen, usage = {}, {}
    for name, (utility, age, owed) in state.usage.items():
        mature = age > options.maturity
        corrected = jnp.where(mature, utility / (1 - options.decay ** age.astype(jnp.float32)), jnp.inf)
        chosen[name] = out = mature & (jnp.argsort(jnp.argsort(corrected)).astype(jnp.float32) < jnp.floor(owed))
        usage[name] = Usage(jnp.where(out, 0, utility), jnp.where(out, 0, age), owed % 1)
    return *recycle(layers, chosen, selection, weights, key), state._replace(usage=usage)


def _observe(params: Any, state: UnitsState, *, layers: Any, activations: Any, options: _Options) -> Any:
    """The state, brought up to date, and whether any layer owes a whole unit."""
    flat = jax.tree.leaves(params)
    outgoing = {layer.name: [flat[leaf.position] for leaf, _ in layer.outgoing] for layer in layers}
    return _age(layers, outgoing, activations, dict(state.usage), options)


@jax.jit
def _age(layers: tuple[Layer, ...], outgoing: Any, activations: Any, usage: Any, options: _Options) -> Any:
    def magnitude(layer: Layer, kernels: list[jax.Array]) -> jax.Array:
        views = [w.reshape(-1, layer.units, piece.run) for w, piece in zip(kernels, layer.outgoing, strict=True)]
        total = sum(jnp.abs(view).sum(2, dtype=jnp.float32).sum(0) for view in views)
        return jnp.asarray(total) * (layer.units / sum(w.size for w in kernels))

    outgoing, activations = jax.lax.stop_gradient((outgoing, activations))
    weights = with_auto_axes(
        lambda given: {layer.name: magnitude(layer, given[layer.name]) for layer in layers}, outgoing
    )
    means, older = activity(layers, activations), {}
    for name, (utility, age, owed) in usage.items():
        age = jnp.minimum(age, INT32_MAX - 1) + 1
        running = options.decay * utility + (1 - options.decay) * means[name] * weights[name]
        utility = jnp.where(jnp.isfinite(running), running, utility)  # One overflow must not last for ever.
        owed += options.replacement_rate * jnp.sum(age > options.maturity, dtype=jnp.float32)
        older[name] = Usage(utility.astype(jnp.float32), age, owed.astype(jnp.float32))
    return UnitsState(shares(dormant(means, 0)), older), jnp.stack([each.owed for each in older.values()]).max() >= 1
