"""`check` never stops, and never silences, a run that is set up properly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HE, KEY, transformation

import wr_jax as wr

OPTIMIZERS = {
    "adam": lambda rate: optax.adam(rate, eps=1e-4),
    "sgd": lambda rate: optax.sgd(rate),
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "clipped adamw": lambda rate: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, eps=1e-4)),
}
PROJECTIONS = {
    "none": lambda w, keep: w,
    "pruning": lambda w, keep: w * keep,
    "box": lambda w, keep: w.clip(-0.05, 0.05),
    "non-negative": lambda w, keep: jnp.maximum(w, 0),
    "unit norm": lambda w, keep: w / (jnp.linalg.norm(w) + 1e-2),
}
EPOCHS = 40


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_random_honest_run_resets_on_time(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    dtype, period = pick(jnp.float32, jnp.bfloat16, jnp.float16), pick(4, 6)
    shapes = {"body": (6, 8), "head": pick((8, 1), (1, 1), (8, 30)), "idle": (8, 2)}
    params = {name: jnp.asarray(random.normal(0, 0.3, shape), dtype) for name, shape in shapes.items()}
    keep = {name: jnp.asarray(random.random(shape) > pick(0.5, 0.95), dtype) for name, shape in shapes.items()}
    project, rate = PROJECTIONS[pick(*PROJECTIONS)], pick(0.1, 0.5, 1.0)
    optimizer = OPTIMIZERS[pick(*OPTIMIZERS)](pick(0.01, 0.95, optax.linear_schedule(0, 0.05, 2 * period)))
    timing = {"rng": KEY, "steps_per_epoch": period}
    shrink = wr.methods.shrink_and_perturb(rate, HE, shrink=0.5, perturb=0.5, **timing)
    reset = pick(transformation(rate, **timing), transformation(rate, wr.from_params(params), **timing), shrink)
    accumulated = optax.MultiSteps(optimizer, 2, accumulator_dtype=dtype).gradient_transformation()
    tx = pick(optax.chain(optimizer, reset), optax.chain(accumulated, reset), wr.with_restart(optimizer, reset))

    def step(carry, _):
        params, state = carry
        grads = {name: jnp.zeros_like(w) if name == "idle" else w - 0.5 for name, w in params.items()}
        updates, state = tx.update(grads, state, params)
        return (jax.tree.map(project, optax.apply_updates(params, updates), keep), state), state[1].replaced["body"]

    (params, state), shares = jax.lax.scan(step, (params, tx.init(params)), length=EPOCHS * period + 1)

    assert state[1].resets == EPOCHS and all(np.isfinite(w).all() for w in params.values())
    assert shares[period::period].mean() == pytest.approx(rate, abs=5 * np.sqrt(rate * (1 - rate) / 48 / EPOCHS) + 1e-6)
