"""Against the paper's own stack. Keras gets whichever of its settings is fastest here."""

import statistics
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import keras
import numpy as np

import wr_jax as wr
from benchmarks.keras_peer import WeightsReset, keras_network
from benchmarks.resets import KERNEL, KEY
from benchmarks.timing import ON_CPU, Row, looped, race, seconds
from wr_jax.experiments.config import Config, DataConfig
from wr_jax.experiments.data import Dataset, Split
from wr_jax.experiments.train import train


def callback():
    w, variable = jnp.ones(KERNEL), keras.Variable(np.ones(KERNEL, "f4"))
    peers = [WeightsReset([variable], 0.5, jit_compile=xla) for xla in (False, True)]
    he = wr.he_normal()
    copying, donating, *theirs = race(
        lambda: wr.reset(w, KEY, 0.5, he),
        looped(lambda w: wr.reset(w, KEY, 0.5, he, donate=True), jnp.copy(w)),
        *(lambda peer=peer: peer.on_epoch_begin(1) for peer in peers),
    )
    yield Row("32M weights outside `jit`, rate 0.5, `donate=True`", "Keras callback", donating, min(theirs), speedup=8)
    yield Row("The same, not donated", "Keras callback", copying, min(theirs))


def epochs():
    """Random pixels in the shapes of the real data: the time does not depend on their values."""
    yield from _epoch("CIFAR-100, an epoch with evaluation", (32, 32), 100, 50_000, 10_000, 2.2)
    yield from _epoch("Caltech-101 at 300 x 200, an epoch with evaluation", (300, 200), 102, 3060, 6084, 1.5)


def _epoch(work, size, classes, train_count, test_count, target):
    random, count = np.random.default_rng(0), train_count + test_count
    everything = Split(
        random.integers(0, 256, (count, *size, 3), "u1"), np.arange(count), random.integers(0, classes, count, "i4")
    )
    parts = everything[:train_count], everything[train_count:], everything[:0]
    data = Dataset(DataConfig("random"), tuple(map(str, range(classes))), *parts, "random")
    (x, y), test = ((everything.images[part.rows], part.labels) for part in parts[:2])

    sample = slice(32 * (64 if size == (32, 32) else 8 if ON_CPU else 32))
    choices = ((False, 1), (False, 32), (True, 1)) if ON_CPU else ((True, 1), (True, 32))
    options = [{"jit_compile": xla, "steps_per_execution": n} for xla, n in choices]
    models = [keras_network(size, classes, metrics=["accuracy"], **each) for each in options]
    fastest = np.argmin(
        race(*(lambda m=m: m.fit(x[sample], y[sample], 32, verbose=0) and None for m in models), rounds=3)
    )
    model, sizes = models[fastest], (64, 256, 1024) if size == (32, 32) else (8, 16, 64)
    sizes = sizes if ON_CPU else (sizes[-1], 2 * sizes[-1])
    batch = sizes[
        np.argmin(race(*(lambda n=n: model.evaluate(x[sample], y[sample], n, verbose=0) for n in sizes), rounds=3))
    ]
    reset = WeightsReset([model.get_layer(name).kernel for name in ("dense", "dense_1")], 1.0)

    def theirs():
        model.fit(x, y, 32, initial_epoch=1, epochs=2, callbacks=[reset], verbose=0)
        return model.evaluate(x, y, batch, verbose=0), model.evaluate(*test, batch, verbose=0)

    # Our epochs run in one call, as a user's do, and Keras takes its turn after each. The first round warms up.
    marks, peer, rounds = [], [], 3 if size == (32, 32) or not ON_CPU else 1
    for bfloat16 in (False, True) if ON_CPU and size == (32, 32) else (False,):
        times = []

        def on_epoch(row, times=times, take_turns=not bfloat16):
            times.append(time.perf_counter() - marks[-1])
            if take_turns:
                peer.append(seconds(theirs))
            marks.append(time.perf_counter())

        with tempfile.TemporaryDirectory() as folder:
            marks.append(time.perf_counter())
            config = Config(reset=("dense=1", "dense_1=1"), bfloat16=bfloat16)
            train(config, data, Path(folder), 1 + rounds, on_epoch=on_epoch)
        medians = statistics.median(times[1:]), statistics.median(peer[1:])
        if bfloat16:
            yield Row("The same, with `--bfloat16`", "Keras, in float32", *medians)
        else:
            note = f"Keras with {options[fastest]}, evaluating {batch} at a time"
            yield Row(work, "Keras", *medians, speedup=target if ON_CPU else 3, note=note)
