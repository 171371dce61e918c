"""An optimizer whose weights can be restarted, by hand or by the resets that follow it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from wr_jax._optax.debias import update_by_age
from wr_jax._optax.history import find_moments, refuse_unknown
from wr_jax._optax.placement import refuse_hostile
from wr_jax._optax.state import RestartState
from wr_jax._optax.transformation import Transformation
from wr_jax._optax.trial import measure_decays
from wr_jax._select.paths import WHOLE_TREE, assign, paths_of
from wr_jax._select.plan import Plan
from wr_jax._settings import NO_INITIALIZERS, Settings
from wr_jax._sharding import allow_transfers


def restartable(
    optimizer: optax.GradientTransformation, layers: str | Sequence[str] | None = None
) -> optax.GradientTransformationExtraArgs:
    """The same optimizer, with the same updates, whose weights can be restarted with `restart`.

    Where the optimizer debiases its moments by a count, as Adam does, this keeps each weight's own age. That takes
    one int32 for each weight.

    Args:
        optimizer: An optax optimizer. `init` refuses one that cannot be restarted.
        layers: Patterns, as in `rates`, for the only leaves that will be restarted. The rest cost nothing.

    Returns:
        A transformation whose state is a `RestartState`.

    Examples:
        >>> tx = restartable(optax.adam(1e-3), layers=["head"])
        >>> list(tx.init({"body": jnp.ones(2), "head": jnp.ones(2)}).born)
        ['head']
    """
    return _extended(optimizer, [WHOLE_TREE] if layers is None else [layers] if isinstance(layers, str) else layers, [])


def with_restart(
    optimizer: optax.GradientTransformation, *resets: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Like `optax.chain(optimizer, *resets)`, but replaced weights go on as under a new optimizer.

    It is `restartable(optimizer)` for the selected leaves, with a `restart` of the weights that each reset replaces.
    The resets also get the gradient, as `grad=`.

    Args:
        optimizer: An optax optimizer. `init` refuses one that cannot be restarted.
        *resets: Transformations from `weights_reset` or `wr.methods`, which act in this order.

    Returns:
        A transformation whose state is a `RestartState`.

    Examples:
        >>> import jax
        >>> from wr_jax import he_normal, weights_reset
        >>> reset = weights_reset(0.5, he_normal(), rng=jax.random.key(0), steps_per_epoch=96)
        >>> state = with_restart(optax.adam(1e-3), reset).init(jax.numpy.ones((4, 4)))
        >>> print(state.link_state.epoch)
        0
    """
    ours = [getattr(reset, "update", None) for reset in resets]
    if not ours or not all(isinstance(reset, Transformation) for reset in ours):
        raise TypeError("`resets` must come from `wr.weights_reset` or `wr.methods`. The order is (optimizer, resets).")
    return _extended(optimizer, [], ours)


def _extended(optimizer: Any, layers: Sequence[str], resets: list[Any]) -> optax.GradientTransformationExtraArgs:
    if isinstance(inner := optimizer.update, _Restartable):  # A weight has one age, whatever restarted it.
        optimizer, layers, resets = inner.optimizer, [*inner.layers, *layers], [*inner.resets, *resets]
    update = _Restartable(optax.with_extra_args_support(optimizer), list(layers), resets)
    return optax.GradientTransformationExtraArgs(update.init, update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Restartable:
    """An `update`. The leaves that can restart are those of `layers` and those that `resets` select."""

    optimizer: Any
    layers: list[str]
    resets: list[Transformation]
    _measured: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @allow_transfers
    def init(self, params: Any) -> RestartState:
        inner, states = self.optimizer.init(params), [reset.init(params) for reset in self.resets]
        if not jax.tree.leaves(params):  # `optax.tree_map_params` needs a prefix of the real state's structure.
            return RestartState(inner, None, jnp.zeros(()), jnp.zeros(())).with_resets(states)
        plan = self._plan(params)
        refuse_hostile(plan, inner)
        refuse_unknown(plan, inner)
        self._decays(params, inner)  # The trial may refuse the optimizer.
        flat, largest, born = jax.tree.leaves(inner), {}, {leaf.path: {} for leaf in plan.leaves}
        for moment in sorted(find_moments(inner, born), key=lambda moment: flat[moment.position].size):
            largest[moment.name] = flat[moment.position]
            if moment.counter is not None:
                born[moment.path][moment.age_name] = jnp.zeros_like(flat[moment.position], jnp.int32)
        initial = {name: jnp.real(array).max(initial=0).astype(jnp.float32) for name, array in largest.items()}
        return RestartState(inner, None, initial, born).with_resets(states)

    @allow_transfers
    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, RestartState]:
        grads, decays = updates, self._decays(updates if params is None else params, state.optimizer_state)
        updates, inner = update_by_age(lambda x: self.optimizer.update(grads, x, params, **extra), state, decays)
        states, state = state.reset_states(), RestartState(inner, None, state.initial, state.born)
        for at, reset in enumerate(self.resets):
            updates, states[at], state = reset.update(updates, states[at], params, {"grad": grads} | extra, state)
        return updates, state.with_resets(states)

    def _plan(self, params: Any) -> Plan:
        assign("layers", self.layers, paths_of(params))
        plans = [reset.settings.plan(params)[0] for reset in self.resets if reset.restarts]
        selected = [leaf.path or WHOLE_TREE for plan in plans for leaf in plan.leaves]
        return Settings(dict.fromkeys(self.layers + selected, 1.0), NO_INITIALIZERS).plan(params)[0]

    def _decays(self, params: Any, inner: Any) -> dict[str, Any]:
        if (treedef := jax.tree.structure(inner)) not in self._measured:
            self._measured[treedef] = measure_decays(self.optimizer, self._plan(params), params, inner)
        return self._measured[treedef](inner)
