"""A long stream of tasks: scikit-learn's digits, with the pixels shuffled anew for each. Who goes on learning?

A task is one pass through the images. Each batch is scored before it is trained on, so no image has been seen in
that shuffle. As a script, this takes two minutes, prints a table, and saves `continual_digits.npz` and `.png`.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import wr_jax as wr
from wr_jax.plots import plot_curves

digits = load_digits()
images, labels = jnp.asarray(digits.data / 16, jnp.float32), jnp.asarray(digits.target)
BATCH, LEARNING_RATE = 16, 3e-3
STEPS = len(labels) // BATCH


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.relu(nn.Dense(64, kernel_init=nn.initializers.he_normal())(x))
        return nn.Dense(10)(x)


def predict(params, x):
    return Network().apply({"params": params}, x)


def init(key):
    return Network().init(key, images[:1])["params"]


fresh, rng = wr.from_init(init), jax.random.key(0)
units = wr.find_units(predict, jax.eval_shape(init, rng), images)
each_task = {"rng": rng, "steps_per_epoch": STEPS}
# Each setting is the best of three on a stream with another seed.
RESETS = {
    "Adam": None,
    "Weights Reset": wr.weights_reset(0.1, fresh, **each_task),
    "shrink and perturb": wr.methods.shrink_and_perturb(1.0, fresh, shrink=0.5, perturb=0.5, **each_task),
    "knowledge evolution": wr.methods.knowledge_evolution(0.8, fresh, **each_task),
    "selective reinit": wr.methods.selective_reinit(1e-5, fresh, **each_task),
    "ReDo": wr.methods.redo(units, fresh, tau=0.1, **each_task),
    "continual backprop": wr.methods.continual_backprop(units, fresh, replacement_rate=3e-3, rng=rng),
}


def stream(reset, seeds, tasks, learning_rate=LEARNING_RATE):
    """The accuracy on each task and the share of dead units after it, each of shape (seeds, tasks)."""
    adam = optax.adam(learning_rate)
    tx = wr.with_restart(adam, reset) if reset else optax.with_extra_args_support(adam)

    def loss(params, x, y):
        logits = predict(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits

    @jax.jit
    def run(seed):
        init_key, task_key, reset_key = jax.random.split(jax.random.key(seed), 3)

        def step(carry, batch):
            params, state = carry
            grads, logits = jax.grad(loss, has_aux=True)(params, *batch)
            updates, state = tx.update(grads, state, params, rng=reset_key, inputs=batch[:1])
            return (optax.apply_updates(params, updates), state), jnp.mean(logits.argmax(1) == batch[1])

        def task(carry, number):
            pixel_key, order_key = jax.random.split(jax.random.fold_in(task_key, number))
            x = jax.random.permutation(pixel_key, images, axis=1)
            order = jax.random.permutation(order_key, len(labels))[: STEPS * BATCH].reshape(STEPS, BATCH)
            carry, accuracies = jax.lax.scan(step, carry, (x[order], labels[order]))
            dead = [measures["dead"] for measures in wr.diagnose(carry[0], units, x).values()]
            return carry, (accuracies.mean(), sum(dead) / len(dead))

        params = init(init_key)
        return jax.lax.scan(task, (params, tx.init(params)), jnp.arange(tasks))[1]

    return np.stack([run(seed) for seed in seeds], axis=1)


def table(results):
    """The rows of a table, from each method's `stream`."""
    yield "Method", "Accuracy, first 10 tasks", "Last 50", "Range over seeds", "Dead units, last 50"
    for name, (accuracy, dead) in results.items():
        late = accuracy[:, -50:].mean(1)
        spread = f"{late.min():.3f} to {late.max():.3f}"
        yield name, f"{accuracy[:, :10].mean():.3f}", f"{late.mean():.3f}", spread, f"{dead[:, -50:].mean():.0%}"


def figure(results):
    panels = {
        title: {name: result[at].reshape(len(result[at]), -1, 10).mean(2) for name, result in results.items()}
        for at, title in enumerate(["accuracy", "share of dead units"])
    }
    drawn = plot_curves(panels, styles={"Adam": {"color": "k"}})
    for axis in drawn.axes:
        axis.set_xlabel("tens of tasks")
    return drawn


if __name__ == "__main__":
    results = {name: stream(reset, seeds=(0, 1, 2), tasks=300) for name, reset in RESETS.items()}
    np.savez_compressed("continual_digits.npz", **results)
    figure(results).savefig("continual_digits.png", dpi=100)
    for row in table(results):
        print("{:<21}{:<26}{:<9}{:<18}{}".format(*row))
