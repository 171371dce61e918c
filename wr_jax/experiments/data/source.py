"""What every source of images provides."""

from typing import NamedTuple

import numpy as np

from wr_jax.experiments.data.cache import Decoded

TRAIN, TEST, VALIDATION = range(3)


class Source(NamedTuple):
    """All the images of a data set, its class names, and the part that each image belongs to."""

    decoded: Decoded
    classes: tuple[str, ...]
    parts: np.ndarray
