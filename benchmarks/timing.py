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

    def cells(self):
        if self.theirs is None:
            return self.work, "", _time(self.ours), "", "", "", self.note
        if self.cost:
            ratio = self.ours / self.theirs
            shown, target, met = f"{ratio:.2f}x the time", f"at most {self.cost}x", ratio <= self.cost
        else:
            ratio = self.theirs / self.ours
            shown, target, met = f"{ratio:.1f}x faster", f"{self.speedup}x" * bool(self.speedup), ratio >= (self.speedup or 0)
        return self.work, self.peer, _time(self.ours), _time(self.theirs), shown, target + ("" if met else ", **missed**"), self.note


def _time(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def seconds(fn):
    start = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - start


def race(*rivals, rounds=7):
    """The median time of each function, after one call to warm up."""
    for rival in rivals:
        seconds(rival)
    times = [[] for _ in rivals]
    for number in range(rounds):
        for at in range(len(rivals))[:: -1 if number % 2 else 1]:
            times[at].append(seconds(rivals[at]))
    return [statistics.median(each) for each in times]


def looped(step, state, *args, calls=1):
    """A function that feeds `step` its own result, as a donating loop does."""
    held = [state]

    def run():
        for _ in range(calls):
            held[0] = step(held[0], *args)
        return held[0]

    return run
