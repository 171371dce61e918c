"""The command, in a new process each time. There is no peer."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import Row, race, seconds


def command():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def python(*words):
            environment = os.environ | {"XDG_CACHE_HOME": name}
            return lambda: (
                subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, env=environment)
                and None
            )

        def wr_jax(*words):
            return python("-m", "wr_jax.experiments", *words)

        ours, theirs, usage = race(
            python("-c", "import wr_jax"), python("-c", "import optax"), wr_jax("--help"), rounds=5
        )
        yield Row("`import wr_jax`", "`import optax`", ours, theirs)
        yield Row("`wr-jax --help`", "", usage)
        yield Row("`wr-jax demo`", "", seconds(wr_jax("demo", "--out", scratch / "demo")))
        for experiment, epochs in (("table2", 3), ("figure2", 10)):
            run = wr_jax("reproduce", experiment, "--data", "digits", "--epochs", epochs, "--out", scratch / experiment)
            yield Row(f"`wr-jax reproduce {experiment} --data digits --epochs {epochs}`", "", seconds(run))

        run = wr_jax("search", "--data", "digits", "--epochs", 10, "--trials", 10, "--out", scratch / "search")
        yield Row("`wr-jax search --data digits --epochs 10 --trials 10`", "", seconds(run))

        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20_000, 32, 32, 3), "u1")):
            (folder := scratch / "images" / str(number % 10)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.png")
        code = "from wr_jax.experiments import config, data; import sys; data.load(config.DataConfig(sys.argv[1]))"
        for state in ("cold", "cached"):
            yield Row(
                f"Loading a folder of 20,000 PNGs of 32 x 32, {state}",
                "",
                seconds(python("-c", code, scratch / "images")),
            )
