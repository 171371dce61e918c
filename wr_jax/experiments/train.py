"""The paper's training loop: reset, train, evaluate; resumable after any epoch."""

import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from wr_jax.experiments.config import Config
from wr_jax.experiments.data import Dataset
from wr_jax.experiments.epochs import first_state, next_state, refuse_untrainable
from wr_jax.experiments.history import History, best, diverged, stalled
from wr_jax.experiments.model import Network, make_network
from wr_jax.experiments.steps import evaluate, initial_params
from wr_jax.experiments.store import DataFacts, Run
from wr_jax.files import atomic


def train(
    config: Config,
    data: Dataset,
    folder: Path,
    epochs: int,
    *,
    snapshots: Collection[int] = (),
    enough: Callable[[History], bool] = lambda history: False,
    on_epoch: Callable[[dict[str, float]], None] = lambda row: None,
) -> History:
    """Trains until `folder` holds `epochs` epochs, or the run diverges or stops early.

    Args:
        snapshots: The epochs whose weights to keep, at `Run.snapshot`.
        enough: Ends the run early.
        on_epoch: Receives each new row of the history.
    """

    def is_finished(history: History) -> bool:
        is_fading = len(history) < (config.fade_end or 0)
        stops_early = stalled(history, "validation_loss", config.patience) and not is_fading
        return len(history) >= epochs or diverged(history) or stops_early or enough(history)

    run, facts = Run(folder), facts_of(data)
    data = data.with_validation(config.validation_share) if config.patience else data
    refuse_untrainable(config, data.train)
    with run.writing(config, data.config, facts):
        history = run.history()
        if is_finished(history):
            if run.has_checkpoint():  # A finished run may be kept without its weights.
                run.check_checkpoint()
            return history
        network = make_network(config, len(data.classes))
        state = first_state(config, network, data.train)
        if config.patience:
            state["best"] = jax.tree.map(jnp.copy, state["params"])
        if history or run.has_checkpoint():
            state, history = run.restore(state)
            run.save(state, history)

        while not is_finished(history):
            start, done = time.perf_counter(), len(history)
            state = next_state(config, network, data.train, state, done)
            params = state["params"]
            row = {"epoch": done + 1, **_measure(network, params, data, validate=bool(config.patience))}
            history.append(row | {"seconds": round(time.perf_counter() - start, 3)})
            if config.patience and best(history, "validation_loss") is history[-1]:
                state["best"] = jax.tree.map(jnp.copy, params)
            if done + 1 in snapshots:
                with atomic(run.snapshot(done + 1)) as file:
                    np.save(file, ravel_pytree(params)[0])
            run.save(state, history)
            on_epoch(history[-1])
        return history


def load_model(folder: str | Path) -> tuple[Network, Any]:
    """A run's network and its variables: the best by validation loss if it had that split, else the last.

    `network.apply(variables, images)` gives logits for uint8 images, in the order of `Run(folder).facts.classes`.
    `wr_jax.experiments.predict.load_images` prepares image files for it.
    """
    run = Run(folder)
    network = make_network(run.config, len(run.facts.classes))
    like = initial_params.eval_shape(network, (*run.facts.image_size, 3), jax.random.key(0))
    which = "best" if run.config.patience else "params"
    return network, {"params": jax.device_put(run.restore({which: like})[0][which])}


def facts_of(data: Dataset) -> DataFacts:
    """What a run records of `data`."""
    height, width = data.train.images.shape[1:3]
    return DataFacts(data.fingerprint, (height, width), len(data.train), len(data.test), data.classes)


def _measure(network: Network, params: Any, data: Dataset, *, validate: bool) -> dict[str, float]:
    splits = {"train": data.train, "test": data.test} | ({"validation": data.validation} if validate else {})
    scores = {name: evaluate(network, params, split) for name, split in splits.items()}
    losses = {f"{name}_loss": loss for name, (loss, _) in scores.items()}
    return losses | {f"{name}_accuracy": accuracy for name, (_, accuracy) in scores.items()}
