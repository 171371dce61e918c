"""The file that lets a search resume. docs/settings.md describes the format."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wr_jax._timing import FadingRate
from wr_jax.files import write_json
from wr_jax.search._result import Result, Setting, Trial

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
            Trial(
                _from_json(**t["setting"]), t["seed"], tuple(math.nan if x is None else float(x) for x in t["losses"])
            )
            for t in record["trials"]
        ]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError):
        raise SearchFileError(f"{file} was not written by a search, or is damaged. Choose another place.") from None


def load_result(file: str | Path) -> Result:
    """What the search that wrote `file` has found so far, with the rematches that its leader has finished."""
    if not Path(file).exists():
        raise SearchFileError(f"{file} does not exist.")
    done = read_trials(Path(file), {})
    trials = tuple(trial for trial in done if trial.seed == done[0].seed)
    leader, later = trials and Result(trials).best.setting, done[1:]
    plain = {trial.seed: trial for trial in later if not trial.setting.rates}
    rivals = [trial for trial in later if trial.setting == leader and trial.setting.rates and trial.seed in plain]
    return Result(trials, tuple((plain[rival.seed], rival) for rival in rivals))


def write_trials(file: Path, arguments: Mapping[str, Any], trials: Sequence[Trial]) -> None:
    """Replaces the file, atomically."""
    rows = [
        trial._asdict()
        | {"setting": _to_json(trial.setting), "losses": [x if math.isfinite(x) else None for x in trial.losses]}
        for trial in trials
    ]
    write_json(file, {"format": _FORMAT, "search": arguments, "trials": rows})


def _to_json(setting: Setting) -> dict[str, Any]:
    timing = {"fade_over": fade.epochs, "steps_per_epoch": fade.steps_per_epoch} if (fade := setting.fade) else {}
    return setting._asdict() | {"rates": setting.starts} | timing


def _from_json(
    rates: dict[str, float], every: int, stop_epoch: Any, fade_over: Any = None, steps_per_epoch: Any = None
) -> Setting:
    faded = {layer: FadingRate(fade_over, rate, steps_per_epoch) for layer, rate in rates.items()}
    return Setting(faded if fade_over else rates, every, stop_epoch)
