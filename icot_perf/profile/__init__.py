"""Measure accuracy and speed: `python -m icot_perf.profile`."""

import os
import secrets
from datetime import datetime
from pathlib import Path
from typing import Unpack

from icot_perf.analysis.results import Report
from icot_perf.studies.options import Options, resolve_study

__all__ = ["profile"]


def profile(
    study: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Measure a study file, or `model` (and `baseline`) on `task`, or with neither the bundled demo.

    The run goes into the folder `out`, by default a new one under runs/; an unfinished run there is resumed.
    `options` are the command's flags, with underscores. Bad input raises `InputError`, and a run that cannot be trusted
    `RunError`. A row that fails alone raises nothing: its result has `failure` and no figures.
    """
    resolved = resolve_study(study, options)
    folder = Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}") if out is None else Path(out)

    from icot_perf.analysis.summary import summarize
    from icot_perf.measuring.run import measure  # imports torch
    from icot_perf.store import read_run

    measure(resolved.study, folder)
    return summarize([read_run(folder)])
