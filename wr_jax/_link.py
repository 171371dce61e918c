"""Turns a rule into the last link of an optax chain."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from wr_jax import _watch
from wr_jax._arguments import as_key, check_counter
from wr_jax._branch import when
from wr_jax._clock import Clock, make_clock
from wr_jax._draw import rate_of, rehearse, wide
from wr_jax._initializers import is_weight
from wr_jax._neighbours import Place, find_place
from wr_jax._plan import Plan
from wr_jax._rule import Draw, Outcome, Rule, gated
from wr_jax._settings import Values

# A pytree that runs with a reset, inside its branch: `(masks, carry) -> carry`.
OnReset = Callable[[Sequence[Any], Any], Any]


class WeightsResetState(NamedTuple):
    """The state of `weights_reset`.

    Attributes:
        epoch: The number of completed epochs.
        step: The number of updates done in the current epoch.
        rng: The key, as raw words, which every checkpoint format can hold.
        stored: The selected arrays of `from_params`. Kept here, they are arguments of a jitted step and not
            constants in it.
        watch: What `check` remembers from one update to the next.
    """

    epoch: jax.Array
    step: jax.Array
    rng: jax.Array
    stored: Any
    watch: _watch.Watch


class Turn(NamedTuple):
    """A method's part in one update: its rule, the state, and whether it is due, if the clock does not say."""

    rule: Rule
    state: Any
    due: Any = None


class Method(NamedTuple):
    """What tells one link from another.

    Attributes:
        plan: As `Settings.plan`.
        turn: From `params`, the state and the keywords of `update`.
        extend: From `params` and a new `WeightsResetState`, to a state that may have more fields after those.
        idle_is_frozen: Whether `check` takes a selected leaf that was never updated for a frozen one.
    """

    plan: Callable[[Any], tuple[Plan, Values, list[Any]]]
    turn: Callable[[Any, Any, dict[str, Any]], Turn]
    extend: Callable[[Any, WeightsResetState], Any] = lambda params, state: state
    idle_is_frozen: bool = True


def always(rule: Callable[..., Outcome], *arrays: Any) -> Callable[[Any, Any, Any], Turn]:
    """The `turn` of a method that needs nothing from an update."""
    bound = jax.tree_util.Partial(rule, *arrays)
    return lambda params, state, extra: Turn(bound, state)


def needed(extra: dict[str, Any], keyword: str, meaning: str, method: str) -> Any:
    """A keyword of `update` that a link cannot do without."""
    if extra.get(keyword) is None:
        raise ValueError(
            f"`{method}` needs `{keyword}`, {meaning}: call `tx.update(grads, opt_state, params, {keyword}=...)`. "
            "A Flax `TrainState` does not pass it on, so call `state.tx.update` yourself."
        )
    return extra[keyword]


def link_clock(steps_per_epoch: Any, every: Any, stop_epoch: Any) -> Clock:
    """Checks the timing arguments of a link."""
    clock = make_clock(steps_per_epoch, every, stop_epoch)
    if clock.steps_per_epoch == clock.every == 1:
        raise ValueError(
            "`steps_per_epoch` and `every` are both 1, so the reset would replace every update and the weights "
            "could never train. Use a longer period, or a pure form such as `reset_if_due`."
        )
    return clock


def make_link(method: Method, rng: Any, clock: Clock, check: bool) -> optax.GradientTransformationExtraArgs:
    """The transformation. Its `update` is a `Link`, which is how `with_restart` knows it."""
    key = as_key(rng)
    link = Link(method, clock, jnp.copy(jax.random.key_data(key)), jax.random.key_impl(key), check)
    return optax.GradientTransformationExtraArgs(link.init, link)


