"""A rule as an optax transformation: `weights_reset`, and the class that the other methods share with it."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax

from wr_jax._arguments import as_key, check_counter
from wr_jax._draw.values import at_least_float32
from wr_jax._optax.frozen import track_movement
from wr_jax._optax.placement import check_placement
from wr_jax._optax.restart import restart
from wr_jax._optax.state import WeightsResetState
from wr_jax._reset import Rule, redraw, replace
from wr_jax._select.paths import is_weight, with_leaves
from wr_jax._settings import Initializers, Rates, Settings
from wr_jax._sharding import allow_transfers, with_auto_axes
from wr_jax._timing import Clock, make_clock, when

_tick = jax.jit(Clock.tick, static_argnums=0)


def weights_reset(
    rates: Rates,
    initializers: Initializers,
    *,
    rng: chex.PRNGKey,
    steps_per_epoch: int | None,
    every: int = 1,
    stop_epoch: int | None = None,
    check: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Weights Reset for `optax.chain`. Put it last.

    In the first update after `e` completed epochs, a replaced weight gets `fresh - old` in place of its
    update, with the mask and values of `reset(params, jax.random.fold_in(rng, e), ...)`. So evaluation and
    checkpoints at the end of an epoch see trained weights.

    `update` needs `params`, and takes two optional keywords: `epoch` (see `steps_per_epoch`), and `rng`,
    which overrides the stored key. Under `vmap` over seeds, pass each seed's key that way.

    Args:
        rates: As for `reset`. A rate may also be an optax schedule of `e`.
        initializers: As for `reset`.
        rng: The key of all the resets.
        steps_per_epoch: The number of calls of `update` in an epoch. With None, each call takes the number
            of completed epochs as `epoch=`, and a reset can follow each change.
        every: The number of epochs from one reset to the next.
        stop_epoch: No reset happens once this many epochs are complete.
        check: Whether to refuse, while tracing, a place in the chain that would spoil the reset, and to leave
            frozen leaves alone.

    Returns:
        A transformation whose state is a `WeightsResetState`.

    Examples:
        >>> reset = weights_reset(1.0, jax.nn.initializers.zeros, rng=jax.random.key(0), steps_per_epoch=2)
        >>> tx, params = optax.chain(optax.sgd(1.0), reset), jnp.ones(1)
        >>> state = tx.init(params)
        >>> for _ in range(4):
        ...     updates, state = tx.update(-jnp.ones(1), state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(params, state[1].epoch)
        [2.] 0
        [3.] 1
        [0.] 1
        [1.] 2
    """
    settings, clock = Settings(rates, initializers, scheduled=True), make_clock(steps_per_epoch, every, stop_epoch)
    if clock.steps_per_epoch == clock.every == 1 and 1 in [rate for _, rate in settings.rates if type(rate) is float]:
        raise ValueError(
            "`steps_per_epoch`, `every` and a rate are all 1, so those weights would be redrawn after every update "
            "and could never train. Use a longer period or a lower rate."
        )
    return Transformation(redraw, settings, clock, rng, check).as_optax()


