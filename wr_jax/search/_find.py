"""The search's loop."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wr_jax._arguments import whole_number
from wr_jax._timing import fading_rate
from wr_jax.search._journal import read_trials, write_trials
from wr_jax.search._result import Result, Setting, Trial
from wr_jax.search._space import propose

PATIENCE = 15
Train = Callable[[Setting, int, int], Iterable[Any]]


def find_setting(
    train: Train,
    layers: Sequence[str],
    *,
    epochs: int,
    steps_per_epoch: int | None = None,
    trials: int = 20,
    rematches: int = 3,
    seed: int = 0,
    patience: int = PATIENCE,
    fades: bool = True,
    file: str | Path | None = None,
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> Result:
    """Finds the layers, rates, fade, period and `stop_epoch` with the lowest validation loss.

    No resets is tried first, and then `wr.fading_rate` on the last two layers.

    Args:
        train: `train(setting, epochs, seed)` trains a new model, and returns or yields its validation loss after
            each epoch. Keep the test set out of it.
        layers: Patterns for the layers that may be reset, from the input to the output.
        epochs: The length of a trial. Resets win late, so use the length that you will train for.
        steps_per_epoch: The number of updates in an epoch, for `wr.fading_rate`.
        trials: The number of settings to try, with those already in `file`.
        rematches: The lowest of many trials may owe its place to luck. So it must then beat no resets with each of
            this many new seeds.
        seed: Of the choice of settings, and of the trials. The rematches take the next seeds.
        patience: If `train` yields, a trial ends this many epochs after its last reset and its lowest loss. It is
            never cut for being behind another. If your learning rate falls late, pass `epochs`.
        fades: Whether to try rates that fade. Those are schedules, which `wr.reset_if_due` and `wr.weights_reset`
            take. If `train` needs plain numbers, pass False.
        file: Keeps each finished trial, so that the same call resumes. Use a new file for a new model or data.
        on_trial: Receives each new trial.

    Examples:
        >>> def train(setting, epochs, seed):
        ...     return [2 - setting.starts.get("head", 0)] * epochs
        >>> find_setting(train, ["head"], epochs=10, trials=3).best.setting
        Setting(rates={'head': wr.fading_rate(10, 1.0)}, every=1, stop_epoch=9)
    """
    names = list(layers)
    if isinstance(layers, str | set | frozenset) or not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"`layers` must be patterns in order, such as ['Dense_0', 'Dense_1'], not {layers!r}.")
    if len(set(names)) < len(names):
        raise ValueError(f"`layers` has a pattern twice: {names}.")
    epochs, trials = whole_number("epochs", epochs, least=2), whole_number("trials", trials, least=2)
    seed, patience = whole_number("seed", seed, least=0), whole_number("patience", patience, least=1)
    rematches = whole_number("rematches", rematches, least=0)
    fade = fading_rate(epochs, steps_per_epoch=steps_per_epoch) if fades else None

    arguments = {"layers": names, "epochs": epochs, "seed": seed, "patience": patience}
    done = [] if file is None else read_trials(Path(file), arguments)

    def save() -> None:
        if file is not None:
            write_trials(Path(file), arguments, done)

    def run(setting: Setting, seed: int) -> Trial:
        if known := next((trial for trial in done if (trial.setting, trial.seed) == (setting, seed)), None):
            return known
        save()  # A place that cannot be written fails before the training, not after it.
        done.append(_try(train, setting, epochs, seed, patience))
        save()
        on_trial(done[-1])
        return done[-1]

    tried = [trial for trial in done if trial.seed == seed]
    while len(tried) < trials and (setting := propose(names, epochs, tried, seed, fade)) is not None:
        tried.append(run(setting, seed))
    leader = Result(tuple(tried)).best.setting
    seeds = range(seed + 1, seed + 1 + rematches) if leader.rates else ()
    return Result(tuple(tried), tuple((run(Setting({}), other), run(leader, other)) for other in seeds))


def _try(train: Train, setting: Setting, epochs: int, seed: int, patience: int) -> Trial:
    given = train(setting._replace(rates=dict(setting.rates)), epochs, seed)
    if not isinstance(given, Iterable) or isinstance(given, Mapping) or getattr(given, "ndim", 1) == 0:
        raise TypeError(f"`train` must give the validation loss after each epoch, but it returned {given!r:.80}.")
    trial, lazy = Trial(setting, seed, ()), iter(given) is given
    for loss in itertools.islice(given, epochs + 1):
        if np.ndim(loss) or loss is None:
            raise TypeError(f"`train` must give one number for each epoch, but it gave {loss!r:.80}.")
        trial = trial._replace(losses=(*trial.losses, float(loss)))
        # No resets runs to the end, so a late gain, such as from a falling learning rate, is not put down to resets.
        settled = max(trial.epoch or 0, setting.stop_epoch or epochs)
        if lazy and (not math.isfinite(loss) or epochs > len(trial.losses) >= settled + patience):
            return trial
    if len(trial.losses) != epochs and all(map(math.isfinite, trial.losses)):
        found = "more" if len(trial.losses) > epochs else len(trial.losses)
        raise ValueError(f"`train` must give one validation loss for each of the {epochs} epochs, but it gave {found}.")
    return trial