@dataclasses.dataclass(frozen=True, eq=False)
class Link:
    """A link's `update` function, and all that it needs."""

    method: Method
    clock: Clock
    words: jax.Array
    key_impl: Any
    check: bool

    def init(self, params: Any) -> Any:
        """Checks the settings against `params`. Every array is a copy, so a step may donate the state."""
        # `optax.tree_map_params` passes a tree with no leaves, and needs a prefix of the real state's structure.
        stored, selected = jnp.zeros(()), 0
        if jax.tree.leaves(params):
            plan, values, flat = self.method.plan(params)
            rehearse(plan, values, plan.pick(flat))
            stored, selected = jax.tree.map(jnp.copy, values.stored), len(plan.leaves)
        epoch, step = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
        state = WeightsResetState(epoch, step, jnp.copy(self.words), stored, _watch.start(selected))
        return self.method.extend(params, state)

    def plan(self, params: Any) -> tuple[Plan, Values, list[Any]]:
        """As `Settings.plan`, for the `params` of an `update`."""
        if params is None:
            raise ValueError("A reset needs `params`: call `tx.update(grads, opt_state, params)`.")
        return self.method.plan(params)

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return self.update(updates, state, params, extra)[:2]

    def update(
        self,
        updates: Any,
        state: Any,
        params: Any,
        extra: dict[str, Any],
        on_reset: OnReset | None = None,
        carry: Any = None,
    ) -> tuple[Any, Any, Any]:
        """One update. A reset also passes `carry` through `on_reset`."""
        plan, values, flat = self.plan(params)
        told = None
        if self.clock.steps_per_epoch is None:
            told = needed(extra, "epoch", "the number of completed epochs", "steps_per_epoch=None")
            check_counter("epoch", told)
        turn = self.method.turn(params, state, extra)
        place = find_place(plan, state, counts_steps=told is None and turn.due is None, check=self.check)
        flat_updates = plan.treedef.flatten_up_to(updates)
        steps = plan.pick(flat_updates)
        for leaf, step in zip(plan.leaves, steps, strict=True):
            if step is None:
                raise ValueError(_watch.frozen_message(leaf.path))
        selected = {leaf.position for leaf in plan.leaves}
        others = [w for at, w in enumerate(flat) if self.check and at not in selected and is_weight(w)]
        key = None if extra.get("rng") is None else as_key(extra["rng"])
        static = _Static(plan, self.clock, self.key_impl, self.check, place, self.method.idle_is_frozen)
        arrays = values.rates, plan.pick(flat), others, key, told
        steps, new_state, carry = _update(static, steps, turn, on_reset, carry, *arrays)
        return plan.merge(flat_updates, steps), new_state._replace(stored=state.stored), carry


class _Static(NamedTuple):
    plan: Plan
    clock: Clock
    key_impl: Any
    check: bool
    place: Place
    idle_is_frozen: bool


@functools.partial(jax.jit, static_argnums=0)
def _update(
    static: _Static,
    steps: list[Any],
    turn: Turn,
    on_reset: OnReset | None,
    carry: Any,
    rates: tuple[Any, ...],
    old: list[Any],
    others: list[Any],
    key: Any,
    told: Any,
) -> tuple[list[Any], Any, Any]:
    plan, clock, key_impl, check, place, idle_is_frozen = static
    state, timed = turn.state, turn.due is None
    epoch, due, next_epoch, next_step = clock.tick(state.epoch, state.step, told)
    due = due if timed else turn.due
    values = Values(rates, tuple(state.stored))
    widened = 0
    # In bfloat16, `old + (fresh - old)` keeps the rounding error of `old`. So updates are at least float32, and
    # `optax.apply_updates` casts the sum back. Equinox's does not.
    if not place.fixed_dtypes and not _is_equinox(plan.treedef):
        widened = sum(w.dtype != wide(w.dtype) and s.dtype != wide(s.dtype) for w, s in zip(old, steps, strict=True))
        steps = [step.astype(wide(step.dtype)) for step in steps]

    def reset(operands: Any) -> Any:
        steps, watch, notes, carry = operands
        root = jax.random.wrap_key_data(state.rng, impl=key_impl) if key is None else key
        draw = Draw(plan, values, old, jax.random.fold_in(root, epoch), root, epoch)
        masks, new, notes = gated(turn.rule, draw, due, notes)
        jumps = [
            jnp.where(mask, (xi.astype(wide(w.dtype)) - w.astype(wide(w.dtype))).astype(step.dtype), step)
            for mask, xi, w, step in zip(masks, new, old, steps, strict=True)
        ]
        if check:
            watch = _watch.record(watch, due, old, masks, jumps)
        return jumps, watch, notes, on_reset(masks, carry) if on_reset else carry

    def inspect(watch: _watch.Watch) -> _watch.Watch:
        resets = due & jnp.stack([jnp.any(rate_of(leaf, values, epoch) > 0) for leaf in plan.leaves])
        facts = {"widened": widened, "followed": place.followed, "timed": timed, "idle_is_frozen": idle_is_frozen}
        return _watch.inspect(plan, watch, resets, old, others, steps, **facts)

    watch = state.watch
    notes = {name: value for name, value in state._asdict().items() if name not in WeightsResetState._fields}
    if check and plan.leaves:
        # If the reset's own branch read `steps` for this, XLA would copy them on every update.
        watch = when(due | _watch.is_busy(watch, old), inspect, watch)
        # `pending` is False by now. Using it keeps `jit` from dropping the check when only the weights are returned.
        due &= ~watch.pending
    if plan.leaves:
        steps, watch, notes, carry = when(due, reset, (steps, watch, notes, carry))
    return steps, state._replace(epoch=next_epoch, step=next_step, stored=None, watch=watch, **notes), carry


@functools.lru_cache(maxsize=64)
def _is_equinox(treedef: Any) -> bool:
    kind = (treedef.node_data() or (object,))[0]
    return any(base.__module__.startswith("equinox") for base in kind.__mro__) or any(
        map(_is_equinox, treedef.children())
    )
