"""Which setting to try next."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from wr_jax._timing import FadingRate
from wr_jax.search._result import Setting, Trial

_RATES = (0.0, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 1.0)  # About even on a log scale.
_ATTEMPTS = 100  # A sampler that repeats itself this often has no new setting left.


def propose(
    layers: Sequence[str], epochs: int, trials: Sequence[Trial], seed: int, fade: FadingRate | None
) -> Setting | None:
    """A setting that `trials` lacks. It depends only on the arguments, so a resumed search goes the same way."""
    tried = [trial.setting for trial in trials]
    for opening in _openings(layers, epochs, fade):
        if opening not in tried:
            return opening
    space = _space(layers, epochs)
    study = _study(int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0]))
    for trial in trials[1:]:
        point = _point(layers, trial.setting)
        used = {name: space[name] for name in point}
        study.add_trial(optuna.trial.create_trial(params=point, distributions=used, value=trial.loss))
    for _ in range(_ATTEMPTS):
        asked = study.ask(space)
        point = asked.params
        rates = {layer: _RATES[point[f"rate {layer}"]] for layer in layers[-point["depth"] :]}
        setting = _setting(rates, point["every"], point["stop_epoch"], fade if point["fades"] else None)
        if setting not in tried:
            return setting
        study.tell(asked, trials[tried.index(setting)].loss)
    return None


def _openings(layers: Sequence[str], epochs: int, fade: FadingRate | None) -> Iterator[Setting]:
    """No resets; the fading rate, alone and with a little on earlier layers; then three forms of the paper's."""
    yield Setting({})
    last = dict.fromkeys(layers[-2:], 1.0)
    if fade:
        yield _setting(last, 1, epochs, fade)
        earlier = reversed(list(zip(layers[-3::-1], (0.04, 0.02, 0.01), strict=False)))
        yield _setting(dict(earlier) | last, 1, epochs, fade)
    stop_epoch = max(2, round(0.85 * epochs))
    for rate, every in ((1.0, 1), (0.3, 1), (1.0, _longest_period(epochs // 2))):
        yield _setting(dict.fromkeys(layers[-2:], rate), every, stop_epoch)


def _space(layers: Sequence[str], epochs: int) -> dict[str, BaseDistribution]:
    """Only the last `depth` layers are reset: early ones need the longest to recover."""
    return {
        "depth": IntDistribution(1, len(layers), log=True),
        "every": IntDistribution(1, _longest_period(epochs), log=True),
        "stop_epoch": IntDistribution(2, epochs),
        "fades": CategoricalDistribution([False, True]),
        **{f"rate {layer}": IntDistribution(0, len(_RATES) - 1) for layer in layers},
    }


def _longest_period(epochs: int) -> int:
    return max(1, epochs // 3)


def _setting(starts: dict[str, float], every: int, stop_epoch: int, fade: FadingRate | None = None) -> Setting:
    """One spelling for each behaviour: no rates of 0, and `stop_epoch` just after the last reset."""
    rates = {layer: dataclasses.replace(fade, start=rate) if fade else rate for layer, rate in starts.items() if rate}
    last = (min(stop_epoch, fade.stop_epoch if fade else stop_epoch) - 1) // every * every
    return Setting(rates, every, last + 1) if rates and last else Setting({})


def _point(layers: Sequence[str], setting: Setting) -> dict[str, Any]:
    reset = layers[min(map(layers.index, setting.rates)) :]
    rates = {f"rate {x}": int(np.abs(np.subtract(_RATES, setting.starts.get(x, 0))).argmin()) for x in reset}
    timing = {"every": setting.every, "stop_epoch": setting.stop_epoch, "fades": bool(setting.fade)}
    return {"depth": len(reset), **timing, **rates}


def _study(seed: int) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna announces every study.
    try:
        return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=6))
    finally:
        optuna.logging.set_verbosity(verbosity)
