import dataclasses
import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from wr_jax.experiments import cli, epochs, resets, steps
from wr_jax.experiments.config import Config, DataConfig
from wr_jax.experiments.data import load
from wr_jax.experiments.errors import UserError
from wr_jax.experiments.history import diverged
from wr_jax.experiments.model import Network
from wr_jax.experiments.products import _convolve_patches
from wr_jax.experiments.store import Run, RunBusy
from wr_jax.experiments.train import facts_of, load_model, train

CONFIG = Config(reset=("dense=1", "dense_1=0.5"), learning_rate=1e-3)
OPTIONS = ["--data", "digits", "--reset", "dense=1", "dense_1=0.5", "--learning-rate", "1e-3"]
FIXTURE = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.fixture(scope="module")
def digits():
    return load(DataConfig("digits"))


def losses(history):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in history]


def test_network_is_table_1():
    params = steps.initial_params.eval_shape(Network(102), (300, 200, 3), jax.random.key(0))

    assert {name: layer["kernel"].shape for name, layer in params.items()} == {
        "conv2d": (5, 5, 3, 32),
        "conv2d_1": (3, 3, 32, 64),
        "conv2d_2": (3, 3, 64, 128),
        "conv2d_3": (3, 3, 128, 256),
        "dense": (63232, 512),
        "dense_1": (512, 102),
    }


@pytest.mark.parametrize(
    ("size", "shape"), [(5, (2, 8, 7, 3)), (3, (2, 5, 6, 4)), (3, (1, 1, 1, 4)), (5, (4, 190, 181, 3))]
)
def test_patches_are_a_convolution(size, shape):
    random = np.random.default_rng(0)
    x, kernel = random.normal(size=shape).astype("f4"), random.normal(size=(size, size, shape[-1], 2)).astype("f4")

    expected = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    np.testing.assert_allclose(jax.jit(_convolve_patches)(x, kernel), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "variance"),
    [("dropout", lambda h: h**2 / 3), ("gaussian_dropout", lambda h: h**2 / 3), ("gaussian_noise", lambda h: 1 / 16)],
)
def test_noise_before_the_last_layer_has_the_mean_and_variance_of_keras(option, variance):
    network = Network(10, 10, **{option: 0.25})
    params = steps.initial_params(Network(10, 10), (8, 8, 3), jax.random.key(0))
    params["dense_1"]["kernel"] = np.eye(10, dtype="f4")

    bound = network.bind({"params": params}, rngs={"dropout": jax.random.key(1)})
    hidden, noisy = bound.head(np.ones((4000, 256), "f4"), train=True)

    assert np.any(hidden[0] > 0)
    np.testing.assert_allclose(noisy.mean(0), hidden[0], atol=0.02, rtol=0.05)
    np.testing.assert_allclose(noisy.var(0), variance(hidden[0]), rtol=0.12)


@pytest.mark.slow
def test_each_epoch_is_a_new_shuffle_that_covers_every_example_once(digits, tmp_path, monkeypatch):
    orders = []

    def spy(network, config, params, opt_state, split, *_):
        rows = dataclasses.replace(split, labels=split.rows)
        orders.append(np.concatenate([c.labels[: c.batches][c.counted[: c.batches]] for c in steps.chunks(rows, 7)]))
        return params, opt_state

    monkeypatch.setattr(epochs, "train_epoch", spy)
    train(CONFIG, digits, tmp_path, 2)

    assert sorted(orders[0]) == sorted(orders[1]) == sorted(digits.train.rows)
    assert not np.array_equal(*orders)


@pytest.mark.slow
def test_history_is_the_loss_of_the_final_weights_on_whole_splits(digits, tmp_path):
    history = train(CONFIG, digits, tmp_path, 4)

    network, variables = load_model(tmp_path)
    for name, split in (("train", digits.train), ("test", digits.test)):
        logits = jax.jit(network.apply)(variables, split.images[split.rows])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, split.labels).mean()
        assert history[-1][f"{name}_loss"] == pytest.approx(float(loss), rel=1e-4)
        assert history[-1][f"{name}_accuracy"] == pytest.approx(np.mean(np.argmax(logits, 1) == split.labels))
    assert history[-1]["test_accuracy"] > 0.85 and Run(tmp_path).history() == history
    with pytest.raises(TypeError, match="uint8 pixels from 0 to 255"):
        network.apply(variables, digits.test.images[:2] / 255)


