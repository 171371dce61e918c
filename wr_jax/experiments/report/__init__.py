"""`wr-jax report`: tables and figures from the runs in a folder."""

from pathlib import Path

from wr_jax.experiments.errors import UserError
from wr_jax.experiments.report.document import write_document
from wr_jax.experiments.report.sections import experiment_sections, run_sections, search_section
from wr_jax.experiments.store import Run
from wr_jax.experiments.study import read_studies


def write_report(folder: Path) -> Path:
    """Writes `folder/report/`, and returns the path of its HTML page."""
    found = sorted(path.parent for path in folder.rglob("config.json") if (path.parent / "history.csv").exists())
    runs = [Run(path) for path in found if "snapshots" not in path.relative_to(folder).parts]
    searches = sorted(path.parent for path in folder.rglob("trials.json") if Run(path.parent).exists())
    studies = read_studies(folder)
    if not studies and (inner := next(folder.glob("*/studies"), None)):
        raise UserError(
            f"{folder} holds whole experiments, such as {inner.parent}. Report on each, or merge them by copying."
        )
    if not (runs or studies or searches):
        raise UserError(f"{folder} holds no runs. Give the --out folder of `wr-jax train`, `search` or `reproduce`.")
    if len({study.facts.fingerprint for study in studies.values()}) > 1:
        raise UserError(f"{folder} merges experiments on different data. Report on each folder by itself.")
    sections = [*experiment_sections(studies), *run_sections(folder, runs, curves=not studies)]
    sections += [search_section(Run(path), number) for number, path in enumerate(searches, 1)]
    return write_document(folder / "report", f"Weights Reset: {folder.resolve().name}", sections)
