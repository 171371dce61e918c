"""Times rivals in turns, so that the machine's drift hits them alike."""

import statistics
import time
from typing import NamedTuple

import jax


class Row(NamedTuple):
    """Our time and the peer's, in seconds. The target is the least speed-up, or the greatest relative cost."""

    work: str
    peer: str
    ours: float
    theirs: float | None = None
    speedup: float | None = None
    cost: float | None = None
    note: str = ""

    def __str__(self):
        return f"| {' | '.join(self._cells())} |"

    def _cells(self):
        if self.theirs is None:
            return self.work, "", _time(self.ours), "", "", "", self.note
        ratio = self.ours / self.theirs
        shown = f"{1 / ratio:.1f}x faster" if ratio < 0.9 else f"{ratio:.2f}x the time"
        target = f"at most {self.cost}x" if self.cost else f"{self.speedup}x faster" if self.speedup else ""
        missed = ratio > (self.cost or 1 / self.speedup) if target else False
        return (
            self.work,
            self.peer,
            _time(self.ours),
            _time(self.theirs),
            shown,
            target + ", **missed**" * missed,
            self.note,
        )


def _time(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def seconds(fn):
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def race(*rivals, rounds=7):
    """The median time of each function, after one call to warm up."""
    times = [[seconds(rival)] for rival in rivals]
    for number in range(rounds):
        for at in range(len(rivals))[:: -1 if number % 2 else 1]:
            times[at].append(seconds(rivals[at]))
            # XLA frees temporaries after it returns. That must not run in the next rival's time.
            time.sleep(min(0.2, times[at][-1] / 3))
    return [statistics.median(each[1:]) for each in times]


def looped(step, state, *args, calls=1):
    """A function that feeds `step` its own result, as a donating loop does."""
    held = [state]

    def run():
        for _ in range(calls):
            held[0] = step(held[0], *args)
        return held[0]

    return run
