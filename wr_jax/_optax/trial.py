"""Tries an optimizer on a tiny problem, to learn how its count acts on its moments.

optax keeps decays and options in closures, and one class of state serves optimizers that restart well (`adabelief`)
and optimizers that blow up (`acprop`). So we measure.
"""

import concurrent.futures
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.core import Tracer

from wr_jax._draw.program import Program, trace
from wr_jax._optax.debias import update_by_age
from wr_jax._optax.history import Moment, find_moments
from wr_jax._optax.state import RestartState
from wr_jax._select.paths import by_path, is_weight, with_leaves
from wr_jax._select.plan import Plan

_LIMIT = 1.2  # Of a restarted step over a new optimizer's.
_RESTART_AT, _STEPS = 5000, 12
_RUN = jax.jit(Program.__call__)


def measure_decays(optimizer: Any, plan: Plan, params: Any, state: Any) -> Callable[[Any], dict[str, Any]]:
    """A function from the optimizer's state to the `decays` of `update_by_age`.

    It takes the state because `inject_hyperparams` keeps decays there, where they may change.

    Raises:
        ValueError: If restarted steps would still be too long.
    """
    sizes = plan.by_path([np.prod(leaf.shape) for leaf in plan.leaves])
    if not (moments := [moment for moment in find_moments(state, sizes) if moment.counter is not None]):
        return lambda state: {}
    # One leaf stands for all those of a state, so the rest are never compiled.
    samples = {moment.record: moment.path for moment in sorted(moments, key=lambda moment: sizes[moment.path])}
    moments = [moment for moment in moments if samples[moment.record] == moment.path]
    shapes, treedef = jax.eval_shape(lambda: params), jax.tree.structure(state)

    def problem(tiny: bool) -> tuple[Any, Any, Any, list[Moment]]:
        weights = jax.tree.map(lambda w: _like(w, 1, tiny), shapes)
        if jax.tree.structure(fresh := optimizer.init(weights)) != treedef and tiny:
            raise ValueError("The optimizer treats tiny weights in another way.")
        return optimizer, weights, fresh, moments

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        try:
            tiny, program = True, trace(lambda: _try(*problem(tiny=True)))
        except Exception:  # A mask may go by size or by dtype, and a closure may hold arrays of the real shapes.
            tiny, program = False, trace(lambda: _try(*problem(tiny=False)))
    # A new thread is outside any `jit` or mesh that we are called in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        is_debiased, excess = pool.submit(_run_now, program, jax.config.read("jax_enable_x64")).result()
    if excess > _LIMIT:
        raise ValueError(
            f"The optimizer cannot be restarted: in a trial, restarted weights stepped {excess:.3g} times as far as "
            "under a new one. Its first steps are a special case, as in `radam` and `acprop`. Use another optimizer, "
            "or `optax.chain(optimizer, reset)`, which leaves its state as it is."
        )

    @jax.jit
    def decays(scalars: dict[int, Any]) -> dict[str, Any]:
        _, weights, fresh, _ = problem(tiny)
        found = _decays(optimizer, weights, with_leaves(fresh, scalars), moments)
        return {moment.name: found[at] for at, moment in enumerate(moments) if is_debiased[at]}

    return lambda state: decays({at: x for at, x in enumerate(jax.tree.leaves(state)) if jnp.ndim(x) == 0})


def _run_now(program: Program, x64: bool) -> Any:
    """Traced hyperparameters have no values yet. Any will do to see how an optimizer works."""
    with jax.enable_x64(x64), jax.transfer_guard("allow"), jax.debug_nans(False):
        consts = [_like(x, 0.9) if isinstance(x, Tracer) else x for x in program.consts]
        return jax.device_get(_RUN(Program(program.code, consts)))


def _like(array: Any, value: float, tiny: bool = False) -> jax.Array:
    shape, dtype = [min(n, 4) if tiny else n for n in array.shape], array.dtype
    return jnp.full(shape, value, jnp.float32 if tiny else dtype) if is_weight(array) else jnp.zeros(shape, dtype)


