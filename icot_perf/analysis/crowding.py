"""Whether a run lacked processor time: other work took it, or the process was not allowed it."""

from collections.abc import Iterable

from icot_perf.analysis.results import Note
from icot_perf.records.conditions import Snapshot, cores_needed

SHORTEST_S = 0.2  # the counters move in steps of 10 ms
_SLACK_CORES = 0.35


def busy_host(spans: Iterable[tuple[Snapshot, Snapshot]], on_cpu: bool) -> Note | None:
    seconds = others_s = 0.0
    for before, after in spans:
        if before.host.others_cpu_s is not None and after.host.others_cpu_s is not None:
            seconds += after.unix_time_s - before.unix_time_s
            others_s += after.host.others_cpu_s - before.host.others_cpu_s
            cores, needed = after.host.cores or 0, cores_needed(after.host.threads or 1, on_cpu)
            if cores < needed:
                return _too_few_cores(cores, needed)
    if seconds <= SHORTEST_S or others_s / seconds <= cores - needed + _SLACK_CORES:
        return None
    fewer = ", or give --threads 1, since threads that wait for each other suffer most" * (needed > 1)
    return Note.advising(
        "busy-host",
        f"The host was busy: other work took {min(cores, others_s / seconds):.1f} of its {cores} cores.",
        f"Measure on an idle machine{fewer}.",
    )


def _too_few_cores(cores: int, needed: int) -> Note:
    return Note.advising(
        "busy-host",
        f"The run needed {needed} {'core' if needed == 1 else 'cores'}, and its CPU quota or affinity allowed fewer.",
        f"Give --threads {cores}, or allow it more cores." if cores else "Allow it a whole core.",
    )
