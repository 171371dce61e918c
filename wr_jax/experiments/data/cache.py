"""Decoded images on disk, so that memory does not grow with the data set."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from wr_jax.experiments.console import progress_bar
from wr_jax.files import atomic, remove_partials, write_json


class Decoded(NamedTuple):
    """A data set's pixels (count, height, width, 3), its labels, and a hash of the pixels."""

    images: np.ndarray
    labels: np.ndarray
    digest: str


def cached(source: str, stamp: str, count: int, examples: Callable[[], Iterable[tuple[np.ndarray, int]]]) -> Decoded:
    """Memory-maps the `count` (image, label) pairs of `source`. A new `stamp` or damage rebuilds the cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home / "wr-jax" / hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    index, pixels = folder / "index.json", folder / "pixels.uint8"
    with filelock.FileLock(folder / ".lock"):
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            entry = json.loads(index.read_bytes())
            with pixels.open("rb") as file:
                if entry["stamp"] == stamp and hashlib.file_digest(file, "sha256").hexdigest() == entry["digest"]:
                    return _mapped(pixels, entry, count)
        index.unlink(missing_ok=True)
        remove_partials(folder)
        digest, labels, shape = hashlib.sha256(), [], ()
        with atomic(pixels) as file, progress_bar() as bar:
            for image, label in bar.track(examples(), count, description="Decoding"):
                data, shape = image.tobytes(), image.shape
                file.write(data)
                digest.update(data)
                labels.append(label)
        entry = {"source": source, "stamp": stamp, "digest": digest.hexdigest(), "shape": shape, "labels": labels}
        write_json(index, entry)
        return _mapped(pixels, entry, count)


def _mapped(pixels: Path, entry: dict[str, Any], count: int) -> Decoded:
    images = np.memmap(pixels, np.uint8, "r", shape=(count, *entry["shape"]))
    return Decoded(images, np.array(entry["labels"], np.int32).reshape(count), entry["digest"])
