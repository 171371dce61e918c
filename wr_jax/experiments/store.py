"""A run's folder. docs/command.md describes the format."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import platform
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

import wr_jax as wr
from wr_jax.experiments.config import Config, DataConfig, from_json
from wr_jax.experiments.errors import UserError
from wr_jax.experiments.history import History, from_csv, to_csv
from wr_jax.files import atomic, remove_partials, write_json, write_text

FORMAT = 1


class RunBusy(UserError):
    """Another process is writing the run."""


@dataclasses.dataclass(frozen=True)
class DataFacts:
    """What a run keeps of its data."""

    fingerprint: str
    image_size: tuple[int, int]
    train: int
    test: int
    classes: tuple[str, ...]


class Run:
    """Reads and writes one run's folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def exists(self) -> bool:
        """Whether a run has begun here."""
        return (self.folder / "config.json").exists()

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """The contents of `config.json`."""
        if not self.exists():
            raise UserError(f"{self.folder} is not a run's folder: it has no config.json.")
        return read_versioned(self.folder / "config.json")

    @property
    def config(self) -> Config:
        """How the run trains."""
        with refusing_damage(self.folder / "config.json"):
            fields = self.record["config"]
            if "method" not in fields and not fields["reset"]:
                fields = fields | {"every": 1, "stop_epoch": None}  # Release 0.1.0 stored these with no rates too.
            return from_json(Config, fields)

    @property
    def data(self) -> DataConfig:
        """How its data was asked for."""
        with refusing_damage(self.folder / "config.json"):
            return from_json(DataConfig, self.record["data"])

    @property
    def facts(self) -> DataFacts:
        """What that data was."""
        with refusing_damage(self.folder / "config.json"):
            return from_json(DataFacts, self.record["facts"])

    @property
    def versions(self) -> dict[str, str]:
        """Of the software and the device that began the run."""
        with refusing_damage(self.folder / "config.json"):
            return dict(self.record["versions"])

    @contextlib.contextmanager
    def writing(self, config: Config, data: DataConfig, facts: DataFacts) -> Iterator[None]:
        """Locks the folder, and begins the run or checks that it is this one."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise RunBusy(f"Another process is writing {self.folder}. Wait for it, or choose another --out.") from None
        with lock:
            if self.exists():
                self._check_same(config, data, facts)
            elif (self.folder / "history.csv").exists() or (self.folder / "checkpoint.npz").exists():
                raise UserError(f"{self.folder} holds results but no config.json. Choose another --out.")
            else:
                parts = {"config": config, "data": data, "facts": facts}
                record = {name: dataclasses.asdict(part) for name, part in parts.items()}
                write_json(self.folder / "config.json", {"format": FORMAT, **record, "versions": _versions()})
            remove_partials(self.folder)
            yield

    def _check_same(self, config: Config, data: DataConfig, facts: DataFacts) -> None:
        old, new = vars(self.config), vars(config)
        changes = [f"{name} was {old[name]} and is now {new[name]}" for name in new if old[name] != new[name]]
        if self.facts.fingerprint != facts.fingerprint:
            changes.append("the images, their size, labels or split differ")
        elif self.facts.classes != facts.classes:
            changes.append("the classes have other names")
        elif config.patience and self.data.split_seed != data.split_seed:
            changes.append("the validation split differs")
        faded = self.config.fade_over
        if faded and config.fade_over == config.patience != faded == self.config.patience and len(changes) == 2:
            raise UserError(
                f"{self.folder} holds a run that fades over {faded} epochs. To go on, add --fade-over {faded}."
            )
        if changes:
            raise UserError(f"{self.folder} holds another run: {'; '.join(changes)}. Choose another --out.")

    def history(self) -> History:
        """One row for each completed epoch."""
        path = self.folder / "history.csv"
        try:
            return from_csv(path.read_text(encoding="utf-8-sig")) if path.exists() else []
        except (ValueError, TypeError, KeyError):
            raise UserError(
                f"{path} was changed after it was written. Delete it and repeat the command that made the run, "
                "which restores it from the checkpoint."
            ) from None

    def save(self, state: Any, history: History) -> None:
        """The checkpoint holds the history too, so a kill between the two writes loses nothing."""
        text = to_csv(history)
        arrays: Any = _by_path(state)
        with atomic(self.folder / "checkpoint.npz") as file:
            np.savez(file, history=np.array(text), **arrays)
        write_text(self.folder / "history.csv", text)

    def has_checkpoint(self) -> bool:
        """Whether there are weights to resume from or to load."""
        return (self.folder / "checkpoint.npz").exists()

    def restore(self, like: Any) -> tuple[Any, History]:
        """The checkpoint's arrays at the paths of `like`, and its history."""
        with self._checkpoint() as saved:

            def load(like: Any) -> Any:
                return jax.tree.structure(like).unflatten(saved[name] for name in _by_path(like))

            is_old = any(name.endswith("/watch/pending") for name in saved.files)  # Of release 0.1 or 0.2.
            return wr.upgrade_state(load, like) if is_old else load(like), from_csv(saved["history"].item())

    def check_checkpoint(self) -> None:
        """Raises unless every array in the checkpoint is whole."""
        with self._checkpoint() as saved:
            if damaged := saved.zip.testzip():
                raise ValueError(f"{damaged} has changed")

    @contextlib.contextmanager
    def _checkpoint(self) -> Iterator[Any]:
        path = self.folder / "checkpoint.npz"
        try:
            with path.open("rb") as file, np.load(file) as saved:
                yield saved
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is missing or damaged ({error}). Restore it, or choose another --out.") from None

    def snapshot(self, epoch: int) -> Path:
        """Where the weights after `epoch` are kept, as one flat array, when an analysis asks for them."""
        return self.folder / "snapshots" / f"{epoch}.npy"


def fingerprints_in(out: Path) -> set[str]:
    """Those of the data that the run or the experiments in `out` began with."""
    records = [*out.glob("config.json"), *out.glob("runs/*/seed*/config.json")]
    return {Run(path.parent).facts.fingerprint for path in records}


@contextlib.contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Names the file if its contents cannot be read as we wrote them."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} was not written by wr-jax, or is damaged ({error!r}).") from None


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON record of ours, in a format that this release knows."""
    with refusing_damage(path):
        record = json.loads(path.read_bytes())
        version = record["format"]
    if version != FORMAT:
        raise UserError(f"{path} has format {version}, and this wr-jax reads format {FORMAT}. Upgrade wr-jax.")
    return record


def _by_path(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def _versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("wr-jax", "jax", "flax", "optax", "numpy")}
    return {"python": platform.python_version(), **packages, "device": jax.devices()[0].device_kind}