@jax.numpy_dtype_promotion("standard")
def _update(optimizer: Any, weights: Any, step: Any, state: Any) -> Any:
    grads = jax.tree.map(lambda w: 0.1 + 0.05 * jnp.cos(jnp.arange(w.size).reshape(w.shape) + 2.0 * step), weights)
    # `reduce_on_plateau` needs a loss, and any will do.
    return optimizer.update(optax.tree.cast_like(grads, weights), state, weights, value=jnp.float32(1))


def _filled(state: Any, moments: list[Moment], count: Any, values: Any = ()) -> Any:
    """`state` with the counts of `moments` at `count`, and the first of the moments at `values`."""
    new = {x.counter or 0: count for x in moments} | {x.position: v for x, v in zip(moments, values, strict=False)}
    return with_leaves(state, {at: jnp.full_like(jax.tree.leaves(state)[at], value) for at, value in new.items()})


def _decays(optimizer: Any, weights: Any, state: Any, moments: list[Moment]) -> jax.Array:
    """The slope of each new moment in its old value."""

    def next_moments(old: jax.Array) -> jax.Array:
        new = jax.tree.leaves(_update(optimizer, weights, 0, _filled(state, moments, 1, old))[1])
        return jnp.stack([jnp.real(new[moment.position]).ravel()[0].astype(jnp.float32) for moment in moments])

    gains, slope = jax.linearize(next_moments, jnp.zeros(len(moments), jnp.float32))
    slopes = jnp.stack([slope(row)[at] for at, row in enumerate(np.eye(len(moments), dtype="f4"))])
    # Yogi's second moment does not decay, but is debiased as if it did. Its gain shows that decay, given the gradient.
    gradients = jnp.roll(gains, 1) / (1 - jnp.roll(slopes, 1))
    decays = jnp.where(slopes < 1, slopes, 1 - gains / jnp.where(slopes < 1, 1, gradients) ** 2)
    # Which of adafactor's three moments are in use depends on the shape.
    siblings = np.array([[a is b or (a.factored and a.record == b.record) for a in moments] for b in moments])
    return jnp.nan_to_num(jnp.where(siblings, decays[None], 0).max(1))


def _try(optimizer: Any, weights: Any, fresh: Any, moments: list[Moment]) -> list[Any]:
    """Whether the count acts on each moment, and the longest restarted step over a new optimizer's."""
    decays = _decays(optimizer, weights, fresh, moments)

    def steps(count: jax.Array, is_debiased: jax.Array) -> jax.Array:
        born = {x.path: dict.fromkeys([moment.age_name for moment in moments], count) for x in moments}
        chosen = {moment.name: jnp.where(is_debiased[at], decays[at], 0) for at, moment in enumerate(moments)}

        def step(state: Any, number: jax.Array) -> Any:
            update = partial(_update, optimizer, weights, number)
            updates, state = update_by_age(update, RestartState(state, (), {}, born), chosen)
            return state, jnp.concatenate([jnp.real(by_path(updates)[path]).ravel().astype("f4") for path in born])

        return jax.lax.scan(step, _filled(fresh, moments, count), jnp.arange(_STEPS))[1]

    # Debiasing can be switched off, as in `ema(debias=False)`. Try each choice, and keep the one most like the first
    # run, which is a new optimizer.
    kinds = [moment.factored or moment.kind for moment in moments]
    options = itertools.product([True, False], repeat=len(set(kinds)))
    choices = jnp.array([[dict(zip(dict.fromkeys(kinds), each, strict=True))[k] for k in kinds] for each in options])
    runs = jax.vmap(steps)(jnp.array([0] + [_RESTART_AT] * len(choices), "i4"), jnp.concatenate([choices[:1], choices]))
    lengths = jnp.linalg.norm(runs, axis=2)
    errors = jnp.nansum(jnp.linalg.norm(runs[1:] - runs[:1], axis=2) / lengths[:1], axis=1)
    best = jnp.argmax(errors <= errors.min() + 1e-3)
    return [choices[best], jnp.nanmax(lengths[1 + best] / lengths[0])]
