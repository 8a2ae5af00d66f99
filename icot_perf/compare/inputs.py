"""What `compare` is given, checked."""

from pathlib import Path

from icot_perf.errors import InputError
from icot_perf.records.runs import Run
from icot_perf.store import find_runs, read_run

DEFAULT_MARGIN = 0.05


def check_margin(margin: float) -> None:
    if not 0 <= margin < 1:
        raise InputError(f"--margin is {margin:g}. Give a fraction from 0 to below 1: 0.05 is 5%.")


def read_side(path: Path) -> list[Run]:
    """Each run once: a link to a run, such as `latest`, is no second process."""
    try:
        if path.is_file():
            raise InputError(f"{path} is a file. Give the folder that `profile` wrote (its --out).")
        folders = {folder.resolve(): folder for folder in find_runs(path)}
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a run folder.") from error
    runs = [read_run(folder) for folder in folders.values()]
    for run in runs:
        if any(sample.latency_ns <= 0 or not (sample.prompt_ids and sample.token_ids) for sample in run.samples):
            raise InputError(f"{run.folder} has a sample with no latency or no tokens. Restore it, or measure again.")
    return runs
