"""`--processes`: the same study several times, one after another, each in a fresh process and a folder of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from icot_perf import store
from icot_perf.commands import notify
from icot_perf.errors import InputError, ParityError, RunError
from icot_perf.records.study import Study

__all__ = ["measure_in_processes"]

_PREFIX = "process-"
_ERRORS = {error.__name__: error for error in (InputError, RunError, ParityError)}


def measure_in_processes(study: Study, folder: Path, processes: int) -> list[Path]:
    """The run folders, all finished. Those that already were are kept, and an unfinished one goes on."""
    _check_folder(folder, study)
    runs = [folder / f"{_PREFIX}{number:02d}" for number in range(1, processes + 1)]
    if not (waiting := [run for run in runs if not _done(run)]):
        raise InputError(
            f"{folder} holds {processes} finished runs, which are never overwritten. See them with `report`, "
            "raise --processes to add more, or give another --out."
        )
    try:
        for run in waiting:
            notify(f"Process {runs.index(run) + 1} of {processes}")
            _measure_apart(study, run)
    except KeyboardInterrupt:
        notify(f"Interrupted. Every whole round is kept: the same command with --out {folder} goes on.")
        raise
    return runs


def _check_folder(folder: Path, study: Study) -> None:
    """`compare` takes all runs in the folder as repeats of each other, so nothing else may be in it."""
    try:
        entries = sorted(folder.glob("[!.]*")) if folder.exists() else []
    except OSError as error:
        raise InputError(f"{folder} cannot be used for runs: {error.strerror}. Give another --out.") from error
    for entry in entries:
        if not entry.name.startswith(_PREFIX):
            raise InputError(f"{folder} holds {entry.name}, which --processes did not write. Give --out a new folder.")
        if (entry / store.MANIFEST).is_file() and store.read_manifest(entry).study != study:
            raise InputError(f"{entry} holds a run of another study. Restore its settings, or give another --out.")


def _done(run: Path) -> bool:
    if not (run / store.MANIFEST).is_file():
        return False
    manifest = store.read_manifest(run)
    return manifest.finished and not manifest.awaits_trace


def _measure_apart(study: Study, run: Path) -> None:
    """Not through multiprocessing, which would run the caller's script again."""
    with tempfile.TemporaryDirectory() as scratch:
        failure = Path(scratch, "failure.json")
        command = [sys.executable, "-m", __name__, str(run), str(failure)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        code = subprocess.run(command, input=msgspec.json.encode(study), env=environment, check=False).returncode
        if failure.exists():
            kind, message = json.loads(failure.read_text())
            raise _ERRORS[kind](message.replace(f"--out {run}", f"--out {run.parent}"))
    if code:
        raise RunError(
            f"The process that measured {run} ended with status {code}. Every whole round is kept: "
            f"the same command with --out {run.parent} goes on."
        )


def _child(run: Path, failure: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent says how to go on
    study = msgspec.json.decode(sys.stdin.buffer.read(), type=Study)

    from icot_perf.measuring.trace import measure_and_trace  # imports torch

    try:
        measure_and_trace(study, run)
    except (InputError, RunError) as error:
        kind = next(base.__name__ for base in type(error).__mro__ if base.__name__ in _ERRORS)
        failure.write_text(json.dumps([kind, str(error)]))


if __name__ == "__main__":
    _child(Path(sys.argv[1]), Path(sys.argv[2]))
