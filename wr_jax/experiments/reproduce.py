"""`wr-jax reproduce`: turns experiments into runs, and runs each once."""

import dataclasses
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from wr_jax.experiments.config import Config, DataConfig
from wr_jax.experiments.console import console
from wr_jax.experiments.data import Dataset, load
from wr_jax.experiments.errors import UserError, require
from wr_jax.experiments.history import History, diverged
from wr_jax.experiments.progress import summary, train_with_progress
from wr_jax.experiments.protocol import EXPERIMENTS, SAME_RUNS
from wr_jax.experiments.report import write_report
from wr_jax.experiments.snapshots import analyse, snapshots_for
from wr_jax.experiments.store import FORMAT, Run, RunBusy, fingerprints_in
from wr_jax.experiments.study import Study, read_studies
from wr_jax.experiments.train import facts_of
from wr_jax.files import write_json


@dataclasses.dataclass
class _Job:
    config: Config
    run: Run
    studies: list[Study] = dataclasses.field(default_factory=list)

    def has_enough(self, history: History) -> bool:
        return all(study.has_enough(history) for study in self.studies)


def reproduce(
    experiment: str,
    data: DataConfig,
    base: Config,
    out: Path,
    *,
    epochs: int | None,
    seeds: Sequence[int],
    rows: Sequence[str],
    shard: str,
    give_up: int | None,
) -> None:
    """Runs what `out` still lacks, and writes the report. The arguments are the command's."""
    names = list(EXPERIMENTS) if experiment == "all" else [SAME_RUNS.get(experiment, experiment)]
    known = list(dict.fromkeys(row for name in names for row in EXPERIMENTS[name].rows))
    for row in rows:
        require(row in known, "rows", row, f"among {', '.join(known)}")
    require(epochs is None or epochs >= 1, "epochs", epochs, "at least 1")
    require(give_up is None or give_up >= 1, "give_up", give_up, "at least 1")
    require(bool(seeds) and 0 <= min(seeds) <= max(seeds) < 2**31, "seeds", seeds, "from 0 to 2**31 - 1")
    part, parts = map(int, shard.split("/")) if re.fullmatch(r"\d+/\d+", shard) else (0, 0)
    require(1 <= part <= parts, "shard", shard, "K/N, with K from 1 to N")

    dataset = load(data, fingerprints_in(out))
    console.print(dataset.summary())
    facts = facts_of(dataset)
    if any((old.base, old.facts.fingerprint) != (base, facts.fingerprint) for old in read_studies(out).values()):
        raise UserError(f"{out} holds experiments with other data or settings. Choose another --out.")
    studies = [Study(out, name, epochs or EXPERIMENTS[name].epochs, tuple(seeds), base, data, facts) for name in names]
    # A table needs only a run's lowest loss. A figure needs all of its epochs.
    studies = [dataclasses.replace(s, give_up=give_up) if s.name.startswith("table") else s for s in studies]
    for study in studies:
        study.save()
        if departures := study.departures():
            console.print(f"{study.name} departs from the paper: {'; '.join(departures)}.")

    jobs = _jobs(studies, rows or known)[part - 1 :: parts]
    for number, job in enumerate(jobs, 1):
        try:
            outcome = summary(_carry_out(job, dataset))
        except RunBusy:
            outcome = "Skipped: another process is writing it."
        console.print(f"[{number}/{len(jobs)}] {job.run.folder.relative_to(out / 'runs')}  {outcome}")
    console.print(f"Saved {write_report(out)}")


def _jobs(studies: Sequence[Study], rows: Sequence[str]) -> list[_Job]:
    """One job for each configuration, with the studies that have it."""
    jobs: dict[Config, _Job] = {}
    for study in studies:
        for row in (row for row in EXPERIMENTS[study.name].rows if row in rows):
            for seed in study.seeds[:1] if study.name in ("figure2", "figure3") else study.seeds:
                config = study.config(row, seed)
                jobs.setdefault(config, _Job(config, study.run(row, seed))).studies.append(study)
    return list(jobs.values())


def _carry_out(job: _Job, data: Dataset) -> History:
    run = job.run
    analyses = [study for study in job.studies if snapshots_for(study) and not study.analysis(run).exists()]
    wanted = {epoch for study in analyses for epoch in snapshots_for(study)}
    epochs = max(study.epochs for study in job.studies)
    history = train_with_progress(job.config, data, run.folder, epochs, snapshots=wanted, enough=job.has_enough)
    analyses = [study for study in analyses if len(history) - diverged(history) >= study.epochs]
    if not wanted:
        return history

    with run.writing(job.config, data.config, facts_of(data)):
        source, replay = run, Run(run.folder / "snapshots" / "replay")
        if not all(run.snapshot(epoch).exists() for study in analyses for epoch in snapshots_for(study)):
            # An earlier command passed these epochs without keeping the weights. Training is deterministic.
            source = replay
            if any(epoch <= len(replay.history()) and not replay.snapshot(epoch).exists() for epoch in wanted):
                shutil.rmtree(replay.folder)
            train_with_progress(
                job.config, data, replay.folder, max(study.epochs for study in analyses), snapshots=wanted
            )
        for study in analyses:
            write_json(study.analysis(run), {"format": FORMAT, **analyse(study, source, data)})
        shutil.rmtree(run.folder / "snapshots", ignore_errors=True)  # They can be 10 GB, and can be made again.
    return history
