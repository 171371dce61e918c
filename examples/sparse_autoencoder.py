"""Brings the dead latents of a sparse autoencoder back.

ReDo's outgoing weights of zero would give NaN here, where each decoder row is scaled to unit length. So each dead
latent takes an input that is reconstructed badly: `from_params` supplies the values, and an array of rates the rows.
"""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import wr_jax as wr

LATENTS, STEPS, EVERY = 128, 3000, 1000
x = jnp.asarray(load_digits().data / 16)
x -= x.mean(0)
tx = wr.restartable(optax.adam(1e-2))


def unit_length(rows):
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


def encode(params, x):
    return jax.nn.relu(x @ params["encoder"].T + params["bias"])


def errors(params, x):
    return jnp.sum((encode(params, x) @ unit_length(params["decoder"]) - x) ** 2, 1)


def loss(params, x):
    return jnp.mean(errors(params, x) + encode(params, x).sum(1))


def is_dead(params):
    return ~encode(params, x).any(0)


def resample(params, opt_state, key):
    dead = is_dead(params)
    rows = unit_length(jax.random.choice(key, x, (LATENTS,), replace=False, p=errors(params, x)))
    living_norm = jnp.linalg.norm(params["encoder"], axis=1).mean(where=~dead)
    values = wr.from_params({"encoder": 0.2 * living_norm * rows, "bias": jnp.zeros(LATENTS), "decoder": rows})
    params, mask = wr.reset(params, key, dict.fromkeys(params, dead.astype(float)), values, return_mask=True)
    return params, wr.restart(opt_state, mask)


@jax.jit
def train(key, resamples):
    def step(carry, number):
        batch_key, resample_key = jax.random.split(jax.random.fold_in(key, number))
        is_due = resamples & (number > 0) & (number % EVERY == 0)
        params, opt_state = wr.when(is_due, lambda carry: resample(*carry, resample_key), carry)
        updates, opt_state = tx.update(jax.grad(loss)(params, jax.random.choice(batch_key, x, (64,))), opt_state)
        return (optax.apply_updates(params, updates), opt_state), None

    rows = unit_length(jax.random.normal(key, (LATENTS, 64)))
    params = {"encoder": rows, "bias": jnp.zeros(LATENTS), "decoder": rows}
    params = jax.lax.scan(step, (params, tx.init(params)), jnp.arange(STEPS))[0][0]
    return {"dead": is_dead(params).mean(), "loss": loss(params, x)}


plain, resampled = (train(jax.random.key(0), resamples) for resamples in (False, True))
print(f"Dead latents: {plain['dead']:.0%} without resampling, and {resampled['dead']:.0%} with it")
print(f"Loss: {plain['loss']:.3f} and {resampled['loss']:.3f}")
