"""The `wr-jax` command. Each subcommand imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

from wr_jax.experiments.config import LAYERS, Config, DataConfig, Training
from wr_jax.experiments.console import console
from wr_jax.experiments.errors import UserError, require

_Data = Annotated[DataConfig, tyro.conf.arg(name="")]
_Experiment = Literal["table2", "table3", "figure1", "figure2", "figure3", "figure4", "figure6", "figure7", "all"]


def demo(out: Path = Path("runs/demo")) -> None:
    """Train with and without resets on digits with noisy labels. No download, under a minute.

    Args:
        out: The folder for the two runs and their plot.
    """
    from wr_jax.experiments.demo import run_demo

    run_demo(out)


def train(data: _Data, out: Path, config: Annotated[Config, tyro.conf.arg(name="")], epochs: int = 80) -> None:
    """Train the paper's network. The defaults are the paper's settings. For resets, start with --reset auto.

    Args:
        out: The run's folder. The same command resumes it.
        epochs: Train until this many are complete.
    """
    from wr_jax.experiments.data import load
    from wr_jax.experiments.history import best
    from wr_jax.experiments.progress import summary, train_with_progress
    from wr_jax.experiments.store import Run, fingerprints_in

    require(epochs >= 1, "epochs", epochs, "at least 1")
    require(not (out / "trials.json").exists(), "out", out, "a folder that does not hold a search")
    config = config.for_run(epochs)
    if not Run(out).exists():
        config.refuse_idle(epochs)
    data.check_paths(out)
    dataset = load(data, fingerprints_in(out))
    console.print(dataset.summary())
    if config.patience:
        held = dataset.with_validation(config.validation_share)
        console.print(f"Training on {len(held.train):,} images, and validating on {len(held.validation):,}.")
    history = train_with_progress(config, dataset, out, epochs, print_epochs=True)
    if config.fade_over and config.patience and best(history, "validation_loss") is history[-1]:
        console.print(
            "The validation loss was still falling at the end. Resets do harm in a run that is too short to overfit, "
            "so train for more epochs in a new folder, or without --reset."
        )
    console.print(f"{summary(history)}\nSaved {out / 'history.csv'}")


def reproduce(
    experiment: tyro.conf.Positional[_Experiment],
    data: _Data,
    out: Path,
    epochs: int | None = None,
    seeds: tuple[int, ...] = (0,),
    rows: tuple[str, ...] = (),
    shard: str = "1/1",
    give_up: int | None = None,
    learning_rate: float = Config.learning_rate,
    batch_size: int = Config.batch_size,
) -> None:
    """Run an experiment of the paper, on its data or on yours, and write the report.

    Args:
        experiment: Which table or figure.
        out: The folder for the runs and the report. The same command resumes it.
        epochs: In place of the paper's: 80, but 30 for figure3, 35 for figure4, and 350 for figure6 and figure7.
        seeds: Each row runs once for each. figure2 and figure3 use the first.
        rows: Only these rows, such as: base weights_reset dropout_0.5 (table3), 6 (table2), base_128 (figure4).
        shard: K/N runs part K of N. Copy the N folders into one, then run `wr-jax report` on it.
        give_up: For the tables: end a run after this many epochs with no new lowest test loss.
        learning_rate: Of every run.
        batch_size: Of every run.
    """
    from wr_jax.experiments.reproduce import reproduce

    data.check_paths(out)
    base = Config(learning_rate=learning_rate, batch_size=batch_size)
    reproduce(experiment, data, base, out, epochs=epochs, seeds=seeds, rows=rows, shard=shard, give_up=give_up)


def search(
    data: _Data,
    out: Path,
    training: Annotated[Training, tyro.conf.arg(name="")],
    layers: tuple[str, ...] = LAYERS[2:],
    epochs: int = 80,
    trials: int = 20,
    rematches: int = 3,
) -> None:
    """Find the layers, rates and timing of resets with the lowest validation loss. The test images are not used.

    Args:
        out: The folder for the trials and their plot. The same command resumes it.
        layers: The layers that may be reset.
        epochs: The length of a trial.
        trials: The number of settings to try. The first has no resets.
        rematches: The leader must then beat no resets with each of this many new seeds.
    """
    from wr_jax.experiments.search import search

    data.check_paths(out)
    search(data, training, out, layers=layers, epochs=epochs, trials=trials, rematches=rematches)


def predict(run: tyro.conf.Positional[Path], images: tyro.conf.Positional[tuple[Path, ...]]) -> None:
    """Classify image files with a trained run. Prints each one's path, likeliest class and its probability.

    Args:
        run: The --out of `train`. Its best weights are used if it had a validation split, and else its last.
        images: The files.
    """
    from wr_jax.experiments.predict import classify

    if not images:
        raise UserError("Name at least one image after the run's folder.")
    for path, (name, probability) in zip(images, classify(run, images), strict=True):
        console.print(f"{path}  {name}  {probability:.3f}")


def report(folder: tyro.conf.Positional[Path]) -> None:
    """Write an HTML page, Markdown and CSV tables, and figures for the runs in a folder.

    Args:
        folder: The --out of `reproduce`, `train`, `search` or `demo`, or a folder of runs.
    """
    from wr_jax.experiments.report import write_report

    console.print(f"Saved {write_report(folder)}")


def main(args: Sequence[str] | None = None) -> None:
    """Runs one subcommand."""
    commands = {command.__name__: command for command in (demo, train, predict, reproduce, search, report)}
    try:
        tyro.extras.subcommand_cli_from_dict(commands, prog="wr-jax", description="Weights Reset in JAX.", args=args)
    except (UserError, OSError) as error:
        sys.exit(f"wr-jax: {error}")
    except KeyboardInterrupt:
        console.print("Stopped. The same command resumes where it stopped.")
        sys.exit(130)
