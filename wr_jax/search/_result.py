"""What a search tried, and what it found."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from wr_jax._timing import FadingRate


class Setting(NamedTuple):
    """The arguments of `wr.weights_reset` or `wr.reset_if_due` that a search chooses. No `rates` is no resets.

    The rates are either all numbers, or all schedules from `wr.fading_rate`.
    """

    rates: Mapping[str, float | FadingRate]
    every: int = 1
    stop_epoch: int | None = None

    @property
    def starts(self) -> dict[str, float]:
        """Each layer's rate before any fade."""
        return {layer: rate.start if isinstance(rate, FadingRate) else rate for layer, rate in self.rates.items()}

    @property
    def fade(self) -> FadingRate | None:
        """One of the fading rates, if they fade. They differ only in their `start`."""
        return next((rate for rate in self.rates.values() if isinstance(rate, FadingRate)), None)

    def __str__(self) -> str:
        rates = " ".join(f"{layer}={rate}" for layer, rate in self.starts.items()) + ", fading" * bool(self.fade)
        return f"{rates}, every {self.every}, stop_epoch {self.stop_epoch}" if rates else "no resets"


class Trial(NamedTuple):
    """A setting, and its validation loss after each epoch that it trained with one seed."""

    setting: Setting
    seed: int
    losses: tuple[float, ...]

    @property
    def epoch(self) -> int | None:
        """The epoch with the lowest loss. Epochs before the first reset say nothing of a setting, and do not count."""
        first = self.setting.every + 1 if self.setting.rates else 1
        finite = [(loss, epoch) for epoch, loss in enumerate(self.losses, 1) if epoch >= first and math.isfinite(loss)]
        return min(finite)[1] if finite else None

    @property
    def loss(self) -> float:
        """The loss of that epoch, or infinity."""
        return self.losses[self.epoch - 1] if self.epoch else math.inf


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """A search's trials. Prints as a table, a verdict and the lines to paste.

    Attributes:
        trials: In the order run, all with one seed. The first has no resets.
        rematches: For each further seed, a trial with no resets and one with the leading setting.
    """

    trials: tuple[Trial, ...]
    rematches: tuple[tuple[Trial, Trial], ...] = ()

    @property
    def ranked(self) -> list[Trial]:
        """The trials from the lowest loss up. No resets wins a tie."""
        return sorted(self.trials, key=lambda trial: trial.loss)

    @property
    def best(self) -> Trial:
        """The trial with the lowest loss, if its setting won every rematch. Otherwise the one with no resets."""
        return self.ranked[0] if all(rival.loss < plain.loss for plain, rival in self.rematches) else self.trials[0]

    def __repr__(self) -> str:
        def row(*cells: Any) -> str:
            return "{:>15}  {:>8}  {:>7}  {}".format(*cells)

        lines = [row("validation loss", "at epoch", "trained", "setting")]
        lines += [row(f"{t.loss:.4f}", t.epoch or "", len(t.losses), t.setting) for t in self.ranked]
        if self.rematches:
            scores = ", ".join(f"{rival.loss:.4f} against {plain.loss:.4f}" for plain, rival in self.rematches)
            lines += ["", f"The leader against no resets, with new seeds: {scores}."]
        return "\n".join([*lines, "", self._verdict()])

    def _verdict(self) -> str:
        best, plain = self.best, self.trials[0]
        if best.epoch is None:
            return "No setting reached a finite loss reliably. Check the training function."
        if best is plain:
            won = sum(rival.loss < other.loss for other, rival in self.rematches)
            why = f"No gain from resets is reliable: the leader won {won} of {len(self.rematches)} rematches"
            return f"{why if self.rematches else 'No resets is best'}. Train without them, to epoch {plain.epoch}."
        rates, every, stop_epoch = best.setting
        return (
            f"Resets win{'' if self.rematches else ', with one seed only'}. Train to epoch {best.epoch} with:\n\n"
            f"    rates = {dict(rates)!r}\n"
            f"    timing = dict(steps_per_epoch=batches_per_epoch, every={every}, stop_epoch={stop_epoch})\n"
            "    tx = optax.chain(optimizer, wr.weights_reset(rates, initializers, rng=rng, **timing))"
        )
