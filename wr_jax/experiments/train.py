"""The paper's training loop: reset, train, evaluate; resumable from its last checkpoint."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from wr_jax.experiments.config import Config
from wr_jax.experiments.data import Dataset
from wr_jax.experiments.epochs import first_state, next_epoch, refuse_untrainable
from wr_jax.experiments.history import History, best, diverged, stalled
from wr_jax.experiments.model import Network, make_network
from wr_jax.experiments.steps import evaluate, initial_params, train_epochs
from wr_jax.experiments.store import DataFacts, Run
from wr_jax.files import atomic

_TRAINING_PER_SAVING = 20  # On an accelerator, a checkpoint can take longer than an epoch.


@dataclasses.dataclass(frozen=True)
class Job:
    """A run, to be trained until its folder holds `epochs` epochs, or it diverges or stops early.

    Attributes:
        snapshots: The epochs whose weights to keep, at `Run.snapshot`.
        enough: Ends the run early.
    """

    config: Config
    folder: Path
    epochs: int
    snapshots: Collection[int] = ()
    enough: Callable[[History], bool] = lambda history: False

    def is_finished(self, history: History) -> bool:
        """Whether a run with this history needs no more epochs."""
        config = self.config
        is_fading = len(history) < (config.fade_end or 0)
        stops_early = stalled(history, "validation_loss", config.patience) and not is_fading
        return len(history) >= self.epochs or diverged(history) or stops_early or self.enough(history)


def train(config: Config, data: Dataset, folder: Path, epochs: int) -> History:
    """Carries out one `Job`."""
    return train_together([Job(config, folder, epochs)], data)[0]


def train_together(
    jobs: Sequence[Job], data: Dataset, on_epoch: Callable[[dict[str, float]], None] = lambda row: None
) -> list[History]:
    """Carries out jobs that have one `program_of` and one validation split, with their steps mapped together.

    Args:
        on_epoch: After each epoch, receives the new row of the run that is least far on.
    """
    facts, first = facts_of(data), jobs[0].config
    data = data.with_validation(first.validation_share) if first.patience else data
    with contextlib.ExitStack() as locks:
        for job in jobs:
            refuse_untrainable(job.config, data.train)
            locks.enter_context(Run(job.folder).writing(job.config, data.config, facts))
        everyone = [_Progress(job, data) for job in jobs]
        mapped, saving, unsaved = [each for each in everyone if each.state], 0.0, 0.0
        data = data.on_device() if mapped else data
        while active := [each for each in mapped if not each.job.is_finished(each.history)]:
            # Another number of runs is another compilation, so copies take the place of the first to finish.
            mapped = active if 2 * len(active) <= len(mapped) else mapped
            start = time.perf_counter()
            epochs = [next_epoch(each.job.config, data.train, each.state, len(each.history)) for each in active]
            states = train_epochs(epochs + epochs[:1] * (len(mapped) - len(active)), len(data.classes), data.train)
            for each, state in zip(active, states, strict=False):
                each.record(*state, data)
            unsaved += (seconds := time.perf_counter() - start)
            for each in active:
                each.history[-1]["seconds"] = round(seconds / len(active), 3)

            start, is_time = time.perf_counter(), unsaved >= _TRAINING_PER_SAVING * saving
            for each in active:
                if is_time or each.job.is_finished(each.history):
                    each.run.save(each.state, each.history)
            if is_time:
                saving, unsaved = time.perf_counter() - start, 0.0
            on_epoch(min((each.history for each in active), key=len)[-1])
        return [each.history for each in everyone]


class _Progress:
    """A job's history, and its state unless it was finished from the start."""

    def __init__(self, job: Job, data: Dataset) -> None:
        self.job, self.run, self.network = job, Run(job.folder), make_network(job.config, len(data.classes))
        self.history, self.state = self.run.history(), {}
        if job.is_finished(self.history):
            if self.run.has_checkpoint():  # A finished run may be kept without its weights.
                self.run.check_checkpoint()
            return
        self.state = first_state(job.config, self.network, data.train)
        if job.config.patience:
            self.state["best"] = jax.tree.map(jnp.copy, self.state["params"])
        if self.history or self.run.has_checkpoint():
            self.state, self.history = self.run.restore(self.state)
            self.run.save(self.state, self.history)

    def record(self, params: Any, opt_state: Any, data: Dataset) -> None:
        """Takes the result of an epoch, and evaluates it."""
        epoch, validate = len(self.history) + 1, bool(self.job.config.patience)
        self.state |= {"params": params, "optimizer": opt_state}
        self.history.append({"epoch": epoch, **_measure(self.network, params, data, validate=validate)})
        if validate and best(self.history, "validation_loss") is self.history[-1]:
            self.state["best"] = jax.tree.map(jnp.copy, params)
        if epoch in self.job.snapshots:
            with atomic(self.run.snapshot(epoch)) as file:
                np.save(file, ravel_pytree(params)[0])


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
