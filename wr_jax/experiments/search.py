"""`wr-jax search`: `wr_jax.search` on the paper's network."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from wr_jax.experiments.config import LAYERS, Config, DataConfig, Training, options_of
from wr_jax.experiments.console import console, progress_bar
from wr_jax.experiments.data import load
from wr_jax.experiments.epochs import first_state, next_state
from wr_jax.experiments.errors import UserError, require
from wr_jax.experiments.model import make_network
from wr_jax.experiments.outputs import write_figure
from wr_jax.experiments.steps import evaluate
from wr_jax.experiments.store import Run, fingerprints_in
from wr_jax.experiments.train import facts_of
from wr_jax.plots import plot_search
from wr_jax.search import PATIENCE, SearchFileError, Setting, find_setting


def search(
    data: DataConfig, training: Training, out: Path, *, layers: Sequence[str], epochs: int, trials: int, rematches: int
) -> None:
    """Runs the trials that `out` still lacks, and shows the result. The arguments are the command's."""
    require(
        bool(layers) and set(layers) <= set(LAYERS), "layers", " ".join(layers) or "empty", f"among {', '.join(LAYERS)}"
    )
    require(epochs >= 2, "epochs", epochs, "at least 2")
    require(trials >= 2, "trials", trials, "at least 2")
    require(rematches >= 0, "rematches", rematches, "at least 0")
    patience = training.patience or PATIENCE
    base = Config(**vars(dataclasses.replace(training, patience=patience)))
    dataset = load(data, fingerprints_in(out))
    held = dataset.with_validation(base.validation_share)
    train_split, validation = held.train, held.validation
    console.print(f"{dataset.summary()}\nSettings are scored on {len(validation):,} validation images.")
    network = make_network(base, len(dataset.classes))

    with Run(out).writing(base, data, facts_of(dataset)), progress_bar() as bar:
        task = bar.add_task("", total=epochs)

        def train(setting: Setting, epochs: int, seed: int) -> Iterator[float]:
            bar.reset(task, description=str(setting))
            config = dataclasses.replace(_configured(base, setting), seed=seed % 2**31)
            state = first_state(config, network, train_split)
            for done in range(epochs):
                state = next_state(config, network, train_split, state, done)
                bar.advance(task)
                yield evaluate(network, state["params"], validation)[0]

        try:
            result = find_setting(
                train,
                [layer for layer in LAYERS if layer in layers],
                epochs=epochs,
                steps_per_epoch=base.steps_for(len(train_split)),
                trials=trials,
                rematches=rematches,
                seed=base.seed,
                patience=patience,
                file=out / "trials.json",
                on_trial=lambda trial: console.print(f"{trial.loss:.4f}  seed {trial.seed}  {trial.setting}"),
            )
        except SearchFileError as error:
            raise UserError(str(error)) from None

    console.print(f"\n{result}")
    if result.best.epoch:
        plain = dataclasses.replace(base, patience=None, validation_share=Config.validation_share)
        options = [*options_of(data), *options_of(_configured(plain, result.best.setting))]
        folder = f"{out.resolve()}-trial{result.trials.index(result.best)}"
        command = ["wr-jax", "train", *options, "--epochs", str(result.best.epoch), "--out", folder]
        console.print(f"\nTo train on all the training images, and test:\n\n    {shlex.join(command)}")
    write_figure(out / "curves.png", plot_search(result))
    console.print(f"\nSaved {out / 'curves.png'}")


def _configured(base: Config, setting: Setting) -> Config:
    reset = tuple(f"{layer}={rate}" for layer, rate in setting.starts.items())
    timing: dict[str, Any] = {
        "every": setting.every,
        "stop_epoch": setting.stop_epoch,
        "fade_over": setting.fade and setting.fade.epochs,
    }
    return dataclasses.replace(base, reset=reset, **timing)
