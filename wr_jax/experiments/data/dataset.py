"""A data set, ready to train on."""

import dataclasses
import hashlib
from collections.abc import Collection
from typing import Any

import numpy as np

from wr_jax.experiments.config import PAPER_SIZES, DataConfig
from wr_jax.experiments.data.folder import read_folder
from wr_jax.experiments.data.named import read_digits, read_tfds
from wr_jax.experiments.data.source import TEST, TRAIN, VALIDATION, Source
from wr_jax.experiments.data.splits import hold_out
from wr_jax.experiments.errors import UserError


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a data set's uint8 images, with their labels. Indexing gives a smaller split."""

    images: np.ndarray
    rows: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> "Split":
        return Split(self.images, self.rows[index], self.labels[index])


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a data set.

    Attributes:
        validation: Empty unless the folder has one, or `with_validation` made one.
        fingerprint: A hash of the pixels, labels and splits. It does not depend on where the files are.
    """

    config: DataConfig
    classes: tuple[str, ...]
    train: Split
    test: Split
    validation: Split
    fingerprint: str

    def summary(self) -> str:
        """Its sizes, in a sentence."""
        height, width = self.train.images.shape[1:3]
        counts = f"{len(self.train):,} training and {len(self.test):,} test images"
        names = ", ".join(self.classes[:3]) + ", ..." * (len(self.classes) > 3)
        return f"{self.config.data}: {counts} of {height} x {width} pixels, in {len(self.classes)} classes ({names})."

    def with_validation(self, share: float) -> "Dataset":
        """With its own validation split, or else with `share` of each class moved there from training."""
        if len(self.validation):
            return self
        held = hold_out(self.train.labels, share, self.config.split_seed)
        if not held.any():
            raise UserError("No class has two training images, so none can be held out for validation.")
        return dataclasses.replace(self, train=self.train[~held], validation=self.train[held])


def load(config: DataConfig, resumed: Collection[str] = ()) -> Dataset:
    """Reads, checks and splits the data. Images are decoded only when the cache does not have them.

    Args:
        resumed: The fingerprints of runs that are to go on.
    """
    size: Any = config.image_size or PAPER_SIZES.get(config.published_as or "")
    if config.data in PAPER_SIZES:
        source = read_tfds(config, size)
    else:
        source = (read_digits if config.data == "digits" else read_folder)(config, size)
    if source.earlier_parts is not None:
        earlier = _split(config, source._replace(parts=source.earlier_parts))
        if earlier.fingerprint in resumed:
            return earlier
    return _split(config, source)


def _split(config: DataConfig, source: Source) -> Dataset:
    images, labels, digest = source.decoded

    random = np.random.RandomState([config.split_seed, 1])
    noisy = (source.parts == TRAIN) & (random.random_sample(len(labels)) < config.label_noise)
    labels = np.where(noisy, random.randint(len(source.classes), size=len(labels)), labels).astype("<i4")

    everything = Split(images, np.arange(len(labels)), labels)
    content = f"{digest} {images.shape}".encode() + labels.tobytes() + source.parts.astype(np.uint8).tobytes()
    train, test, validation = (everything[source.parts == part] for part in (TRAIN, TEST, VALIDATION))
    return Dataset(config, source.classes, train, test, validation, hashlib.sha256(content).hexdigest()[:16])
