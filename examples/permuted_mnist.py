"""Online Permuted MNIST (Dohare et al., 2024) at width 100. Which methods keep a network learning?

A task is one shuffled pass over the 60,000 training images, with the pixels permuted anew. Each image is scored, and
then trained on alone with SGD. Run it with the folder of MNIST's four IDX files, and the names of any methods:

    python examples/permuted_mnist.py MNIST --out runs --methods SGD ReDo

It saves each method's accuracy and diagnostics on each task. A method takes minutes.
"""

import argparse
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import wr_jax as wr
from wr_jax import methods

PERIOD = 1000


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.relu(nn.Dense(100, kernel_init=nn.initializers.he_uniform())(x))
        return nn.Dense(10, kernel_init=nn.initializers.lecun_uniform())(x)


def predict(params, x):
    return Network().apply({"params": params}, x)


def loss(params, x, y):
    logits = predict(params, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits


def init(key):
    return Network().init(key, jnp.zeros((1, 784)))["params"]


fresh, rng = wr.from_init(init), jax.random.key(0)
units = wr.find_units(predict, jax.eval_shape(init, rng), jnp.zeros((1, 784)))

# These act after every 1,000 images, and judge units or weights on all of those: one image says too little.
PERIODIC = {
    "SGD": lambda p, key, setting, x, grad: p,
    "Weights Reset": lambda p, key, rate, x, grad: wr.reset(p, key, rate, fresh),
    "shrink and perturb": lambda p, key, share, x, grad: methods.apply_shrink_and_perturb(
        p, key, 1.0, fresh, shrink=1 - share, perturb=share
    ),
    "selective reinit": lambda p, key, k, x, grad: methods.apply_selective_reinit(p, key, k, fresh, grad=grad),
    "ReDo": lambda p, key, tau, x, grad: methods.apply_redo(p, key, units, fresh, inputs=(x,), tau=tau),
    "ReGraMa": lambda p, key, tau, x, grad: methods.apply_regrama(p, key, units, fresh, grad=grad, tau=tau),
}
# These watch every step.
ONLINE = {
    "calibrated partial resets": lambda rate: methods.calibrated_partial_reset(
        units, fresh, replacement_rate=rate, rng=rng, steps_per_epoch=PERIOD
    ),
    "continual backprop": lambda rate: methods.continual_backprop(
        units, fresh, utility="adaptable_contribution", replacement_rate=rate, rng=rng
    ),
}
# Each is the best of three at task 20, on seed 1.
SETTINGS = {
    "SGD": 0.0,
    "Weights Reset": 0.003,
    "shrink and perturb": 0.003,
    "selective reinit": 1e-5,
    "ReDo": 0.03,
    "ReGraMa": 0.01,
    "calibrated partial resets": 0.003,
    "continual backprop": 1e-5,
}


def stream(name, setting, seed, images, labels):
    """Yields, for each task in turn, the online accuracy and then `wr.diagnose` on 1,000 of its images."""
    sgd = optax.sgd(0.003)
    tx = wr.with_restart(sgd, ONLINE[name](setting)) if name in ONLINE else optax.with_extra_args_support(sgd)
    init_key, task_key, reset_key = jax.random.split(jax.random.key(seed), 3)

    def step(carry, example):
        params, state = carry
        grads, logits = jax.grad(loss, has_aux=True)(params, *example)
        updates, state = tx.update(grads, state, params, rng=reset_key, inputs=example[:1])
        return (optax.apply_updates(params, updates), state), logits.argmax(1) == example[1]

    @jax.jit
    def task(carry, key, images, labels):
        pixel_key, order_key, period_key = jax.random.split(key, 3)
        pixels = jax.random.permutation(pixel_key, 784)
        order = jax.random.permutation(order_key, len(labels)).reshape(-1, PERIOD)

        def period(carry, chosen):
            x, y = images[chosen[0]][:, pixels] / 255, labels[chosen[0]]
            (params, state), right = jax.lax.scan(step, carry, (x[:, None], y[:, None]))
            grad = jax.grad(loss, has_aux=True)(params, x, y)[0]
            return (PERIODIC.get(name, PERIODIC["SGD"])(params, chosen[1], setting, x, grad), state), right

        carry, right = jax.lax.scan(period, carry, (order, jax.random.split(period_key, len(order))))
        return carry, right.mean(), wr.diagnose(carry[0], units, images[order[0]][:, pixels] / 255)

    carry, images, labels = (params := init(init_key), tx.init(params)), jnp.asarray(images), jnp.asarray(labels, int)
    for number in range(2**31):
        carry, *results = task(carry, jax.random.fold_in(task_key, number), images, labels)
        yield jax.tree.map(lambda x: round(float(x), 4), results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--settings", nargs="+", type=float, help="in place of each method's own")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", type=int, default=100)
    args = parser.parse_args()
    images = np.fromfile(args.mnist / "train-images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 784)
    labels = np.fromfile(args.mnist / "train-labels-idx1-ubyte", np.uint8, offset=8)
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.methods:
        for setting in args.settings or [SETTINGS[name]]:
            tasks = stream(name, setting, args.seed, images, labels)
            accuracy, measures = zip(*[next(tasks) for _ in range(args.tasks)], strict=True)
            measures = jax.tree.map(lambda *values: values, *measures)
            run = {"method": name, "setting": setting, "seed": args.seed, "accuracy": accuracy, "measures": measures}
            (args.out / f"{name.replace(' ', '_')}_{setting:g}_seed{args.seed}.json").write_text(json.dumps(run) + "\n")
            print(f"{name} at {setting:g}: {max(accuracy):.1%} at its peak, {accuracy[-1]:.1%} on the last task")
