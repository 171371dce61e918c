"""A trained run, applied to image files."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from wr_jax.experiments.data.images import decode_all
from wr_jax.experiments.store import Run
from wr_jax.experiments.train import load_model


def load_images(folder: str | Path, paths: Sequence[str | Path]) -> np.ndarray:
    """Image files, prepared exactly as the run in `folder` prepared those that it trained on.

    An ordinary resize antialiases, which training did not, and that changes predictions.

    Returns:
        uint8 pixels of shape (images, height, width, 3), for the network of `load_model(folder)`.
    """
    if isinstance(paths, str | Path):
        raise TypeError(f"`paths` must be a list of files, such as [{str(paths)!r}].")
    size = Run(folder).facts.image_size
    return np.array(list(decode_all([*map(str, paths)], size)), np.uint8).reshape(-1, *size, 3)


def classify(folder: str | Path, paths: Sequence[str | Path]) -> Iterator[tuple[str, float]]:
    """Each image's likeliest class, and its probability."""
    (network, variables), facts = load_model(folder), Run(folder).facts
    images, logits = decode_all([*map(str, paths)], facts.image_size), jax.jit(network.apply)
    while batch := list(itertools.islice(images, 32)):
        for row in np.asarray(jax.nn.softmax(logits(variables, np.stack(batch)))):
            yield facts.classes[row.argmax()], float(row.max())
