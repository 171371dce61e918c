"""Flax Linen: Weights Reset at the end of an optax chain."""

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import wr_jax as wr

images, labels = load_digits(return_X_y=True)
images = images.astype("float32") / 16
batches = list(zip(images[:1280].reshape(40, 32, 64), labels[:1280].reshape(40, 32), strict=True))

model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])


def init(key):
    return model.init(key, images[:1])["params"]


init_key, reset_key = jax.random.split(jax.random.key(0))
params, rates, fresh = init(init_key), {"layers_2": 1.0}, wr.from_init(init)
print(wr.describe(params, rates, fresh))

tx = optax.chain(optax.adam(1e-2), wr.weights_reset(rates, fresh, rng=reset_key, steps_per_epoch=len(batches)))
state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)


@jax.jit
def step(state, x, y):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(state.apply_fn({"params": params}, x), y).mean()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


for _ in range(10):
    for x, y in batches:
        state = step(state, x, y)

accuracy = (model.apply({"params": state.params}, images[1280:]).argmax(1) == labels[1280:]).mean()
print(f"Test accuracy after {state.opt_state[1].epoch} epochs: {accuracy:.3f}")
