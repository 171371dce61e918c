"""The compiled parts of training: an epoch of updates, and an evaluation.

Images reach the device in chunks of one shape, so each part compiles once and memory does not grow with the
data set. The last chunk is padded with examples that do not count.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import wr_jax as wr
from wr_jax.experiments.config import Config, Resets
from wr_jax.experiments.data import Split
from wr_jax.experiments.model import Network, training_loss
from wr_jax.experiments.resets import with_resets

_CHUNK = 32  # Batches.
_BATCH = 32  # Examples in a batch of an evaluation.
_CACHED_PIXELS = 2**17  # The patches of this many pixels fit in a CPU's cache.
# Use AVX-512 where there is any, and update the weights in place rather than copy them first.
_XLA = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_copy_insertion_use_region_analysis": True}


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
        yield Chunk(np.asarray(part.images[part.rows]), part.labels, places < len(split), batches)


@functools.partial(jax.jit, static_argnums=(0, 1))
def initial_params(network: Network, image_shape: tuple[int, ...], key: jax.Array) -> Any:
    """The weights that every configuration with this key starts from."""
    return network.init(wr.fused_key(key), jnp.zeros((1, *image_shape), jnp.uint8))["params"]


def train_epoch(
    network: Network, config: Config, params: Any, opt_state: Any, split: Split, key: Any, done: int = 0
) -> Any:
    """One update for each batch of `split`, after `done` epochs. Consumes and returns `params` and `opt_state`."""
    # Runs that differ only in their seed, their stopping, or resets between epochs share a compilation.
    names = ["optimizer", "learning_rate", "weight_decay", "l1l2"]
    names += [field.name for field in dataclasses.fields(Resets) if config.in_optimizer]
    shared, state = Config(**{name: getattr(config, name) for name in names}), (params, opt_state)
    steps = shared.fade_over and config.steps_for(len(split))  # Only a fade makes the program depend on them.
    for number, chunk in enumerate(chunks(split, min(config.batch_size, len(split)))):
        # Waiting keeps the host one chunk ahead of the device, and no more.
        state = _train_chunk(network, shared, steps, jax.block_until_ready(state), chunk, key, number, done)
    return state


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3, compiler_options=_XLA)
def _train_chunk(
    network: Network, config: Config, steps: Any, state: Any, chunk: Chunk, key: Any, number: int, done: int
) -> Any:
    # An update takes the reset's key from the state.
    optimizer = with_resets(config, network, chunk.images.shape[2:], key, steps)

    def step(at: jax.Array, state: Any) -> Any:
        params, opt_state = state
        noise = wr.fused_key(jax.random.fold_in(key, number * _CHUNK + at))
        batch = chunk.images[at], chunk.labels[at], chunk.counted[at]
        grads = jax.grad(training_loss, 2)(network, config.l1l2, params, noise, *batch)
        updates, opt_state = optimizer.update(grads, opt_state, params, epoch=done, grad=grads, inputs=batch[:1])
        return optax.apply_updates(params, updates), opt_state

    return jax.lax.fori_loop(0, chunk.batches, step, state)


def evaluate(network: Network, params: Any, split: Split) -> tuple[float, float]:
    """The mean cross-entropy and the accuracy on all of `split`, with no noise and no penalty."""
    plain, total, pending = Network(network.classes, network.width, network.bfloat16), np.zeros(2), np.zeros(2)
    for chunk in chunks(split, _BATCH):
        sums = _evaluate_chunk(plain, params, chunk)
        total, pending = total + np.asarray(pending), sums
    loss, accuracy = (total + np.asarray(pending)) / len(split)
    return float(loss), float(accuracy)


@functools.partial(jax.jit, static_argnums=0, compiler_options=_XLA)
def _evaluate_chunk(network: Network, params: Any, chunk: Chunk) -> jax.Array:
    group, pixels = _BATCH, math.prod(chunk.images.shape[2:4])
    while jax.default_backend() == "cpu" and group > 1 and group * pixels > _CACHED_PIXELS:
        group //= 2

    def add(at: jax.Array, sums: jax.Array) -> jax.Array:
        groups = chunk.images[at].reshape(-1, group, *chunk.images.shape[2:])
        features = jax.lax.map(lambda images: network.apply({"params": params}, images, method="features"), groups)
        logits = network.bind({"params": params}).head(features.reshape(_BATCH, -1))[1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, chunk.labels[at])
        return sums + jnp.stack([losses, logits.argmax(1) == chunk.labels[at]]).sum(1, where=chunk.counted[at])

    return jax.lax.fori_loop(0, chunk.batches, add, jnp.zeros(2, jnp.float32))
