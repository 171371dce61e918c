import csv
import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from wr_jax.experiments import __main__, cli, protocol, reproduce, search, snapshots, steps, study
from wr_jax.experiments.config import DataConfig
from wr_jax.experiments.data import load
from wr_jax.experiments.predict import load_images
from wr_jax.experiments.store import Run
from wr_jax.experiments.train import load_model


def command(*words):
    cli.main([str(word) for word in words])


def table(folder, name):
    with (folder / "report" / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


@pytest.mark.slow
def test_demo_shows_resets_helping(tmp_path, capsys):
    command("demo", "--out", tmp_path)

    output = capsys.readouterr().out
    without, with_resets = map(float, re.findall(r"Best by validation loss: test loss (\S+),", output))
    assert "30% of the training labels" in output and with_resets < without
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --data nowhere", "--data nowhere is not a folder"),
        ("train --data digits --reset dense", "LAYER=RATE"),
        ("train --data digits --reset Dense=1", "one of conv2d"),
        ("train --data digits --reset dense=nan", "from 0 to 1"),
        ("train --data digits --reset dense=1 dense=0.5", "one rate for dense"),
        ("train --data digits --dropout 1", "--dropout is 1.0"),
        ("train --data digits --every 2", "--every needs --reset"),
        ("train --data digits --reset dense=1 --fade-epoch 3", "a later --stop-epoch"),
        ("train --data digits --reset dense=1 --tau 0.2", "weights_reset takes no --tau"),
        ("train --data digits --method redo --reset dense=1", "redo takes no --reset"),
        ("train --data digits --method shrink_and_perturb --reset dense=1", "needs --shrink and --perturb"),
        ("train --data digits --reset dense=1 --restart --batch-size 1000", "An epoch is one batch"),
        ("train --data digits --reset dense=1 --every 20 --patience 15", "too late for --patience 15"),
        ("train --data digits --reset dense=1 --every 100 --epochs 6", "too late for --epochs 6"),
        ("train --data digits --reset dense=1 --stop-epoch 1", "too late for --stop-epoch 1"),
        ("train --data digits --method redo --every 6 --epochs 6", "too late for --epochs 6"),
        ("train --data digits --reset auto --every 9 --epochs 10", "too late for --fade-over 10"),
        ("train --data digits --reset auto dense=1", "auto alone"),
        ("train --data digits --reset auto --fade-epoch 3 --stop-epoch 5", "their own fade"),
        ("train --data digits --image-size 8 8 3", "a height and a width"),
        ("search --data digits --layers head", "among conv2d"),
        ("search --data digits --trials 1", "--trials is 1"),
        ("train --data /", "is inside --data"),
        ("train --data digits --epochs 0", "--epochs is 0"),
        ("train --data digits --image-size 0 8", "--image-size"),
        ("train --data digits --test-share 0.5 --train-per-class 3", "Give one of them"),
        ("reproduce table3 --data digits --rows dropout", "among base, weights_reset"),
        ("reproduce table3 --data digits --shard 0/2", "K from 1 to N"),
        ("reproduce table3 --data digits --paper cifar100", "for a folder"),
    ],
)
def test_bad_options_stop_before_anything_is_written(words, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command(*words.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_search_never_reads_a_test_image_resumes_and_prints_a_command_that_works(tmp_path, capsys, monkeypatch):
    def load_without_test(*arguments):
        data = load(*arguments)
        return dataclasses.replace(data, test=dataclasses.replace(data.test, images=None, labels=None))

    monkeypatch.setattr(search, "load", load_without_test)
    options = ["search", "--data", "digits", "--label-noise", 0.3, "--learning-rate", 1e-3, "--out", tmp_path / "a b"]
    options += ["--rematches", 0]
    command(*options, "--epochs", 8, "--trials", 2)
    capsys.readouterr()

    command(*options, "--epochs", 8, "--trials", 3)

    output = capsys.readouterr().out
    assert len(re.findall(r"^\d\.\d{4}  ", output, re.MULTILINE)) == 1 and "no resets" in output
    assert (tmp_path / "a b/curves.png").read_bytes().startswith(b"\x89PNG")
    command("report", tmp_path / "a b")
    assert len(table(tmp_path / "a b", "search1")) == 3 and (tmp_path / "a b/report/search1.png").exists()
    command(*shlex.split(re.search("wr-jax (train .*)", output)[1]))
    with pytest.raises(SystemExit, match="does not hold a search"):
        command("train", "--data", "digits", "--out", tmp_path / "a b")
    assert Run(next(tmp_path.glob("a b-trial*"))).data.label_noise == 0.3
    with pytest.raises(SystemExit, match="epochs was 8 and is now 9"):
        command(*options, "--epochs", 9)
    with pytest.raises(SystemExit, match=r"dropout was 0\.0"):
        command(*options, "--epochs", 8, "--dropout", 0.5)


def test_a_short_run_with_auto_says_so_and_how_to_extend_it(tmp_path, capsys):
    options = ["train", "--data", "digits", "--out", tmp_path, "--reset", "auto", "--learning-rate", 1e-3]
    command(*options, "--epochs", 3)
    assert "still falling" in capsys.readouterr().out

    with pytest.raises(SystemExit, match="add --fade-over 3"):
        command(*options, "--epochs", 4)
    command(*options, "--epochs", 4, "--fade-over", 3)

    assert len(Run(tmp_path).history()) == 4


@pytest.mark.slow
def test_auto_trains_through_its_fade_and_keeps_the_best_weights(tmp_path):
    options = ["--data", "digits", "--label-noise", 0.6, "--learning-rate", 3e-3, "--epochs", 20, "--out", tmp_path]

    command("train", *options, "--reset", "auto", "--patience", 1)
    command("report", tmp_path)

    run, (network, variables) = Run(tmp_path), load_model(tmp_path)
    losses = [row["validation_loss"] for row in run.history()]
    assert len(losses) >= 18 and run.config.fade_over == 20
    held_out = load(run.data).with_validation(0.1).validation
    assert steps.evaluate(network, variables["params"], held_out)[0] == min(losses)
    (row,) = table(tmp_path, "runs").values()
    assert float(row["validation loss"]) == min(losses) and re.search(
        "--label-noise 0.6.*--fade-over 20", row["settings"]
    )
    assert (tmp_path / "report/accuracy.png").exists()


@pytest.mark.slow
def test_predictions_see_images_as_training_did(tmp_path, capsys):
    for name, count in (("dark", 0), ("light", 1)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number, noise in enumerate(np.random.default_rng(count).integers(0, 100, (20, 30, 20, 3), "u1")):
            Image.fromarray(noise + 150 * count).save(tmp_path / "data" / name / f"{number:02}.png")
    paths, run = sorted(tmp_path.glob("data/*/*")), tmp_path / "run"
    command(
        "train", "--data", tmp_path / "data", "--image-size", 8, "--learning-rate", 1e-3, "--epochs", 30, "--out", run
    )
    capsys.readouterr()

    command("predict", run, *paths)

    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        [str(x), x.parent.name] for x in paths
    ]
    trained_on = load(DataConfig(str(tmp_path / "data"), image_size=(8, 8))).train.images
    np.testing.assert_array_equal(load_images(run, paths), trained_on)
    with pytest.raises(SystemExit, match=r"nowhere\.png cannot be read"):
        command("predict", run, "nowhere.png")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report.md", "runs.csv", "curves.png"])
def test_a_report_replaces_only_what_it_wrote(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format1", tmp_path / "run")
    command("report", folder)
    command("report", folder := folder.rename(tmp_path / "renamed"))
    assert "renamed" in (folder / "report/report.md").read_text()
    (folder / "report" / name).write_text("My notes")

    with pytest.raises(SystemExit, match=f"{name} was edited"):
        command("report", folder)

    assert (folder / "report" / name).read_text() == "My notes"


@pytest.mark.slow
def test_a_name_that_is_also_a_folder_of_images_is_refused(make_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        command("train", "--data", "digits", "--epochs", 1, "--out", "digits/run")
    shutil.rmtree("digits")
    make_folder("digits", {"a": 2, "b": 2})

    with pytest.raises(SystemExit, match=r"write \./digits"):
        command("train", "--data", "digits", "--out", "run")


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(SystemExit, match=r"pip install \"\.\[tfds\]\""):
        command("train", "--data", "cifar100", "--out", tmp_path)
    monkeypatch.setitem(sys.modules, "tyro", None)
    with pytest.raises(SystemExit, match=r"missing: tyro.*pip install \"\.\[experiments\]\""):
        __main__.main()


@pytest.mark.slow
def test_importing_the_library_loads_no_extra():
    code = (
        "import sys, wr_jax; sys.exit(any(name in sys.modules for name in ('flax', 'equinox', 'matplotlib', 'optuna')))"
    )

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_shards_merge_by_copying_and_the_table_has_mean_and_spread(tmp_path):
    options = ["table3", "--data", "digits", "--epochs", 2, "--seeds", 0, 1, "--rows", "base", "weights_reset"]
    for part in (1, 2, 3):
        command("reproduce", *options, "--shard", f"{part}/3", "--out", tmp_path / str(part))
        shutil.copytree(tmp_path / str(part), tmp_path / "all", dirs_exist_ok=True)

    command("report", tmp_path / "all")

    assert len(list(tmp_path.glob("[123]/runs/*/*"))) == 4
    lowest = [min(row["test_loss"] for row in Run(tmp_path / f"all/runs/base/seed{n}").history()) for n in (0, 1)]
    rows = table(tmp_path / "all", "table3")
    assert float(rows["base"]["test loss"]) == pytest.approx(np.mean(lowest))
    assert float(rows["base"]["test loss sd"]) == pytest.approx(np.std(lowest, ddof=1))
    assert rows["weights_reset"]["seeds"] == "2" and rows["dropout_0.3"]["test loss"] == "not run"
    assert "2 epochs, not 80" in (tmp_path / "all/report/index.html").read_text()


@pytest.mark.slow
def test_runs_that_give_up_at_different_epochs_all_count_and_can_go_on(tmp_path):
    options = ["reproduce", "table3", "--data", "digits", "--label-noise", 0.5, "--learning-rate", 1e-3]
    options += ["--rows", "base", "--out", tmp_path, "--epochs", 12]

    command(*options, "--seeds", 0, 1, 2, "--give-up", 2)

    row, lengths = table(tmp_path, "table3")["base"], [len(Run(f).history()) for f in sorted(tmp_path.glob("runs/*/*"))]
    assert [int(epoch) + 2 for epoch in row["best epochs"].split()] == lengths and len(set(lengths)) > 1
    assert not row["note"] and "stops after 2 epochs" in (tmp_path / "report/report.md").read_text()
    command(*options)
    assert len(Run(tmp_path / "runs/base/seed0").history()) == 12


def test_a_quick_trial_leaves_finished_rows_as_they_are(tmp_path):
    options = ["reproduce", "table3", "--data", "digits", "--out", tmp_path, "--rows", "base"]
    command(*options, "--epochs", 3)
    before = table(tmp_path, "table3")["base"]

    command(*options, "--epochs", 1, "--seeds", 1, 2, "--shard", "1/2")

    assert table(tmp_path, "table3")["base"] == before | {"note": "seed 1 has 1 of 3 epochs; seed 2 not run"}


@pytest.mark.slow
def test_experiments_share_runs_and_later_figures_replay_them(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "LANDSCAPE_IMAGES", 32)
    options = ["--data", "digits", "--out", tmp_path, "--epochs", 3]
    command("reproduce", "table2", *options, "--rows", "11")
    history = (tmp_path / "runs/base/seed0/history.csv").read_text()

    command("reproduce", "all", *options, "--rows", "base", "base_512", "6", "weights_reset_512")

    assert len(list(tmp_path.glob("runs/*/*"))) == 2 and not list(tmp_path.rglob("snapshots"))
    assert (tmp_path / "runs/base/seed0/history.csv").read_text() == history
    assert {path.stem for path in tmp_path.glob("report/*.png")} == {f"figure{n}" for n in (1, 2, 3, 4, 6, 7)}
    assert table(tmp_path, "table2")["11"]["test loss"] == table(tmp_path, "table3")["base"]["test loss"]
    with pytest.raises(SystemExit, match="other data or settings"):
        command("reproduce", "table2", *options, "--learning-rate", 0.1)


def test_the_whole_paper_is_35_runs(tmp_path):
    base = reproduce.Config()
    studies = [
        study.Study(tmp_path, name, e.epochs, (0,), base, None, None) for name, e in protocol.EXPERIMENTS.items()
    ]

    jobs = reproduce._jobs(studies, [row for e in protocol.EXPERIMENTS.values() for row in e.rows])

    # 12 rows of Table 2, 13 more of Table 3, and both kinds of run at 5 more widths.
    assert len(jobs) == len({job.run.folder for job in jobs}) == 35
    assert all(protocol.published("cifar100", row)[1] for row in protocol.EXPERIMENTS["table3"].rows)


@pytest.mark.slow
def test_a_sweep_goes_on_after_a_run_diverges(tmp_path):
    command("reproduce", "all", "--data", "digits", "--out", tmp_path, "--rows", "base", "6", "--learning-rate", 1e20)

    rows = table(tmp_path, "table3")
    assert rows["base"]["test loss"] == rows["weights_reset"]["test loss"] == "diverged"


@pytest.mark.slow
def test_report_has_the_papers_figures_and_keeps_names_as_text(make_folder, tmp_path):
    names = ["=1+1", "007", "<img src=x onerror=alert(1)>", "a|b [link](x)"]
    folder, out = make_folder("<b>data", dict.fromkeys(names, 3)), tmp_path / "<i>out"
    options = ["--paper", "cifar100", "--image-size", 8, 8, "--epochs", 1, "--rows", "base"]

    command("reproduce", "table3", "--data", folder, "--out", out, *options)

    page, markdown = ((out / "report" / name).read_text() for name in ("index.html", "report.md"))
    assert not re.search("<[bi]>|<img src=x", page) and "&lt;img src=x" in page
    assert r"a\|b \[link\](x)" in markdown and r"\<img" in markdown
    assert ",'007" in (out / "report/classes.csv").read_text()
    assert ",'=1+1" in (out / "report/classes.csv").read_text()
    assert table(out, "table3")["base"]["paper's test loss"] == "2.7846"
    assert "image size (8, 8), not (32, 32)" in page
