"""Continual backprop: replacing the least useful units, a few at a time."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax._arguments import INT32_MAX, as_key, number, whole_number
from wr_jax._clock import make_clock
from wr_jax._link import Method, Turn, make_link, needed
from wr_jax._rule import Draw, Outcome, apply_rule
from wr_jax._settings import Initializers
from wr_jax._sharding import automatic
from wr_jax.methods._units import ByLayer, activity, dormant, pick_activations, recycle, shares, units_state
from wr_jax.methods._wiring import Layer, Wiring, checked, find_layers, plan_units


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


def initial_usage(params: Any, wiring: Wiring) -> dict[str, Usage]:
    """The `usage` for the first call of `apply_continual_backprop`."""
    return {
        layer.name: Usage(jnp.zeros(layer.units, "f4"), jnp.zeros(layer.units, "i4"), jnp.zeros((), "f4"))
        for layer in find_layers(params, wiring)
    }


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
) -> tuple[Any, dict[str, Usage]]:
    """One step: updates each unit's utility, and recycles the least useful, as `apply_redo` does.

    Utility is a running mean of the unit's mean absolute activation times its mean absolute outgoing weight.
    The first five arguments are those of `apply_redo`.

    Args:
        usage: From `initial_usage`, and then from the last call.
        replacement_rate: The share of a layer's mature units to replace at each step. Fractions are carried over.
        decay: Of the running mean.
        maturity: A unit is mature after more than this many steps.

    Returns:
        The parameters, and the next `usage`.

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
    plan, values, flat = plan_units(params, wiring, initializers)
    rule, due, _ = _observe(params, wiring, activations, usage, options)
    leaves, notes = apply_rule(plan, rule, values, plan.pick(flat), key, due=due, notes={"usage": rule.usage})
    return plan.merge(flat, leaves), notes["usage"]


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
    """`apply_continual_backprop` as a link, whose state is a `UnitsState`. `rng` and `check` are as elsewhere.

    Pass every update its batch's activations: `tx.update(grads, opt_state, params, activations=...)`. The method
    has no period, so the state's `epoch` counts updates.
    """
    wiring, options = dict(checked(wiring)), _options(replacement_rate, decay, maturity)

    def turn(params: Any, state: Any, extra: dict[str, Any]) -> Turn:
        activations = needed(extra, "activations", "by layer", "continual_backprop")
        rule, due, silent = _observe(params, wiring, activations, state.usage, options)
        return Turn(rule, state._replace(dormant=silent, usage=rule.usage), due)

    def extend(params: Any, state: Any) -> Any:
        # The placeholder of `optax.tree_map_params` has no layers.
        return units_state(state, wiring, initial_usage(params, wiring) if jax.tree.leaves(params) else jnp.zeros(()))

    plan = functools.partial(plan_units, wiring=wiring, initializers=initializers)
    return make_link(Method(plan, turn, extend, idle_is_frozen=False), rng, make_clock(1, 1, None), check)


class _Options(NamedTuple):
    replacement_rate: Any
    decay: Any
    maturity: int


def _options(replacement_rate: Any, decay: Any, maturity: Any) -> _Options:
    rate = number("replacement_rate", replacement_rate, most=1)
    return _Options(rate, number("decay", decay, under=1), whole_number("maturity", maturity, least=0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Replace:
    """Replaces the whole number of units that each layer owes."""

    layers: tuple[Layer, ...] = dataclasses.field(metadata={"static": True})
    usage: dict[str, Usage]
    options: _Options

    def __call__(self, draw: Draw) -> Outcome:
        chosen, usage = {}, {}
        for name, (utility, age, owed) in self.usage.items():
            mature = age > self.options.maturity
            corrected = jnp.where(mature, utility / (1 - self.options.decay**age), jnp.inf)
            chosen[name] = out = mature & (jnp.argsort(jnp.argsort(corrected)) < jnp.floor(owed))
            usage[name] = Usage(jnp.where(out, 0, utility), jnp.where(out, 0, age), owed % 1)
        return recycle(self.layers, chosen, draw, {"usage": usage})


def _observe(params: Any, wiring: Wiring, activations: Any, usage: Any, options: _Options) -> tuple[_Replace, Any, Any]:
    """The rule for this step, with the usage brought up to date; whether it is due; and the silent shares."""
    layers = find_layers(params, wiring)
    shapes = {name: jnp.shape(each[0]) for name, each in usage.items()} if isinstance(usage, Mapping) else None
    if shapes != {layer.name: (layer.units,) for layer in layers}:
        raise ValueError("`usage` does not fit these layers. Start it with `initial_usage(params, wiring)`.")
    flat = jax.tree.leaves(params)
    outgoing = {layer.name: [flat[leaf.position] for leaf, _ in layer.outgoing] for layer in layers}
    usage, due, silent = _age(layers, outgoing, pick_activations(layers, activations), dict(usage), options)
    return _Replace(layers, usage, options), due, silent


@functools.partial(jax.jit, static_argnums=0)
def _age(layers: tuple[Layer, ...], outgoing: Any, activations: ByLayer, usage: Any, options: _Options) -> Any:
    def magnitude(layer: Layer, kernels: list[jax.Array]) -> jax.Array:
        views = [w.reshape(-1, layer.units, piece.run) for w, piece in zip(kernels, layer.outgoing, strict=True)]
        total = sum(jnp.abs(view).sum(2, dtype=jnp.float32).sum(0) for view in views)
        return jnp.asarray(total) * (layer.units / sum(w.size for w in kernels))

    outgoing, activations = jax.lax.stop_gradient((outgoing, activations))
    weights = automatic(lambda given: {layer.name: magnitude(layer, given[layer.name]) for layer in layers}, outgoing)
    means, older = activity(layers, activations), {}
    for name, (utility, age, owed) in usage.items():
        age = jnp.minimum(age, INT32_MAX - 1) + 1
        running = options.decay * utility + (1 - options.decay) * means[name] * weights[name]
        utility = jnp.where(jnp.isfinite(running), running, utility)  # One overflow must not last for ever.
        owed += options.replacement_rate * jnp.sum(age > options.maturity, dtype=jnp.float32)
        older[name] = Usage(utility.astype(jnp.float32), age, owed.astype(jnp.float32))
    return older, jnp.stack([each.owed for each in older.values()]).max() >= 1, shares(dormant(means, 0))
