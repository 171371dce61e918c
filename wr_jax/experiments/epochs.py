"""A run's state, and how an epoch moves it on. Everything random follows from the seed and the epoch's number."""

from typing import Any

import jax
import numpy as np

from wr_jax.experiments.config import Config
from wr_jax.experiments.data import Split
from wr_jax.experiments.errors import UserError
from wr_jax.experiments.model import Network
from wr_jax.experiments.resets import reset_between_epochs, with_resets
from wr_jax.experiments.steps import initial_params, train_epoch


def refuse_untrainable(config: Config, split: Split) -> None:
    """Raises if some weights would be redrawn after every update."""
    same_weights = config.method == "knowledge_evolution" or (
        config.method == "weights_reset" and 1 in config.rates.values()
    )
    if config.in_optimizer and same_weights and config.every == 1 and len(split) <= config.batch_size:
        raise UserError(
            "An epoch is one batch, and these resets follow an epoch's first update, so the weights could never "
            "train. Lower --batch-size, or raise --every."
        )


def first_state(config: Config, network: Network, split: Split) -> dict[str, Any]:
    """The weights and the optimizer's state before any training."""
    init_key, _, reset_key = _keys(config)
    params = initial_params(Network(network.classes, network.width), split.images.shape[1:], init_key)
    optimizer = with_resets(config, network, split.images.shape[1:], reset_key, config.steps_for(len(split)))
    return {"params": params, "optimizer": jax.jit(optimizer.init)(params)}


def next_state(config: Config, network: Network, split: Split, state: dict[str, Any], done: int) -> dict[str, Any]:
    """The state after one more epoch than `done`: a reset if one is due, then a new shuffle. Consumes `state`."""
    _, noise_key, reset_key = _keys(config)
    params = reset_between_epochs(config, state["params"], reset_key, done, config.steps_for(len(split)))
    shuffled = split[np.random.RandomState([config.seed, done]).permutation(len(split))]
    noise = jax.random.fold_in(noise_key, done)
    params, opt_state = train_epoch(network, config, params, state["optimizer"], shuffled, noise, done)
    return state | {"params": params, "optimizer": opt_state}


def _keys(config: Config) -> jax.Array:
    return jax.random.split(jax.random.key(config.seed), 3)
