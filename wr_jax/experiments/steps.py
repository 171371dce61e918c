"""The compiled parts of training: an epoch of updates, and an evaluation.

Each part takes its images in chunks of one shape, so it compiles once. The last chunk is padded with examples that
do not count.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import wr_jax as wr
from wr_jax.experiments.config import Config, Resets
from wr_jax.experiments.data import Split
from wr_jax.experiments.model import NOISES, Network, make_network, training_loss
from wr_jax.experiments.resets import with_resets

_CHUNK = 32  # Batches.
_CACHED_PIXELS = 2**17  # The patches of this many pixels fit in a CPU's cache.
_FULL_PIXELS = 2**22  # A batch of this many keeps an accelerator busy.
_STRENGTHS = (*NOISES, "l1l2")
_XLA = {
    "xla_cpu_prefer_vector_width": 512,  # AVX-512, where there is any.
    "xla_cpu_copy_insertion_use_region_analysis": True,  # Update the weights in place rather than copy them first.
    "xla_gpu_deterministic_ops": True,  # A resumed run equals one that never stopped.
}


class Epoch(NamedTuple):
    """The epoch that follows `done` others in a run, from the weights and the optimizer's `state` before it."""

    config: Config
    state: tuple[Any, Any]
    order: np.ndarray
    key: jax.Array
    done: int


class Chunk(NamedTuple):
    """`_CHUNK` batches, of which the first `batches` hold examples that are `counted`."""

    images: Any
    labels: Any
    counted: Any
    batches: Any


def chunks(split: Split, batch_size: int) -> Iterator[Chunk]:
    """Every example of `split` once, in order."""
    size = _CHUNK * batch_size
    for start in range(0, len(split), size):
        places = np.arange(start, start + size).reshape(_CHUNK, batch_size)
        part = split[np.minimum(places, len(split) - 1)]
        batches = min(_CHUNK, math.ceil((len(split) - start) / batch_size))
        yield Chunk(part.images[part.rows], part.labels, places < len(split), batches)


@functools.partial(jax.jit, static_argnums=(0, 1))
def initial_params(network: Network, image_shape: tuple[int, ...], key: jax.Array) -> Any:
    """The weights that every configuration with this key starts from."""
    return network.init(wr.fused_key(key), jnp.zeros((1, *image_shape), jnp.uint8))["params"]


def program_of(config: Config) -> Config:
    """What runs must have in common to be mapped together. Seeds, stopping and resets between epochs may differ."""
    names = ["width", "bfloat16", "batch_size", "optimizer", "learning_rate", "weight_decay"]
    names += [field.name for field in dataclasses.fields(Resets) if config.in_optimizer]
    return Config(**{name: getattr(config, name) for name in names})


def most_mapped(config: Config, split: Split) -> int:
    """How many runs to map together. One small batch leaves most of an accelerator idle, but not a CPU."""
    pixels = config.batch_size * math.prod(split.images.shape[1:3])
    return 1 if jax.default_backend() == "cpu" else max(1, _FULL_PIXELS // 4 // pixels)


def train_epochs(epochs: Sequence[Epoch], classes: int, split: Split) -> list[tuple[Any, Any]]:
    """For each run, one update for each batch of `split`, in its order. Consumes the states, and returns new ones."""
    strengths = {name: [getattr(epoch.config, name) for epoch in epochs] for name in _STRENGTHS}
    varying = {name: np.array(each, np.float32) for name, each in strengths.items() if len(set(each)) > 1}
    common = {name: each[0] for name, each in strengths.items() if name not in varying}
    config, mapped = dataclasses.replace(program_of(epochs[0].config), **common), len(epochs) > 1
    lanes = [(epoch.state, epoch.key, epoch.done) for epoch in epochs]
    state, key, done = jax.tree.map(lambda *xs: jnp.stack(xs), *lanes) if mapped else lanes[0]
    order = np.stack([epoch.order for epoch in epochs], 1) if mapped else epochs[0].order
    steps = config.fade_over and config.steps_for(len(split))  # Only a fade makes the program depend on them.
    for number, chunk in enumerate(chunks(split[order], min(config.batch_size, len(split)))):
        # Waiting keeps the host one chunk ahead of the device, and no more.
        state = _train_chunk(config, classes, steps, jax.block_until_ready(state), chunk, key, done, varying, number)
    if not mapped:
        return [state]
    leaves, treedef = jax.tree.flatten(state)
    return [treedef.unflatten(lane) for lane in zip(*map(jnp.unstack, leaves), strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3, compiler_options=_XLA)
def _train_chunk(
    config: Config, classes: int, steps: Any, state: Any, chunk: Chunk, key: Any, done: Any, varying: Any, number: int
) -> Any:
    network = make_network(config, classes)
    # An update takes the reset's key from the state.
    optimizer = with_resets(config, network, chunk.images.shape[-3:], key[0] if key.ndim else key, steps)

    def run(state: Any, images: Any, labels: Any, key: Any, done: Any, varying: Any) -> Any:
        noisy = network.clone(**{name: varying[name] for name in NOISES if name in varying})

        def step(at: jax.Array, state: Any) -> Any:
            params, opt_state = state
            noise = wr.fused_key(jax.random.fold_in(key, number * _CHUNK + at))
            batch = images[at], labels[at], chunk.counted[at]
            grads = jax.grad(training_loss, 2)(noisy, varying.get("l1l2", config.l1l2), params, noise, *batch)
            updates, opt_state = optimizer.update(grads, opt_state, params, epoch=done, grad=grads, inputs=batch[:1])
            return optax.apply_updates(params, updates), opt_state

        return jax.lax.fori_loop(0, chunk.batches, step, state)

    runs = jax.vmap(run, (0, 2, 2, 0, 0, 0)) if key.ndim else run
    return runs(state, chunk.images, chunk.labels, key, done, varying)


def evaluate(network: Network, params: Any, split: Split) -> tuple[float, float]:
    """The mean cross-entropy and the accuracy on all of `split`, with no noise and no penalty."""
    plain, total, pending = Network(network.classes, network.width, network.bfloat16), np.zeros(2), np.zeros(2)
    filling = max(1, min(1024, _FULL_PIXELS // math.prod(split.images.shape[1:3])))
    for chunk in chunks(split, 32 if jax.default_backend() == "cpu" else filling):
        sums = _evaluate_chunk(plain, params, chunk)
        total, pending = total + np.asarray(pending), sums
    loss, accuracy = (total + np.asarray(pending)) / len(split)
    return float(loss), float(accuracy)


@functools.partial(jax.jit, static_argnums=0, compiler_options=_XLA)
def _evaluate_chunk(network: Network, params: Any, chunk: Chunk) -> jax.Array:
    group, pixels = chunk.labels.shape[1], math.prod(chunk.images.shape[2:4])
    while jax.default_backend() == "cpu" and group > 1 and group * pixels > _CACHED_PIXELS:
        group //= 2

    def add(at: jax.Array, sums: jax.Array) -> jax.Array:
        groups = chunk.images[at].reshape(-1, group, *chunk.images.shape[2:])
        features = jax.lax.map(lambda images: network.apply({"params": params}, images, method="features"), groups)
        logits = network.bind({"params": params}).head(features.reshape(-1, features.shape[-1]))[1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, chunk.labels[at])
        return sums + jnp.stack([losses, logits.argmax(1) == chunk.labels[at]]).sum(1, where=chunk.counted[at])

    return jax.lax.fori_loop(0, chunk.batches, add, jnp.zeros(2, jnp.float32))
