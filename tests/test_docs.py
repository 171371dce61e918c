"""The examples, the notebook, and every Python snippet in the docs."""

import json
import re
import runpy
from pathlib import Path

import pytest

import wr_jax as wr
from wr_jax import analysis, plots, search

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SNIPPET.search(page.read_text())]


@pytest.mark.parametrize("name", ["linen_chain", "nnx_restart", "scan_over_seeds", "sharded_transformer"])
def test_example_learns(name):
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["accuracy"] > 0.85


@pytest.mark.slow
def test_adam_loses_its_ability_to_learn_and_redo_keeps_it():
    example = runpy.run_path(str(ROOT / "examples" / "continual_digits.py"))

    adam, redo = (example["stream"](example["RESETS"][name], [0], 150)[0, 0] for name in ("Adam", "ReDo"))

    assert adam[-20:].mean() < adam[:10].mean() - 0.1 and redo[-20:].mean() > redo[:10].mean() - 0.03


def test_the_reference_names_all_that_is_public():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text()))
    drawn = [name for name in vars(plots) if name.startswith("plot_")]

    assert {*wr.__all__, *wr.methods.__all__, *search.__all__, *analysis.__all__, *drawn} <= words


def test_the_results_are_all_made_from_the_stored_runs():
    page = (ROOT / "docs" / "results.md").read_text()

    build = runpy.run_path(str(ROOT / "docs" / "results" / "build.py"))

    assert build["with_tables"](re.sub(r"^\|.*\n", "", page, flags=re.MULTILINE)) == page
    for path in re.findall(r"\(results/(.+)\.png\)", page):
        assert build["figure"](path).axes and (ROOT / "docs" / "results" / f"{path}.png").exists()


@pytest.mark.slow
def test_the_notebook_runs_and_its_resets_help():
    cells, scope = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"], {}

    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), scope)

    assert scope["curves"]["with resets"][-1] < scope["curves"]["without resets"][-1]
    assert plots.plot_curves({"loss": scope["curves"]})._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "mine").symlink_to(ROOT / "tests" / "fixtures" / "format1")
    monkeypatch.chdir(tmp_path)
    scope = {}

    for snippet in SNIPPET.findall(page.read_text()):
        exec(compile(snippet, page.name, "exec"), scope)
