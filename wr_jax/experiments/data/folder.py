"""A folder of class folders, split or not."""

import concurrent.futures
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wr_jax.experiments.config import DataConfig, UserError
from wr_jax.experiments.data import images
from wr_jax.experiments.data.cache import cached
from wr_jax.experiments.data.source import TEST, TRAIN, VALIDATION, Source
from wr_jax.experiments.data.splits import choose_training, normal


def read_folder(config: DataConfig, size: images.Size | None) -> Source:
    """Lists and splits the folder, and only then decodes it."""
    root = Path(config.data).expanduser().resolve()
    if not root.is_dir():
        raise UserError(
            f"--data {config.data} is not a folder. Give a folder of class folders, or one of digits, cifar100, "
            "caltech101 and imagenette."
        )
    folders = _parts(root)
    classes = tuple(_subfolders(folders[TRAIN]))
    if len(classes) < 2:
        raise UserError(f"{folders[TRAIN]} must hold a folder of images for each class, and at least two of them.")
    label_of = {name: label for label, name in enumerate(classes)}

    paths, names, labels, parts = [], [], [], []
    for part, folder in folders.items():
        for name, class_folder in _subfolders(folder).items():
            found = sorted((normal(inner), path) for inner, path in _images(str(class_folder), name))
            if not found and part == TRAIN:
                raise UserError(f"The class folder {class_folder} holds no images. Fill or remove it.")
            if found and name not in label_of:
                raise UserError(f"The class of {class_folder} is not in {folders[TRAIN]}. Rename or remove it.")
            names += [inner for inner, _ in found]
            paths += [path for _, path in found]
            labels += [label_of[name] for _ in found]
            parts += [part] * len(found)
        if part not in parts:
            raise UserError(f"{folder} holds no class folders with images. Sort its images by class, or move it.")

    if TEST not in folders:
        parts = np.where(choose_training(config, names, np.array(labels), classes), TRAIN, TEST)
    elif config.split_options:
        raise UserError(f"{root} is already split, so {config.split_options[0]} does not apply.")

    def examples() -> Iterator[tuple[np.ndarray, int]]:
        to = size or images.usual_size(paths)
        with concurrent.futures.ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for start in range(0, len(paths), 256):  # In blocks, so that decoding never runs far ahead.
                block = slice(start, start + 256)
                yield from zip(pool.map(lambda path: images.decode(path, to), paths[block]), labels[block], strict=True)

    stamp = hashlib.sha256()
    for path in paths:
        status = os.stat(path)
        stamp.update(os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"))
    return Source(cached(f"{root} {size}", stamp.hexdigest(), len(paths), examples), classes, np.array(parts))


def _parts(root: Path) -> dict[int, Path]:
    """The folder of each part. With no `test`, the validation folder stands in for it."""
    folders = {name.lower(): path for name, path in _subfolders(root).items()}
    # A class may be called "train", too: it holds images, where a part holds folders.
    train = next((folders[n] for n in ("train", "training") if n in folders and _subfolders(folders[n])), None)
    if train is None:
        return {TRAIN: root}
    held_out = [folders[name] for name in ("test", "testing", "val", "valid", "validation") if name in folders]
    return dict(zip((TRAIN, TEST, VALIDATION), (train, *held_out), strict=False))


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in folder.iterdir():
        if path.is_dir() and not _is_junk(path.name) and found.setdefault(normal(path.name), path) != path:
            raise UserError(
                f"{folder} has two folders called {path.name!r}, with differently coded accents. Merge them."
            )
    return dict(sorted(found.items()))


def _images(folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    """The images at any depth: each one's name from its class on, and its path."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_junk(entry.name):
                continue
            if entry.is_dir():
                yield from _images(entry.path, f"{prefix}/{entry.name}")
            elif entry.name.lower().endswith(images.SUFFIXES):
                yield f"{prefix}/{entry.name}", entry.path
