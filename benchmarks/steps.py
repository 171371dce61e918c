"""The paper's training step between resets, with and without each scheduled form."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import wr_jax as wr
from benchmarks.timing import Row, looped, race
from wr_jax.experiments.config import Config
from wr_jax.experiments.model import INITIALIZERS, Network, make_optimizer, training_loss
from wr_jax.experiments.resets import hidden_units
from wr_jax.experiments.steps import initial_params

KEY, RATES, NEVER = jax.random.key(0), {"dense": 1.0, "dense_1": 1.0}, 10**6
PURE, CHAINED, UNCHECKED = "`reset_if_due`", "`weights_reset`", "`weights_reset` and `check=False`"
COMMON, UNITS = {"initializers": INITIALIZERS, "rng": KEY}, hidden_units(Network(100), (32, 32, 3))
TIMED = {**COMMON, "steps_per_epoch": NEVER}
OTHERS = {
    "`with_restart`": lambda tx: wr.with_restart(tx, wr.weights_reset(RATES, **TIMED)),
    "`selective_reinit`": lambda tx: optax.chain(tx, wr.methods.selective_reinit(RATES, **TIMED)),
    "`redo`": lambda tx: optax.chain(tx, wr.methods.redo(UNITS, **TIMED)),
    "`continual_backprop`": lambda tx: optax.chain(tx, wr.methods.continual_backprop(UNITS, **COMMON)),
}
CHAINS = OTHERS | {
    CHAINED: lambda tx: optax.chain(tx, wr.weights_reset(RATES, **TIMED)),
    UNCHECKED: lambda tx: optax.chain(tx, wr.weights_reset(RATES, **TIMED, check=False)),
}


def stepper(form, size, transform, calls):
    network, tx = Network(100), CHAINS.get(form, lambda tx: tx)(make_optimizer(Config()))

    def step(carry, batch):
        params, state, count = carry
        if form == PURE:
            params = wr.reset_if_due(params, KEY, RATES, INITIALIZERS, step=count, steps_per_epoch=NEVER)
        grads = jax.grad(training_loss, 2)(network, 0.0, params, KEY, *batch)
        updates, state = tx.update(grads, state, params, grad=grads, inputs=batch[:1])
        return optax.apply_updates(params, updates), state, count + 1

    random = np.random.default_rng(0)
    batch = jax.device_put(
        (random.integers(0, 256, (32, *size, 3), "u1"), random.integers(0, 100, 32, "i4"), np.ones(32, bool))
    )
    params = initial_params(network, (*size, 3), KEY)
    carry = params, tx.init(params), jnp.int32(0)
    if transform == "scan":
        scanned = jax.jit(
            lambda carry, batches: jax.lax.scan(lambda c, b: (step(c, b), None), carry, batches)[0], donate_argnums=0
        )
        return looped(scanned, carry, jax.tree.map(lambda x: jnp.stack([x] * calls), batch))
    if transform == "vmap":
        step, carry = jax.vmap(step, (0, None)), jax.tree.map(lambda x: jnp.stack([x, x]), carry)
    jitted = jax.jit(step, donate_argnums=0)
    if transform == "block_until_ready":
        return looped(lambda *args: jax.block_until_ready(jitted(*args)), carry, batch, calls=calls)
    return looped(jitted, carry, batch, calls=calls)


def compare(size, transform, forms, calls, rounds):
    """Each turn is several steps. XLA frees a step's temporaries after it returns, which only a loop pays for."""
    plain, *times = race(*(stepper(form, size, transform, calls) for form in [None, *forms]), rounds=rounds)
    for form, time in zip(forms, times, strict=True):
        work = f"A step at {size[0]} x {size[1]} under `{transform}`, with {form}"
        cost = None if form in OTHERS else 1.02 if form == PURE else 1.05
        yield Row(work, "the step without", time / calls, plain / calls, cost=cost)


def between():
    yield from compare((32, 32), "jit", [PURE, CHAINED, UNCHECKED], 16, 41)
    yield from compare((32, 32), "block_until_ready", [CHAINED], 16, 41)
    yield from compare((32, 32), "scan", [PURE, CHAINED, UNCHECKED], 16, 41)
    yield from compare((32, 32), "vmap", [PURE], 8, 61)
    yield from compare((300, 200), "jit", [PURE, CHAINED], 6, 7)


def others():
    """Continual backprop works on every step, and recycles units as it goes."""
    yield from compare((32, 32), "scan", list(OTHERS), 16, 41)
