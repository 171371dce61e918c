"""Times rivals in turns, so that the machine's drift hits them alike."""

import math
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

ON_CPU = jax.default_backend() == "cpu"


class Row(NamedTuple):
    """Our time and the peer's, in seconds. The target is the least speed-up, or the greatest relative cost."""

    work: str
    peer: str
    ours: float
    theirs: float | None = None
    speedup: float | None = None
    cost: float | None = None
    note: str = ""

    def show(self):
        """Prints the row of the table. A missed target goes to the standard error."""
        cells = self.work, "", _time(self.ours), "", "", self.note
        if self.theirs is not None:
            ratio = self.ours / self.theirs
            shown = f"{1 / ratio:.1f}x faster" if ratio < 0.9 else f"{ratio:.2f}x the time"
            cells = self.work, self.peer, _time(self.ours), _time(self.theirs), shown, self.note
            if (self.cost and ratio > self.cost) or (self.speedup and ratio > 1 / self.speedup):
                target = f"at most {self.cost}x" if self.cost else f"{self.speedup}x faster"
                print(f"Missed: {self.work}: {shown}, not {target}.", file=sys.stderr)
        print(f"| {' | '.join(cells)} |")


def _time(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def seconds(fn, calls=1):
    start = time.perf_counter()
    for _ in range(calls):
        result = fn()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def race(*rivals, rounds=7):
    """The median time of each function, after one call to warm up."""
    for rival in rivals:
        seconds(rival)
    # Waiting for an accelerator can take longer than its work, so there a turn repeats the call for 5 ms.
    calls, times = [1 if ON_CPU else math.ceil(5e-3 / seconds(rival)) for rival in rivals], [[] for _ in rivals]
    for number in range(rounds):
        for at in range(len(rivals))[:: -1 if number % 2 else 1]:
            times[at].append(seconds(rivals[at], calls[at]))
            # On a CPU, XLA frees temporaries after it returns. That must not run in the next rival's time.
            time.sleep(min(0.2, times[at][-1] / 3) * ON_CPU)
    return [statistics.median(each) for each in times]


def warm_together(*rivals):
    """Calls jitted functions once, in threads, so that they compile on several cores."""
    with ThreadPoolExecutor(1 if ON_CPU else len(rivals)) as pool:
        list(pool.map(seconds, rivals))
    return rivals


def looped(step, state, *args, calls=1):
    """A function that feeds `step` its own result, as a donating loop does."""
    held = [state]

    def run():
        for _ in range(calls):
            held[0] = step(held[0], *args)
        return held[0]

    return run
