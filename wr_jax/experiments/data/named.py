"""Data sets that are asked for by name."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from wr_jax.experiments.config import DataConfig
from wr_jax.experiments.data.cache import Decoded, cached
from wr_jax.experiments.data.images import Size, resize
from wr_jax.experiments.data.source import TEST, TRAIN, Source
from wr_jax.experiments.data.splits import caltech101_training, choose_training
from wr_jax.experiments.errors import UserError

# The name in TensorFlow Datasets, and the split that the paper tests on.
_TFDS = {
    "cifar100": ("cifar100", "test"),
    "caltech101": ("caltech101", "test"),
    "imagenette": ("imagenette/320px-v2", "validation"),
}
# TFDS lowers the names of these folders of Caltech-101.
_CAPITALS = {name.lower(): name for name in ("BACKGROUND_Google", "Faces", "Faces_easy", "Leopards", "Motorbikes")}


def read_digits(config: DataConfig, size: Size | None) -> Source:
    """The 1,797 digits of 8 x 8 pixels that come with scikit-learn. By default half are for testing."""
    from sklearn.datasets import load_digits

    levels, labels = map(np.asarray, load_digits(return_X_y=True))
    grey = np.round(levels.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    images = np.stack([resize(Image.fromarray(image), size or (8, 8)) for image in grey])
    classes, names = tuple("0123456789"), [f"{label}/{row}" for row, label in enumerate(labels)]
    config = config if config.split_options else dataclasses.replace(config, test_share=0.5)
    parts = np.where(choose_training(config, names, labels, classes), TRAIN, TEST)
    return Source(
        Decoded(images, labels.astype(np.int32), hashlib.sha256(images.tobytes()).hexdigest()), classes, parts
    )


def read_tfds(config: DataConfig, size: Size) -> Source:
    """One of the paper's data sets, which TensorFlow Datasets downloads."""
    if config.split_options:
        raise UserError(f"{config.data} is already split, so {config.split_options[0]} does not apply.")
    try:
        import tensorflow as tf
        import tensorflow_datasets as tfds
    except ModuleNotFoundError as error:
        raise UserError(
            f"--data {config.data} needs the extra `tfds` (missing: {error.name}). In a clone of the project, run: "
            f'pip install ".[tfds]". For a folder of that name, write ./{config.data}.'
        ) from None
    tf.config.set_visible_devices([], "GPU")  # Or TensorFlow takes the memory that JAX needs.

    name, test = _TFDS[config.data]
    builder: Any = tfds.builder(name)
    try:
        builder.download_and_prepare()
    except Exception as error:  # A download, a checksum and an archive each fail in their own way.
        raise UserError(
            f"TensorFlow Datasets could not prepare {name} ({error}). If you have it as a folder of images, use "
            f"--data FOLDER --paper {config.data}."
        ) from None

    def examples() -> Iterator[tuple[np.ndarray, int]]:
        for split in ("train", test):
            for image, label in tfds.as_numpy(builder.as_dataset(split, as_supervised=True)):
                yield resize(Image.fromarray(image), size), int(label)

    counts = [builder.info.splits[split].num_examples for split in ("train", test)]
    stamp = f"{builder.info.full_name} {counts} {(builder.data_path / 'dataset_info.json').stat().mtime}"
    decoded = cached(f"{builder.data_dir} {size}", stamp, sum(counts), examples)
    classes, parts = tuple(builder.info.features["label"].names), np.repeat([TRAIN, TEST], counts)
    if config.data != "caltech101":
        return Source(decoded, classes, parts)
    # TFDS chooses the training images in the order of the file system, so its split differs between machines.
    undecoded = {"image": tfds.decode.SkipDecoding()}
    rows = [
        row
        for split in ("train", test)
        for row in tfds.as_numpy(builder.as_dataset(split, decoders=undecoded).map(_name))
    ]
    names = [f"{_CAPITALS.get(classes[label], classes[label])}/{file.decode()}" for label, file in rows]
    return Source(decoded, classes, np.where(caltech101_training(names), TRAIN, TEST), parts)


def _name(example: Any) -> Any:
    return example["label"], example["image/file_name"]
