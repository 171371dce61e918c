"""A folder of class folders, split or not."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wr_jax.experiments.config import DataConfig
from wr_jax.experiments.console import console
from wr_jax.experiments.data import images
from wr_jax.experiments.data.cache import cached
from wr_jax.experiments.data.layout import read_layout
from wr_jax.experiments.data.source import TEST, TRAIN, Source
from wr_jax.experiments.data.splits import choose_training
from wr_jax.experiments.errors import UserError


def read_folder(config: DataConfig, size: images.Size | None) -> Source:
    """Lists and splits the folder, and only then decodes it."""
    root = Path(config.data).expanduser().resolve()
    if not root.is_dir():
        raise UserError(
            f"--data {config.data} is not a folder. Give a folder of class folders, or one of digits, cifar100, "
            "caltech101 and imagenette."
        )
    classes, entries, skipped = read_layout(root)
    names, paths, labels, parts = zip(*entries, strict=True)
    if skipped:
        shown = ", ".join(sorted(skipped, key=os.path.isfile)[:3])
        console.print(
            f"Skipping {len(skipped)} files or folders that are hidden or not images of a class: {shown}"
            + ", ..." * (len(skipped) > 3)
        )
    if TEST not in parts:
        parts = np.where(choose_training(config, names, np.array(labels), classes), TRAIN, TEST)
    elif config.split_options:
        raise UserError(f"{root} is already split, so {config.split_options[0]} does not apply.")

    def examples() -> Iterator[tuple[np.ndarray, int]]:
        return zip(images.decode_all(paths, size or images.usual_size(paths)), labels, strict=True)

    stamp, first_seen = hashlib.sha256(), {}
    for path, part in zip(paths, parts, strict=True):
        status = os.stat(path)
        stamp.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
        other, its_part = first_seen.setdefault((status.st_dev, status.st_ino or path), (path, part))
        if its_part != part:
            raise UserError(f"{other} and {path} are one file, which would be in two splits. Remove one link to it.")
    return Source(cached(f"{root} {size}", stamp.hexdigest(), len(paths), examples), classes, np.array(parts))
