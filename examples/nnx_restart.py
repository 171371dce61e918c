"""Flax NNX: replaced weights also lose their Adam history."""

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits

import wr_jax as wr

images, labels = load_digits(return_X_y=True)
images = images.astype("float32") / 16


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.body = nnx.Linear(64, 128, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.body(x)))


fresh = wr.from_init(lambda key: nnx.state(Classifier(nnx.Rngs(key)), nnx.Param))
reset = wr.weights_reset({"head": 0.5}, fresh, rng=jax.random.key(1), steps_per_epoch=40)
model = Classifier(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, wr.with_restart(optax.adam(1e-2), reset), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, x, y):
    grads = nnx.grad(lambda model: optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean())(model)
    optimizer.update(model, grads)


for _ in range(10):
    for start in range(0, 1280, 32):
        step(model, optimizer, images[start : start + 32], labels[start : start + 32])

accuracy = (model(images[1280:]).argmax(1) == labels[1280:]).mean()
print(f"Test accuracy: {accuracy:.3f}")