def test_resets_follow_every_and_stop_epoch(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(epochs, "train_epoch", lambda network, config, params, state, *_: (params, state))

    history = train(dataclasses.replace(CONFIG, every=2, stop_epoch=6), digits, tmp_path, 8)

    assert np.flatnonzero(np.diff([row["test_loss"] for row in history])).tolist() == [1, 3]


def test_rates_of_zero_are_no_resets_whatever_their_timing_in_old_folders_too(tmp_path):
    record = json.loads((FIXTURE / "config.json").read_text())
    record["config"] |= {"reset": [], "stop_epoch": 5}
    (tmp_path / "config.json").write_text(json.dumps(record))

    assert Config(reset=("dense=0",), stop_epoch=5) == Config() and Run(tmp_path).config.stop_epoch is None


def test_rates_fade_in_a_line_to_the_stop_epoch():
    params = jax.tree.map(np.ones_like, steps.initial_params(Network(10), (8, 8, 3), jax.random.key(0)))
    config = Config(reset=("dense=0.8",), fade_epoch=2, stop_epoch=6)

    after = [resets.reset_between_epochs(config, params, jax.random.key(0), done, 28) for done in range(1, 7)]

    shares = [np.mean(each["dense"]["kernel"] != 1) for each in after]
    assert shares == pytest.approx([0.8, 0.8, 0.6, 0.4, 0.2, 0], abs=0.01)


@pytest.mark.parametrize(("updates", "shares"), [(28, [0, 4 / 9, 1 / 9, 0]), (2500, [0, 1, 9 / 16, 0])])
def test_auto_fades_as_the_square_of_what_is_left_in_at_most_10_000_updates(updates, shares):
    params = jax.tree.map(np.ones_like, steps.initial_params(Network(10), (8, 8, 3), jax.random.key(0)))
    config = Config(reset=("auto",)).for_run(10)

    after = [resets.reset_between_epochs(config, params, jax.random.key(0), done, updates) for done in (0, 3, 6, 9)]

    assert [np.mean(each["dense"]["kernel"] != 1) for each in after] == pytest.approx(shares, abs=0.01)


def test_bfloat16_changes_the_logits_by_rounding_only(digits):
    variables = {"params": steps.initial_params(Network(10), (8, 8, 3), jax.random.key(0))}

    exact, rounded = (jax.jit(Network(10, 512, low).apply)(variables, digits.test.images[:64]) for low in (False, True))

    assert rounded.dtype == np.float32 and 0 < np.abs(rounded - exact).max() < 0.03 * np.abs(exact).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"reset": ("dense=1",), "restart": True},
        {"method": "shrink_and_perturb", "reset": ("dense=1",), "shrink": 0.8, "perturb": 0.2},
        {"method": "knowledge_evolution", "reset": ("dense=0.5",)},
        {"method": "selective_reinit", "reset": ("dense=0.1",)},
        {"method": "redo", "restart": True},
        {"method": "continual_backprop", "replacement_rate": 0.01},
    ],
    ids=lambda options: options.get("method", "restart"),
)
def test_each_method_acts_when_due_learns_and_resumes(options, digits, tmp_path):
    config = Config(learning_rate=1e-3, **options)
    plain = [row["test_loss"] for row in train(Config(learning_rate=1e-3), digits, tmp_path / "plain", 5)]

    whole = train(config, digits, tmp_path / "whole", 5)
    train(config, digits, tmp_path / "parts", 2)

    assert whole[0]["test_loss"] == pytest.approx(plain[0], rel=1e-3)
    assert [row["test_loss"] for row in whole] != pytest.approx(plain, rel=1e-2)
    assert whole[-1]["test_accuracy"] > 0.8
    assert losses(train(config, digits, tmp_path / "parts", 5)) == losses(whole)


def test_early_stopping_keeps_the_best_weights(tmp_path):
    noisy, config = load(DataConfig("digits", label_noise=0.5)), Config(learning_rate=1e-3, patience=2)

    history = train(config, noisy, tmp_path, 80)

    validation = [row["validation_loss"] for row in history]
    assert np.argmin(validation) == len(history) - 3 < 70
    network, variables = load_model(tmp_path)
    assert steps.evaluate(network, variables["params"], noisy.with_validation(0.1).validation)[0] == min(validation)
    assert train(config, noisy, tmp_path, 99) == history


