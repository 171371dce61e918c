"""Which file of a folder is an image of which class, in which part of the data."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from wr_jax.experiments.data.images import SUFFIXES
from wr_jax.experiments.data.source import TEST, TRAIN, VALIDATION
from wr_jax.experiments.data.splits import normal
from wr_jax.experiments.errors import UserError

_PART_WORDS = {TRAIN: "train|training", TEST: "test|testing", VALIDATION: "val|valid|validation|eval|dev"}
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


class Entry(NamedTuple):
    """An image. `name` is its path from its class folder on, such as `cat/1.jpg`."""

    name: str
    path: str
    label: int
    part: int


class Layout(NamedTuple):
    """The classes, the images in a fixed order, and the files and folders that are not used."""

    classes: tuple[str, ...]
    entries: list[Entry]
    skipped: list[str]


def read_layout(root: Path) -> Layout:
    """Lists a folder without opening any image. If it is not split, all of it is the part `TRAIN`."""
    folders = _parts(root)
    classes = tuple(_subfolders(folders[TRAIN]))
    if len(classes) < 2:
        raise UserError(f"{folders[TRAIN]} must hold a folder of images for each class, and at least two of them.")
    _refuse_numbered_parts({root, folders[TRAIN]}, classes)
    labels, entries = {name: label for label, name in enumerate(classes)}, []
    skipped = [str(p) for p in _visible(root) if p not in folders.values()] if folders[TRAIN] != root else []

    for part, folder in folders.items():
        skipped += [str(path) for path in _visible(folder) if not _is_subfolder(path)]
        for name, class_folder in _subfolders(folder).items():
            files = sorted(_files(str(class_folder), name))
            found = [file for file in files if _is_image(file[0])]
            skipped += [path for inner, path in files if not _is_image(inner)]
            if not found and part == TRAIN:
                raise UserError(f"The class folder {class_folder} holds no images. Fill it, or move it away.")
            if found and name not in labels:
                raise UserError(f"The class of {class_folder} is not in {folders[TRAIN]}. Rename it, or move it away.")
            entries += [Entry(inner, path, labels[name], part) for inner, path in found]
        if entries[-1].part != part:
            raise UserError(f"{folder} holds no class folders with images. Sort its images by class, or move it.")
    return Layout(classes, entries, skipped)


def _parts(root: Path) -> dict[int, Path]:
    """The folder of each part. With no `test`, the validation folder stands in for it."""
    folders = _subfolders(root)
    named = {
        part: [
            folders[name]
            for name in sorted(folders, key=len)
            if re.search(rf"(?<![a-z])({words})(set|data)?(?![a-z])", name.lower())
        ]
        for part, words in _PART_WORDS.items()
    }
    # A class may be called "train", too: it holds images, where a part holds folders.
    train = next((path for path in named[TRAIN] if _subfolders(path)), None)
    # `train_val` holds the images of `val` as well, so neither is held out from it.
    others = [part for part in (TEST, VALIDATION) if train not in named[part]]
    firsts = (next((path for path in named[part] if path not in named[TRAIN]), None) for part in others)
    held_out = list(dict.fromkeys(filter(None, firsts)))
    if train is None:
        if named[TRAIN] and held_out and len(folders) == 1 + len(held_out):
            raise UserError(f"{named[TRAIN][0]} holds no class folders. Sort its images into a folder for each class.")
        return {TRAIN: root}
    for other in folders.values() if not held_out else ():
        is_part = any(other in paths for paths in named.values())
        if not is_part and any(_is_image(name) for name, _ in _files(str(other), "")):
            raise UserError(
                f"It is not clear whether {train} is a class or the training split. If it is the split, rename "
                f"{other} to `test`, or give --data {train}. If it is a class, move its images out of its subfolders."
            )
    return dict(zip((TRAIN, TEST, VALIDATION), (train, *held_out), strict=False))


def _refuse_numbered_parts(folders: set[Path], classes: tuple[str, ...]) -> None:
    """Large downloads come as `images_part_1`, `images_part_2` and so on, with the labels in a table."""
    tables = [path for folder in folders for path in _visible(folder) if path.suffix.lower() in _TABLES]
    stem, *rest = {re.sub(r"\d+", "", name.lower()) for name in classes}
    if tables and not rest and re.search(r"(?<![a-z])(images?|imgs?|part|batch|shard|chunk|fold)(?![a-z])", stem):
        raise UserError(
            f"{classes[0]} and {classes[1]} look like parts of one download, with the labels in {min(tables)}. Sort "
            "the images into a folder for each label. If these folders are the classes, move that file away."
        )


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.rpartition("/")[2].startswith(".")


def _is_subfolder(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith(".")


def _is_junk(name: str) -> bool:
    """What operating systems leave behind. It is not even counted as skipped."""
    return name.startswith("._") or name in (".DS_Store", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _is_junk(path.name))


def _subfolders(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in filter(_is_subfolder, _visible(folder)):
        if found.setdefault(normal(path.name), path) != path:
            raise UserError(f"{folder} has two folders called {path.name!r}, with differently coded accents.")
    return dict(sorted(found.items()))


def _files(folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    """The files and hidden folders at any depth: each one's name from `prefix` on, and its path."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_junk(entry.name):
                continue
            if entry.is_dir() and not entry.name.startswith("."):
                yield from _files(entry.path, f"{prefix}/{entry.name}")
            else:
                yield normal(f"{prefix}/{entry.name}"), entry.path
