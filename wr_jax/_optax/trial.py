"""Tries an optimizer on a tiny problem, to learn how its count acts on its moments.

optax keeps decays and options in closures, and one class of state serves optimizers that restart well (`adabelief`)
and optimizers that blow up (`acprop`). So we measure.
"""

import concurrent.futures
import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from wr_jax._draw.program import Program, trace
from wr_jax._optax.debias import update_by_age
from wr_jax._optax.history import Moment, find_moments
from wr_jax._optax.state import RestartState
from wr_jax._select.paths import by_path, with_leaves
from wr_jax._select.plan import Plan

_LIMIT = 1.2  # Of a restarted step over a new optimizer's.
_RESTART_AT, _STEPS = 5000, 12
_RUN = jax.jit(Program.__call__)


def find_decays(optimizer: Any, plan: Plan, params: Any, state: Any) -> dict[str, Any]:
    """The `decays` of `update_by_age`. Raises if restarted steps would still be too long."""
    paths = {leaf.path for leaf in plan.leaves}
    moments = [moment for moment in find_moments(state, paths) if moment.counter is not None]
    if not moments:
        return {}
    # One leaf stands for all those of a state, so the rest are never compiled.
    sizes = plan.by_path([np.prod(leaf.shape) for leaf in plan.leaves])
    samples = {moment.record: moment.path for moment in sorted(moments, key=lambda moment: sizes[moment.path])}
    names = list(dict.fromkeys(moment.name for moment in moments))

    def run(tiny: bool) -> list[Any]:
        weights = jax.tree.map(lambda w: _like(w, 1, tiny), params)
        fresh = optimizer.init(weights)
        if tiny:
            jax.tree.map(lambda *_: None, fresh, state)  # Raises if their structures differ.
        found = [x for x in find_moments(fresh, paths) if x.counter is not None and samples[x.record] == x.path]
        return _try(optimizer, weights, fresh, found)

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.numpy_dtype_promotion("standard"):
        try:
            program = trace(lambda: run(tiny=True))
        except Exception:  # A mask may go by size or by dtype, and a closure may hold arrays of the real shapes.
            program = trace(lambda: run(tiny=False))
    # A new thread is outside any `jit` or mesh that we are called in.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        decays, is_debiased, excess = pool.submit(_run_now, program, jax.config.read("jax_enable_x64")).result()
    if excess > _LIMIT:
        raise ValueError(
            f"The optimizer cannot be restarted: in a trial, restarted weights stepped {excess:.3g} times as far as "
            "under a new one. Its first steps are a special case, as in `radam` and `acprop`. Use another optimizer, "
            "or `optax.chain(optimizer, reset)`, which leaves its state as it is."
        )
    if _is_traced(program) and _is_traced(decays_alone := trace(lambda: program()[:1])):
        (decays,) = decays_alone()
    return {name: decays[at] for at, name in enumerate(names) if is_debiased[at]}


def _is_traced(program: Program) -> bool:
    return any(isinstance(const, Tracer) for const in program.consts)


def _run_now(program: Program, x64: bool) -> Any:
    """Traced hyperparameters have no values yet. Any will do to see how an optimizer works."""
    with jax.enable_x64(x64), jax.transfer_guard("allow"), jax.debug_nans(False):
        consts = [_like(x, 0.9) if isinstance(x, Tracer) else x for x in program.consts]
        return jax.device_get(_RUN(Program(program.code, consts)))


def _like(array: Any, value: float, tiny: bool = False) -> jax.Array:
    shape, dtype = [min(n, 4) if tiny else n for n in jnp.shape(array)], jnp.result_type(array)
    is_float = jnp.issubdtype(dtype, jnp.inexact)
    return jnp.full(shape, value, jnp.float32 if tiny else dtype) if is_float else jnp.zeros(shape, dtype)


def _try(optimizer: Any, weights: Any, fresh: Any, moments: list[Moment]) -> list[Any]:
    """Each moment's decay; whether the count acts on it; and the longest restarted step over a new optimizer's."""
    flat = jax.tree.leaves(fresh)

    def at_count(count: Any, values: Any = ()) -> Any:
        arrays = {moment.counter or 0: count for moment in moments} | dict(values)
        return with_leaves(fresh, {at: jnp.full_like(flat[at], value) for at, value in arrays.items()})

    def update(step: Any, state: Any) -> Any:
        def gradient(w: Any) -> Any:
            return (0.1 + 0.05 * jnp.cos(jnp.arange(w.size).reshape(w.shape) + 2.0 * step)).astype(w.dtype)

        # `reduce_on_plateau` needs a loss, and any will do.
        return optimizer.update(jax.tree.map(gradient, weights), state, weights, value=jnp.float32(1))

    def next_moments(old: jax.Array) -> jax.Array:
        new = jax.tree.leaves(update(0, at_count(1, {x.position: old[at] for at, x in enumerate(moments)}))[1])
        return jnp.stack([jnp.real(new[moment.position]).ravel()[0] for moment in moments]).astype(jnp.float32)

    zeros = jnp.zeros(len(moments), jnp.float32)
    gains, slopes = next_moments(zeros), jnp.diag(jax.jacfwd(next_moments)(zeros))
    # Yogi's second moment does not decay, but is debiased as if it did. Its gain shows that decay, given the gradient.
    decays = jnp.where(slopes < 1, slopes, 1 - gains / (jnp.roll(gains, 1) / (1 - jnp.roll(slopes, 1))) ** 2)
    # Which of adafactor's three moments are in use depends on the shape.
    siblings = np.array([[a is b or (a.factored and a.record == b.record) for a in moments] for b in moments])
    decays = jnp.nan_to_num(jnp.where(siblings, decays[None], 0).max(1))

    def steps(count: jax.Array, is_debiased: jax.Array) -> jax.Array:
        born: Any = {moment.path: {} for moment in moments}
        for moment in moments:
            born[moment.path][moment.age_name] = jnp.full(flat[moment.position].shape, count)
        chosen = {moment.name: jnp.where(is_debiased[at], decays[at], 0) for at, moment in enumerate(moments)}

        def step(state: Any, number: jax.Array) -> Any:
            updates, state = update_by_age(partial(update, number), RestartState(state, (), {}, born), chosen)
            return state, jnp.concatenate([jnp.real(by_path(updates)[path]).ravel().astype("f4") for path in born])

        return jax.lax.scan(step, at_count(count), jnp.arange(_STEPS))[1]

    # Debiasing can be switched off, as in `ema(debias=False)`. Try each choice, and keep the one most like the first
    # run, which is a new optimizer.
    kinds = [moment.factored or moment.kind for moment in moments]
    options = itertools.product([True, False], repeat=len(set(kinds)))
    choices = jnp.array([[dict(zip(dict.fromkeys(kinds), each, strict=True))[k] for k in kinds] for each in options])
    runs = jax.vmap(steps)(jnp.array([0] + [_RESTART_AT] * len(choices), "i4"), jnp.concatenate([choices[:1], choices]))
    lengths = jnp.linalg.norm(runs, axis=2)
    errors = jnp.nansum(jnp.linalg.norm(runs[1:] - runs[:1], axis=2) / lengths[:1], axis=1)
    best = jnp.argmax(errors <= errors.min() + 1e-3)
    return [decays, choices[best] & (decays > 0), jnp.nanmax(lengths[1 + best] / lengths[0])]
