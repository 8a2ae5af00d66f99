"""Measure accuracy and speed: `python -m icot_perf.profile`."""

import os
import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from icot_perf.analysis.results import Report
from icot_perf.errors import InputError
from icot_perf.studies.held import split_held
from icot_perf.studies.options import Options, resolve_study, slurm_options

__all__ = ["profile"]


def profile(
    study: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    processes: int | None = None,
    launcher: str = "local",
    slurm: Mapping[str, str | int | bool] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Measure a study file, or `model` (and `baseline`) on `task`, or with neither the bundled demo.

    The run goes into the folder `out`, by default a new one under runs/; an unfinished run there is resumed.
    With `processes`, that many runs are made in fresh processes, each in a folder under `out`, for `compare`.
    With `launcher="slurm"`, each group is a job with the sbatch options `slurm`, in a folder under `out`; the call
    waits for all, and if a job fails, the report holds the others and is not `finished`.
    `options` are the command's flags, with underscores. Bad input raises `InputError`, and a run that cannot be trusted
    `RunError`. A row that fails alone raises nothing: its result has `failure` and no figures.
    `model` and `baseline` may be modules in memory, with their `tokenizer`; `task` a list of dicts; and `method` a
    class. A module is left as it was found, and an error in its own code is raised as it is.
    """
    named, held = split_held(options)
    resolved = resolve_study(study, named, held)
    sbatch = slurm_options(resolved, launcher, slurm, processes)
    if held and (sbatch is not None or processes is not None):
        raise InputError(f"Other processes cannot reach {next(iter(held))}. Save it, and give its path.")
    folder = Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}") if out is None else Path(out)

    from icot_perf.analysis.summary import summarize
    from icot_perf.launching.jobs import launch  # imports torch
    from icot_perf.launching.processes import measure_in_processes
    from icot_perf.profile.run import measure
    from icot_perf.store import read_run

    if sbatch is not None:
        report = summarize(launch(measure, resolved.study, sbatch, folder))
        return replace(report, finished=report.finished and len(report.runs) == len(resolved.study.groups))
    if processes is not None:
        return summarize([read_run(run) for run in measure_in_processes(measure, resolved.study, folder, processes)])
    measure(resolved.study, folder, held=held)
    return summarize([read_run(folder)])
