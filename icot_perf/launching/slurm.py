"""Talking to Slurm: sbatch's options, submitting through submitit, and waiting."""

import importlib.util
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from icot_perf.errors import InputError, RunError
from icot_perf.records.study import Settings

SbatchOptions = Mapping[str, str | int | bool]  # without the dashes; True is a bare flag, and False is left out

DEFAULT_MINUTES = 240
_RESERVED = ("array", "error", "nodes", "ntasks", "ntasks-per-node", "output", "parsable", "quiet", "wait", "wrap")
_LONGEST_PAUSE_S, _FAILED_POLLS = 30, 10


def require_slurm() -> None:
    if importlib.util.find_spec("submitit") is None:
        raise InputError("--launcher slurm needs submitit, which is not installed. Run `pip install submitit`.")
    if missing := [program for program in ("sbatch", "squeue", "sinfo", "srun") if shutil.which(program) is None]:
        raise InputError(
            f"--launcher slurm needs {missing[0]}, which is not on PATH. Run it on a cluster's login node, or leave "
            "the flag out to measure on this machine."
        )


def sbatch_options(given: SbatchOptions, settings: Settings) -> SbatchOptions:
    """What the user gave, over defaults that this cluster can grant."""
    for key, value in given.items():
        if not re.fullmatch(r"[a-z][a-z0-9-]+", key) or not str(value).isprintable():
            raise InputError(f"The Slurm option {key}={value!r} is malformed. Write sbatch's long name, as in mem=64G.")
        if key in _RESERVED:
            raise InputError(f"The Slurm option {key} is the launcher's to set: a job is one process. Remove it.")
    minutes, has_gpus = _what_is_offered(given.get("partition") or os.environ.get("SBATCH_PARTITION"))
    defaults: dict[str, str | int | bool] = {"job-name": "icot-perf", "time": minutes}
    if has_gpus and settings.device != "cpu" and not any(key.startswith(("gres", "gpus")) for key in given):
        defaults["gres"] = "gpu:1"
    if settings.threads is not None and "cpus-per-gpu" not in given:
        defaults["cpus-per-task"] = settings.threads
    return {key: value for key, value in {**defaults, **given}.items() if value is not False}


def as_flags(options: SbatchOptions) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]


def _what_is_offered(partitions: object) -> tuple[int, bool]:
    """A time within the partition's limit, past which a job would wait for ever, and whether there are GPUs to ask for.

    With no partition named, GPUs anywhere count: a refusal by sbatch is better than a table measured on the CPUs.
    """
    nodes = [line.split("|", 2) for line in _ask("sinfo", "--format=%P|%l|%G")]
    named = [node for node in nodes if node[0].rstrip("*") in str(partitions).split(",")]
    chosen = named or [node for node in nodes if node[0].endswith("*")]
    minutes = min([DEFAULT_MINUTES, *(_minutes(limit) for _, limit, _ in chosen)])
    return minutes, any("gpu" in resources for _, _, resources in named or nodes)


def _minutes(limit: str) -> int:
    """sinfo writes MM:SS or H:MM:SS. Anything else is days, or no limit."""
    match = re.fullmatch(r"(?:(\d+):)?(\d+):\d+", limit)
    return 60 * int(match[1] or 0) + int(match[2]) if match else DEFAULT_MINUTES


def submit(job: Callable[[], None], options: SbatchOptions, logs: Path) -> str:
    """Gives the job's id."""
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    executor = SlurmExecutor(logs)
    # submitit's own time and name would stand beside ours, and some clusters refuse its wckey. Without srun the job
    # gets all its CPUs, and no signal comes before the time limit to be mistaken for the failure of a row.
    unset = dict.fromkeys(("time", "job_name", "wckey"))
    executor.update_parameters(**unset, use_srun=False, stderr_to_stdout=True, additional_parameters=dict(options))
    try:
        return str(executor.submit(job).job_id)
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(
            f"sbatch refused {' '.join(as_flags(options))}: {' '.join(str(error).split()).rstrip('.')}. "
            "Change its options with --slurm KEY=VALUE, such as partition=NAME."
        ) from error


def log_of(job_id: str, logs: Path) -> Path:
    return logs / f"{job_id}_0_log.out"


def active_jobs() -> set[str]:
    """Asked of squeue: submitit asks sacct, and so waits for ever for a killed job where accounting is off."""
    return set(_ask("squeue", "--me", "--format=%i"))


def as_they_end(job_ids: Collection[str]) -> Iterator[str]:
    waiting, failures, started = list(job_ids), 0, time.monotonic()
    while waiting:
        time.sleep(min(_LONGEST_PAUSE_S, max(1 + 5 * failures, (time.monotonic() - started) / 20)))
        try:
            active, failures = active_jobs(), 0
        except RunError:  # a busy controller often misses a call
            if (failures := failures + 1) == _FAILED_POLLS:
                raise
            continue
        yield from (job_id for job_id in waiting if job_id not in active)
        waiting = [job_id for job_id in waiting if job_id in active]


def _ask(program: str, *arguments: str) -> list[str]:
    """Without the user's own filters, such as SQUEUE_STATES, which would hide jobs."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(f"{program.upper()}_")}
    command = [program, "--noheader", "--all", *arguments]
    done = subprocess.run(command, capture_output=True, errors="replace", env=environment, check=False)
    if done.returncode:
        found = f"{program} failed: {' '.join(done.stderr.split())}"
        raise RunError(f"{found}. Jobs already submitted go on: run the same command when Slurm answers.")
    return [line.strip() for line in done.stdout.splitlines()]
