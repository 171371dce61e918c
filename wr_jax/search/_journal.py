"""The file that lets a search resume. docs/settings.md describes the format."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wr_jax.files import write_json
from wr_jax.search._result import Setting, Trial

_FORMAT = 1


class SearchFileError(ValueError):
    """The file is not this search's. It is left as it is."""


def read_trials(file: Path, arguments: Mapping[str, Any]) -> list[Trial]:
    """The finished trials of the search that has these `arguments`."""
    if not file.exists():
        return []
    try:
        record = json.loads(file.read_bytes())
        if record["format"] != _FORMAT:
            raise SearchFileError(f"{file} has format {record['format']}, not {_FORMAT}. Upgrade wr-jax.")
        old = record["search"]
        changes = [f"{name} was {old[name]} and is now {new}" for name, new in arguments.items() if old[name] != new]
        if changes and record["trials"]:
            raise SearchFileError(f"{file} holds another search: {'; '.join(changes)}. Choose another place.")
        return [
            Trial(Setting(**t["setting"]), t["seed"], tuple(math.nan if x is None else float(x) for x in t["losses"]))
            for t in record["trials"]
        ]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise SearchFileError(f"{file} was not written by a search, or is damaged. Choose another place.") from None


def write_trials(file: Path, arguments: Mapping[str, Any], trials: Sequence[Trial]) -> None:
    """Replaces the file, atomically."""
    rows = [
        trial._asdict()
        | {"setting": trial.setting._asdict(), "losses": [x if math.isfinite(x) else None for x in trial.losses]}
        for trial in trials
    ]
    write_json(file, {"format": _FORMAT, "search": arguments, "trials": rows})
