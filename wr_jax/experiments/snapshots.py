"""The results that need a run's weights: Figures 2 and 3. Each is saved as JSON, so a report needs no data."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from wr_jax import analysis
from wr_jax.experiments.data import Dataset, Split
from wr_jax.experiments.model import INITIALIZERS, KERNEL_INITIALIZERS, Network
from wr_jax.experiments.protocol import LANDSCAPE_IMAGES
from wr_jax.experiments.steps import evaluate, initial_params
from wr_jax.experiments.store import Run
from wr_jax.experiments.study import Study


def snapshots_for(study: Study) -> Sequence[int]:
    """The epochs whose weights a study needs."""
    if study.name == "figure2" and study.epochs >= 3:
        return range(1, study.epochs + 1)
    return [study.epochs] if study.name == "figure3" else []


def analyse(study: Study, run: Run, data: Dataset) -> dict[str, Any]:
    """A study's result for a run that has its snapshots."""
    network = Network(len(data.classes), run.config.width)
    unravel = ravel_pytree(initial_params(network, data.train.images.shape[1:], jax.random.key(0)))[1]
    snapshots = [np.load(run.snapshot(epoch), mmap_mode="r") for epoch in snapshots_for(study)]
    if study.name == "figure2":
        result = _landscape(network, jax.jit(unravel), snapshots, data)
    else:
        result = _distributions(unravel(snapshots[0]))
    return jax.tree.map(lambda x: np.asarray(x).tolist(), result)


def _landscape(network: Network, unravel: Any, snapshots: Sequence[np.ndarray], data: Dataset) -> dict[str, Any]:
    def loss(split: Split, flat: np.ndarray) -> float:
        return evaluate(network, unravel(flat), split)[0]

    losses = {
        name: functools.partial(loss, split[np.random.RandomState(0).permutation(len(split))[:LANDSCAPE_IMAGES]])
        for name, split in (("train loss", data.train), ("test loss", data.test))
    }
    return analysis.loss_landscape(losses, {"training": snapshots})._asdict()


def _distributions(params: Any) -> dict[str, Any]:
    key, layers = jax.random.key(0), ("dense", "dense_1")
    histograms = {
        layer: analysis.weight_histogram(params[layer]["kernel"], key, KERNEL_INITIALIZERS[layer]) for layer in layers
    }
    moments = analysis.compare_moments(params, key, {f"{layer}/kernel": 0.5 for layer in layers}, INITIALIZERS)
    return {"histograms": histograms, "moments": moments}