@pytest.mark.slow
def test_a_run_killed_with_sigkill_resumes_to_the_same_losses(digits, tmp_path, monkeypatch):
    # As in this process: the number of devices sets XLA's threads, and those set the order of its sums.
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(jax.device_count("cpu")))
    killed = Run(tmp_path / "killed")
    command = [
        sys.executable,
        "-m",
        "wr_jax.experiments",
        "train",
        *OPTIONS,
        "--dropout",
        "0.2",
        "--out",
        killed.folder,
    ]
    with subprocess.Popen([*command, "--epochs", "9999"], stdout=subprocess.DEVNULL) as process:
        try:
            while len(killed.history()) < 3 and process.poll() is None:
                time.sleep(0.01)
            with pytest.raises(RunBusy, match="Another process"):
                train(CONFIG, digits, killed.folder, 3)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL

    config, epochs = dataclasses.replace(CONFIG, dropout=0.2), len(killed.history()) + 3
    resumed, whole = (train(config, digits, folder, epochs) for folder in (killed.folder, tmp_path / "whole"))

    assert losses(resumed) == losses(whole)
    assert not list(killed.folder.glob(".*partial"))


def test_history_is_restored_from_the_checkpoint(digits, tmp_path):
    history = train(CONFIG, digits, tmp_path, 2)
    (tmp_path / "history.csv").write_text("epoch;train_loss\n1;0,5\n")

    with pytest.raises(UserError, match=r"history\.csv was changed"):
        train(CONFIG, digits, tmp_path, 2)
    (tmp_path / "history.csv").unlink()
    assert train(CONFIG, digits, tmp_path, 2) == history == Run(tmp_path).history()


def test_nothing_overwrites_a_run(digits, tmp_path):
    history = train(CONFIG, digits, tmp_path, 1)

    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        train(dataclasses.replace(CONFIG, seed=1), digits, tmp_path, 2)
    with pytest.raises(UserError, match="labels or split differ"):
        train(CONFIG, load(DataConfig("digits", split_seed=1)), tmp_path, 2)
    (tmp_path / "checkpoint.npz").write_bytes((tmp_path / "checkpoint.npz").read_bytes()[:999])
    with pytest.raises(UserError, match=r"checkpoint\.npz is missing or damaged"):
        train(CONFIG, digits, tmp_path, 2)
    with pytest.raises(UserError, match=r"checkpoint\.npz is missing or damaged"):
        train(CONFIG, digits, tmp_path, 1)
    assert Run(tmp_path).history() == history


def test_a_history_that_was_sorted_reads_the_same_and_one_that_was_filtered_is_refused(tmp_path):
    head, *rows = (FIXTURE / "history.csv").read_text().splitlines()

    (tmp_path / "history.csv").write_text("\r\n".join([head, *rows[::-1]]))
    assert Run(tmp_path).history() == Run(FIXTURE).history()
    (tmp_path / "history.csv").write_text("\n".join([head, rows[1]]))
    with pytest.raises(UserError, match=r"history\.csv was changed"):
        Run(tmp_path).history()


@pytest.mark.parametrize("part", ["config", "data", "facts", "versions"])
def test_a_record_that_lacks_a_part_is_named(part, tmp_path):
    record = shutil.copytree(FIXTURE, tmp_path / "run") / "config.json"
    record.write_text(json.dumps({name: x for name, x in json.loads(record.read_text()).items() if name != part}))

    with pytest.raises(SystemExit, match=rf"config\.json .* damaged.*{part}"):
        cli.main(["report", str(record.parent)])


def test_a_full_disk_names_the_file_and_keeps_the_run(digits, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    history = train(CONFIG, digits, tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"No space left.*checkpoint\.npz"):
        patch.setattr("os.fsync", full)
        cli.main(["train", *OPTIONS, "--out", str(tmp_path)])

    assert train(CONFIG, digits, tmp_path, 1) == history


def test_a_diverged_run_ends(digits, tmp_path):
    history = train(Config(optimizer="sgd", learning_rate=1e6, weight_decay=0.1), digits, tmp_path, 5)

    assert diverged(history) and len(history) == 1


@pytest.mark.slow
def test_format_1_opens_and_resumes(digits, tmp_path):
    """To keep the fixture small, its checkpoint is compressed, with zeros for the taps that see only padding."""
    run = Run(shutil.copytree(FIXTURE, tmp_path / "run"))
    stored = run.history()

    network, variables = load_model(run.folder)
    resumed = train(run.config, digits, run.folder, 3)

    assert run.facts == facts_of(digits) and len(stored) == 2
    assert steps.evaluate(network, variables["params"], digits.test)[0] == pytest.approx(
        stored[-1]["test_loss"], rel=1e-5
    )
    assert resumed[:2] == stored and len(resumed) == 3
    cli.main(["report", str(run.folder)])
    assert (run.folder / "report" / "curves.png").exists()


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format": 2}))

    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        load_model(tmp_path)
