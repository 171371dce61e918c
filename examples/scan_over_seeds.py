"""A whole run inside `lax.scan`, mapped over seeds and compiled once."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import wr_jax as wr

pixels, digits = load_digits(return_X_y=True)
images, labels = jnp.asarray(pixels / 16), jnp.asarray(digits)
adam, he = optax.adam(1e-2), wr.he_normal()


def predict(params, x):
    return jax.nn.relu(x @ params["body"]) @ params["head"]


def run(key):
    body_key, head_key, reset_key = jax.random.split(key, 3)
    params = {"body": he(body_key, (64, 128)), "head": he(head_key, (128, 10))}

    def step(carry, count):
        params, state = carry
        params = wr.reset_if_due(params, reset_key, {"head": 1.0}, he, step=count, steps_per_epoch=40)
        rows = count % 40 * 32 + jnp.arange(32)
        grads = jax.grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(predict(p, images[rows]), labels[rows]).mean()
        )
        updates, state = adam.update(grads(params), state)
        return (optax.apply_updates(params, updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, adam.init(params)), jnp.arange(10 * 40))
    return (predict(params, images[1280:]).argmax(1) == labels[1280:]).mean()


accuracies = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 8))
accuracy = accuracies.mean()
print(f"Test accuracy over 8 seeds: {accuracy:.3f}, with standard deviation {accuracies.std(ddof=1):.3f}")
