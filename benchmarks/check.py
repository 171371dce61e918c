"""What `check` costs on a step too small to hide it."""

import jax
import jax.numpy as jnp
import optax

import wr_jax as wr
from benchmarks.timing import Row, looped, race


def check():
    def stepper(checked):
        reset = wr.weights_reset(0.5, wr.he_normal(), rng=jax.random.key(0), steps_per_epoch=10**9, check=checked)
        tx, params = optax.chain(optax.adam(1e-3), reset), jnp.ones((64, 16))
        if jax.device_count() > 1:
            mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
            params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("x")))

        def step(carry):
            updates, state = tx.update(carry[0], carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return looped(jax.jit(step, donate_argnums=0), (params, tx.init(params)), calls=200)

    checked, unchecked = (total / 200 for total in race(stepper(True), stepper(False), rounds=21))
    work = f"Adam and `weights_reset` on 64 x 16 weights, {jax.device_count()} device(s)"
    yield Row(work, "`check=False`", checked, unchecked)
