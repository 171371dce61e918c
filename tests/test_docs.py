"""The examples, the notebook, and every Python snippet in the docs."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

import wr_jax as wr
from wr_jax import analysis, plots, search

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SNIPPET.search(page.read_text())]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def snippets(page):
    scope = {}
    for snippet in SNIPPET.findall(page.read_text()):
        exec(compile(snippet, page.name, "exec"), scope)
    return SimpleNamespace(**scope)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linen_chain", "nnx_restart", "scan_over_seeds", "sharded_transformer"])
def test_example_learns(name):
    assert example(name)["accuracy"] > 0.85


@pytest.mark.slow
def test_ppo_starts_each_round_on_policy_and_recovers_from_a_reset():
    ppo = example("ppo")
    ends, reset = ppo["ends"].mean(0), ppo["RESET_EVERY"]

    assert not ppo["clipped"][:, :, 0].any() and ppo["clipped"].mean() < 0.1
    assert ends[reset : reset + 3].mean() > 10 * max(ends[reset - 3 : reset].mean(), ends[-3:].mean())


@pytest.mark.slow
def test_resampling_brings_dead_latents_back():
    results = example("sparse_autoencoder")
    plain, resampled = results["plain"], results["resampled"]

    assert resampled["dead"] < 0.7 * plain["dead"] and resampled["loss"] < 1.02 * plain["loss"]


KERAS = """
import runpy, sys, jax, keras, pytest, wr_jax as wr
example = runpy.run_path(sys.argv[1])
model, images, labels = example["model"], example["images"], example["labels"]
assert example["accuracy"] > 0.85
model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
body, reset = model.get_weights()[0], example["WeightsReset"]({"head": 1.0}, jax.nn.initializers.ones)
model.fit(images[:64], labels[:64], epochs=2, callbacks=[reset], verbose=0)
assert (model.get_weights()[0] == body).all() and (model.get_weights()[2] == 1).all()
for wrong in (model, model.trainable_weights):
    with pytest.raises((TypeError, ValueError), match="For a Keras model, pass"):
        wr.reset(wrong, jax.random.key(0), 1.0, wr.he_normal())
"""


@pytest.mark.slow
def test_the_keras_callback_resets_the_weights_that_keras_trains():
    command = [sys.executable, "-c", KERAS, ROOT / "examples" / "keras_callback.py"]

    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)  # A process has one backend.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shrink and perturb", "ReGraMa", "continual backprop"])
def test_the_stream_of_permuted_images_is_learnt(name):
    mnist, labels = example("permuted_mnist"), np.arange(2000) % 10
    images = np.random.default_rng(0).integers(0, 255, (10, 784), "u1")[labels]

    accuracy, measures = next(mnist["stream"](name, mnist["SETTINGS"][name], 0, images, labels))

    assert accuracy > 0.8 and list(measures) == ["Dense_0", "Dense_1", "Dense_2"]


@pytest.mark.slow
def test_adam_loses_its_ability_to_learn_and_redo_keeps_it():
    digits = example("continual_digits")

    adam, redo = (digits["stream"](digits["RESETS"][name], [0], 150)[0, 0] for name in ("Adam", "ReDo"))

    assert adam[-20:].mean() < adam[:10].mean() - 0.1 and redo[-20:].mean() > redo[:10].mean() - 0.03


def test_the_reference_is_made_from_the_docstrings_and_names_all_that_is_public():
    page = (ROOT / "docs" / "api.md").read_text()
    words = set(re.findall(r"\w+", page))
    drawn = [name for name in vars(plots) if name.startswith("plot_")]

    assert {*wr.__all__, *wr.methods.__all__, *search.__all__, *analysis.__all__, *drawn} <= words
    assert runpy.run_path(str(ROOT / "docs" / "build_api.py"))["page"]() == page, "Run `python docs/build_api.py`."


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in headings]


def test_the_results_are_all_made_from_the_stored_runs():
    page = (ROOT / "docs" / "results.md").read_text()

    build = runpy.run_path(str(ROOT / "results" / "build.py"))

    assert build["with_tables"](re.sub(r"^\|.*\n", "", page, flags=re.MULTILINE)) == page
    for path in re.findall(r"\(\.\./results/(.+)\.png\)", page):
        assert build["figure"](path).axes and (ROOT / "results" / f"{path}.png").exists()


@pytest.mark.slow
def test_the_notebook_runs_and_its_resets_help():
    cells, scope = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"], {}

    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), scope)

    assert np.mean(scope["curves"]["with resets"][15:35]) < np.mean(scope["curves"]["without resets"][15:35])
    assert np.mean(scope["accuracies"]["resets"]) > np.mean(scope["accuracies"]["the last epoch"]) + 0.05
    assert plots.plot_curves({"loss": scope["curves"]})._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "mine").symlink_to(ROOT / "tests" / "fixtures" / "format1")
    monkeypatch.chdir(tmp_path)

    snippets(page)


@pytest.mark.slow
def test_the_recipes_for_agents_reach_the_target_and_the_optimizer():
    page = snippets(ROOT / "docs" / "plasticity.md")
    params = page.fresh.fn(page.rng)
    params["hidden"]["bias"] = params["hidden"]["bias"].at[1, :48].set(-99)
    agent = params, jax.tree.map(lambda w: w + 1, params), page.tx.update(params, page.tx.init(params))[1]

    for new, target, state in (
        page.recycle_if_due(agent, 2000, page.batch),
        page.recycle_if_dormant(agent, page.rng, page.batch),
    ):
        for tree in (new, target, state.optimizer_state[0].mu):
            assert not tree["hidden"]["bias"][1, :48].any() and not tree["head"]["kernel"][1, :48].any()
            assert tree["head"]["kernel"][0].any()
    chex.assert_trees_all_equal(page.recycle_if_due(agent, 2001, page.batch), agent)
    healthy = page.fresh.fn(page.rng), *agent[1:]
    chex.assert_trees_all_equal(page.recycle_if_dormant(healthy, page.rng, page.batch), healthy)
    _, target, state = page.bbf(agent, page.rng)
    assert np.all(target["encoder"]["bias"] == 0.5) and not target["hidden"]["bias"].any()
    assert [bool(layer["kernel"].any()) for layer in state.optimizer_state[0].mu.values()] == [True, False, False]


def test_the_recipes_for_fine_tuning_change_what_they_say():
    page = snippets(ROOT / "docs" / "fine-tuning.md")

    assert {name[:7] for name, w in page.params.items() if np.any(w != page.pretrained[name])} == {"layer.4", "layer.5"}
    assert np.allclose(page.merged, page.weight + 4) and not page.new_adapter["lora_B.weight"].any()
    assert page.new_adapter["lora_A.weight"].std() == pytest.approx((2 / 64) ** 0.5, rel=0.2)
    layers = zip(page.model.layers[::2], page.build(page.rng).layers[::2], strict=True)
    assert [np.array_equal(new.kernel[...], old.kernel[...]) for new, old in layers] == [True, False]
