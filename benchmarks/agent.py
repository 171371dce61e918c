"""A step as small as those of reinforcement learning, where a transformation has nothing to hide behind."""

import itertools
import time

import jax
import jax.numpy as jnp
import optax

import wr_jax as wr
from benchmarks.resets import JAX_HE, KEY, by_hand
from benchmarks.timing import Row, looped, race, warm_together

NEVER, HE, ADAM = 10**6, wr.he_normal(), optax.adam(3e-4)
BATCH = jax.random.normal(KEY, (256, 64))


def init(key):
    shapes = list(itertools.pairwise((64, 256, 256, 8)))
    return [{"w": JAX_HE(jax.random.fold_in(key, n), x), "b": jnp.zeros(x[1])} for n, x in enumerate(shapes)]


def predict(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def step_with(tx, before=lambda params, count: params):
    def step(carry, x):
        params, state, count = carry
        params = before(params, count)
        grads = jax.grad(lambda params: jnp.mean((predict(params, x) - x[:, :8]) ** 2))(params)
        updates, state = tx.update(grads, state, params, inputs=(x,))
        return optax.apply_updates(params, updates), state, count + 1

    return step


def first(tx, key=KEY):
    return (params := init(key)), tx.init(params), jnp.int32(0)


def stepper(tx, transform, calls):
    step = step_with(tx)
    if transform == "vmap":
        carry = jax.vmap(lambda key: first(tx, key))(jax.random.split(KEY, 16))
        return looped(jax.jit(jax.vmap(step, (0, None)), donate_argnums=0), carry, BATCH, calls=calls)
    if transform == "jit":
        return looped(jax.jit(step, donate_argnums=0), first(tx), BATCH, calls=calls)
    scan = jax.jit(lambda carry, xs: jax.lax.scan(lambda c, x: (step(c, x), None), carry, xs)[0], donate_argnums=0)
    return looped(scan, first(tx), jnp.stack([BATCH] * calls))


def compiling(tx, **options):
    jax.clear_caches()
    carry, start = first(tx), time.perf_counter()
    jax.jit(step_with(tx, **options), donate_argnums=0).lower(carry, BATCH).compile()
    return time.perf_counter() - start


def agent():
    """A 64-256-256-8 MLP with Adam and batches of 256."""
    units, timed = wr.find_units(predict, init(KEY), BATCH), {"rng": KEY, "steps_per_epoch": NEVER}
    reset = wr.weights_reset(0.5, HE, **timed)
    chained = {"`weights_reset`": (optax.chain(ADAM, reset), 1.02)}
    restarted = {
        "`weights_reset` and a restart": (wr.with_restart(ADAM, reset), 1.03),
        "`redo` and a restart": (wr.with_restart(ADAM, wr.methods.redo(units, HE, **timed)), 1.03),
        "`regrama` and a restart": (wr.with_restart(ADAM, wr.methods.regrama(units, HE, **timed)), 1.03),
        "`continual_backprop` and a restart": (
            wr.with_restart(ADAM, wr.methods.continual_backprop(units, HE, rng=KEY)),
            1.1,
        ),
    }
    for transform, forms, calls in (
        ("jit", chained | restarted, 40),
        ("scan", chained | restarted, 40),
        ("vmap", chained, 4),
    ):
        optimizers = [ADAM, *(tx for tx, _ in forms.values())]
        plain, *times = race(*warm_together(*(stepper(tx, transform, calls) for tx in optimizers)), rounds=41)
        for (name, (_, cost)), each in zip(forms.items(), times, strict=True):
            work = f"A small step under `{transform}`, with {name}"
            yield Row(work, "the step without", each / calls, plain / calls, cost=cost)

    def reset_by_hand(params, count):
        key = jax.random.fold_in(KEY, count)
        return jax.lax.cond((count > 0) & (count % NEVER == 0), lambda x: by_hand(x, key, 0.5), lambda x: x, params)

    sides = [(compiling(optax.chain(ADAM, reset)), compiling(ADAM, before=reset_by_hand)) for _ in range(3)]
    yield Row(
        "Compiling the small step with `weights_reset`",
        "`cond` and `where`",
        *map(min, zip(*sides, strict=True)),
        speedup=2,
    )
