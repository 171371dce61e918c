"""Chooses the training images of a data set that is not split."""

import itertools
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from wr_jax.experiments.config import DataConfig
from wr_jax.experiments.errors import UserError


def choose_training(config: DataConfig, names: Sequence[str], labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """A mask of the training images. `names` are paths such as `class/file.jpg`."""
    if config.train_list is not None:
        chosen = _listed(Path(config.train_list), names)
    elif (count := config.train_per_class) is not None:
        sizes = np.bincount(labels)
        if sizes.min() < count:
            name = classes[int(sizes.argmin())]
            raise UserError(f"--train-per-class is {count}, but class {name!r} has only {sizes.min()} images.")
        chosen = _stratified(labels, lambda size: count, config.split_seed)
    elif config.paper == "caltech101" and config.test_share is None:
        chosen = caltech101_training(names)
    else:
        chosen = ~hold_out(labels, config.test_share or 0.2, config.split_seed)
    if missing := set(range(len(classes))) - set(labels[chosen].tolist()):
        raise UserError(f"--train-list names no image of class {classes[min(missing)]!r}. Add one, or move the class.")
    if chosen.all():
        raise UserError(f"The split of {config.data} leaves no image to test on. Add images, or train on fewer.")
    return chosen


def hold_out(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of `share` of each class: at least one image, but never a class's last."""
    return _stratified(labels, lambda size: min(size - 1, max(1, round(share * size))), seed)


def normal(name: str) -> str:
    """macOS writes an accent as two characters, other systems as one."""
    return unicodedata.normalize("NFC", name)


def _stratified(labels: np.ndarray, count: Callable[[int], int], seed: int) -> np.ndarray:
    # RandomState, unlike Generator, promises the same stream in every NumPy.
    random, chosen = np.random.RandomState(seed), np.zeros(len(labels), bool)
    for rows in np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1]):
        chosen[random.permutation(rows)[: count(len(rows))]] = True
    return chosen


def caltech101_training(names: Sequence[str]) -> np.ndarray:
    """The split of TensorFlow Datasets on sorted files. It counts the stray file `tmp` among the candidates."""
    random, chosen = np.random.RandomState(1234), set()
    for name, group in itertools.groupby(sorted(names, key=lambda x: x.split("/", 1)), lambda x: x.split("/")[0]):
        files = list(group)
        if len(files) < 30:
            raise UserError(f"Class {name!r} has {len(files)} images, so this is not Caltech-101. Drop --paper.")
        files += ["BACKGROUND_Google/tmp"] if name == "BACKGROUND_Google" else []
        chosen.update(random.choice(files, 30, replace=False))
    return np.array([name in chosen for name in names])


def _listed(path: Path, names: Sequence[str]) -> np.ndarray:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"--train-list {path} cannot be read as UTF-8 text ({error}).") from None
    rows, chosen = {name: row for row, name in enumerate(names)}, np.zeros(len(names), bool)
    for number, line in enumerate(lines, 1):
        name = normal(str(PurePosixPath(line.strip().strip('"').replace("\\", "/"))))
        if name in rows:
            chosen[rows[name]] = True
        elif line.strip() and not line.startswith("#"):
            raise UserError(f"{path}, line {number}: {line!r} is no image of the folder. Write it like {names[0]!r}.")
    return chosen