@dataclasses.dataclass(eq=False)
class Transformation:
    """A rule, applied when it is due to the weights as they will be after an update.

    Attributes:
        inputs: From `params` and the keywords of `update`, to the keywords of the rule. `rng` is always among them.
        first_state: From `params`, to the rule's first state.
        measure: From the updated `params` and those keywords, to others in their place. It runs only when due.
        observe: From `params` before and after each update, the rule's state and those keywords, to its state.
        is_due: For a method that has no period: from the rule's state, to whether it acts.
        restarts: From the masks by path and the rule's state, to the masks of the weights whose optimizer starts
            again under `with_restart`. None if it never does.
    """

    rule: Rule
    settings: Settings
    clock: Clock
    rng: Any
    check: bool
    inputs: Callable[[Any, Mapping[str, Any]], dict[str, Any]] = lambda params, extra: {}
    first_state: Callable[[Any], Any] = lambda params: None
    measure: Callable[..., dict[str, Any]] | None = None
    observe: Callable[..., Any] | None = None
    is_due: Callable[[Any], Any] | None = None
    restarts: Callable[[dict[str, Any], Any], dict[str, Any]] | None = lambda masks, state: masks

    @allow_transfers
    def as_optax(self) -> optax.GradientTransformationExtraArgs:
        """Its `update` is this object, which is how `with_restart` knows it."""
        self.rng = jnp.copy(as_key(self.rng))  # The caller may donate the original.
        return optax.GradientTransformationExtraArgs(self.init, self)

    @allow_transfers
    def init(self, params: Any) -> WeightsResetState:
        """Checks the settings against `params`. Every array is a copy, so a step may donate the state."""
        if not jax.tree.leaves(params):  # `optax.tree_map_params` needs a prefix of the real state's structure.
            return WeightsResetState(*[jnp.zeros(())] * len(WeightsResetState._fields))
        plan, flat = self.settings.plan(params)
        self.settings.validate(plan, plan.pick(flat))
        counts = [jnp.zeros((), jnp.int32) for _ in range(4)]
        replaced = {leaf.path: jnp.zeros((), jnp.float32) for leaf in plan.leaves}
        copies = jax.tree.map(jnp.copy, (jax.random.key_data(self.rng), tuple(self.settings.stored(plan))))
        movement = [jnp.zeros(len(plan.leaves) + 1, dtype) for dtype in (jnp.uint32, bool)]
        return WeightsResetState._make([*counts, replaced, self.first_state(params), *copies, *movement])

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return self.update(updates, state, params, extra)[:2]

    @allow_transfers
    def update(self, updates: Any, state: Any, params: Any, extra: dict[str, Any], optimizer: Any = None) -> Any:
        """The new updates and state, and the `optimizer` state with the replaced weights restarted."""
        if params is None:
            raise ValueError("A reset needs `params`: call `tx.update(grads, opt_state, params)`.")
        plan, flat = self.settings.plan(params)
        epoch = None
        if self.clock.steps_per_epoch is None:
            check_counter("epoch", epoch := needed(extra, "epoch", "the completed epochs", "steps_per_epoch=None"))
        if self.check:
            check_placement(plan, counts_steps=epoch is None and self.is_due is None)
        epoch, due, (next_epoch, step, offset) = _tick(self.clock, state.epoch, state.step, state.epoch_offset, epoch)
        state = state._replace(epoch=next_epoch, step=step, epoch_offset=offset)
        if (root := extra.get("rng")) is None:
            root = jax.random.wrap_key_data(state.rng, impl=jax.random.key_impl(self.rng))
        inputs = self.inputs(params, extra | {"rng": (root := as_key(root))})

        flat_updates = plan.treedef.flatten_up_to(updates)
        weights, given = plan.pick(flat), plan.pick(flat_updates)
        # Equinox gives a frozen leaf no update at all.
        steps = [jnp.zeros_like(w) if u is None else u for w, u in zip(weights, given, strict=True)]
        trainable = [u is not None for u in given]

        def updated_params() -> Any:
            moving = [at for at, u in enumerate(flat_updates) if u is not None and is_weight(flat[at])]
            arrays = _updated([flat[at] for at in moving], [flat_updates[at] for at in moving])
            return with_leaves(params, dict(zip(moving, arrays, strict=True)))

        if self.observe:
            state = state._replace(method=self.observe(params, updated_params(), state.method, **inputs))
        if self.is_due:
            due = self.is_due(state.method)
        if self.check:
            others = list(filter(is_weight, jax.tree.leaves(plan.merge(flat, [None] * len(weights)))))
            checksums, moved = track_movement(state.checksums, state.moved, due, weights, steps, others)
            state = state._replace(checksums=checksums, moved=moved)

        def reset(carry: Any) -> Any:
            steps, state, optimizer = carry
            selection = self.settings.select(plan, weights, epoch, state.stored)
            may_change = jnp.array(trainable, bool) & (state.moved[:-1] | ~state.moved.any() | (not self.check))
            selection = dataclasses.replace(selection, trainable=may_change)
            key, updated = jax.random.fold_in(root, epoch), _updated(weights, steps)
            keywords = self.measure(updated_params(), **inputs) if self.measure else inputs
            after, masks, method = replace(self.rule, True, selection, updated, key, state.method, keywords)
            steps, shares = _to_updates(weights, steps, after, masks)
            state = state._replace(resets=state.resets + 1, replaced=plan.by_path(shares), method=method)
            if optimizer and masks and self.restarts:
                optimizer = restart(optimizer, self.restarts(plan.by_path(masks), method))
            return steps, state, optimizer

        steps, state, optimizer = when(due, reset, (steps, state, optimizer))
        steps = [step if kept else None for step, kept in zip(steps, trainable, strict=True)]
        return plan.merge(flat_updates, steps), state, optimizer


def needed(extra: Mapping[str, Any], keyword: str, meaning: str, method: str) -> Any:
    """A keyword of `update` that a transformation cannot do without."""
    if extra.get(keyword) is None:
        raise ValueError(
            f"`{method}` needs `{keyword}`, {meaning}: call `tx.update(grads, opt_state, params, {keyword}=...)`. "
            "A Flax `TrainState` does not pass it on, so call `state.tx.update` yourself."
        )
    return extra[keyword]


@jax.jit
def _updated(weights: list[Any], steps: list[Any]) -> list[Any]:
    return [(_widen(w, w) + _widen(u, w)).astype(w.dtype) for w, u in zip(weights, steps, strict=True)]


@jax.jit
def _to_updates(weights: list[Any], steps: list[Any], after: list[Any], masks: list[Any]) -> tuple[Any, Any]:
    """The updates that take the replaced weights to their new values, and each leaf's share of those."""
    columns = zip(weights, steps, after, masks, strict=True)
    steps = [jnp.where(m, (_widen(new, w) - _widen(w, w)).astype(u.dtype), u) for w, u, new, m in columns]
    return steps, with_auto_axes(lambda masks: [*map(_share, masks)], masks)


def _share(mask: jax.Array) -> jax.Array:
    """The mean of a mask. On a CPU, XLA stores whatever it sums, unless the sum has at most 32 terms."""
    shape = mask.shape or (1,)
    terms, axis = max((math.gcd(length, 32), axis) for axis, length in enumerate(shape))
    counts = mask.reshape(*shape[:axis], shape[axis] // terms, terms, *shape[axis + 1 :]).sum(axis + 1, jnp.uint8)
    return counts.sum(dtype=jnp.float32) / float(mask.size or 1)


def _widen(array: jax.Array, weight: jax.Array) -> jax.Array:
    return array.astype(at_least_float32(weight.dtype))
