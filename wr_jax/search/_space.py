"""Which setting to try next."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution

from wr_jax.search._result import Setting, Trial

_TENTHS = 10
_ATTEMPTS = 100  # A sampler that repeats itself this often has no new setting left.


def propose(layers: Sequence[str], epochs: int, trials: Sequence[Trial], seed: int) -> Setting | None:
    """A setting that `trials` lacks. It depends only on the arguments, so a resumed search goes the same way."""
    tried = [trial.setting for trial in trials]
    if opening := next((setting for setting in _openings(layers, epochs) if setting not in tried), None):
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
        rates = {layer: point[f"rate {layer}"] / _TENTHS for layer in layers[-point["depth"] :]}
        if (setting := _setting(rates, point["every"], point["stop_epoch"])) not in tried:
            return setting
        study.tell(asked, trials[tried.index(setting)].loss)
    return None


def _openings(layers: Sequence[str], epochs: int) -> Iterator[Setting]:
    """No resets; then the paper's setting with time to settle at the end, more gently, and more rarely."""
    yield Setting({})
    stop_epoch = max(2, round(0.85 * epochs))
    for rate, every in ((1.0, 1), (0.3, 1), (1.0, _longest_period(epochs // 2))):
        yield _setting(dict.fromkeys(layers[-2:], rate), every, stop_epoch)


def _space(layers: Sequence[str], epochs: int) -> dict[str, BaseDistribution]:
    """Only the last `depth` layers are reset: early ones need the longest to recover."""
    return {
        "depth": IntDistribution(1, len(layers), log=True),
        "every": IntDistribution(1, _longest_period(epochs), log=True),
        "stop_epoch": IntDistribution(2, epochs),
        **{f"rate {layer}": IntDistribution(0, _TENTHS) for layer in layers},
    }


def _longest_period(epochs: int) -> int:
    return max(1, epochs // 3)


def _setting(rates: dict[str, float], every: int, stop_epoch: int) -> Setting:
    """One spelling for each behaviour: no rates of 0, and `stop_epoch` just after the last reset."""
    rates = {layer: rate for layer, rate in rates.items() if rate}
    last = (stop_epoch - 1) // every * every
    return Setting(rates, every, last + 1) if rates and last else Setting({})


def _point(layers: Sequence[str], setting: Setting) -> dict[str, Any]:
    reset = layers[min(map(layers.index, setting.rates)) :]
    rates = {f"rate {layer}": round(setting.rates.get(layer, 0) * _TENTHS) for layer in reset}
    return {"depth": len(reset), "every": setting.every, "stop_epoch": setting.stop_epoch, **rates}


def _study(seed: int) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # Optuna announces every study.
    try:
        return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=6))
    finally:
        optuna.logging.set_verbosity(verbosity)
