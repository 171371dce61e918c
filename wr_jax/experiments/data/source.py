"""What every source of images provides."""

from typing import NamedTuple

import numpy as np

from wr_jax.experiments.data.cache import Decoded

TRAIN, TEST, VALIDATION = range(3)


class Source(NamedTuple):
    """All the images of a data set, its class names, and the part that each image belongs to.

    Attributes:
        earlier_parts: The split of releases 0.1 and 0.2, where it differs. Their runs resume with it.
    """

    decoded: Decoded
    classes: tuple[str, ...]
    parts: np.ndarray
    earlier_parts: np.ndarray | None = None
