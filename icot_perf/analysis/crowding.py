"""Whether other work took processor time that a run needed."""

from collections.abc import Iterable

from icot_perf.analysis.results import Note
from icot_perf.records.conditions import Snapshot

SHORTEST_S = 0.2  # the counters move in steps of 10 ms
_SLACK_CORES = 0.35


def busy_host(spans: Iterable[tuple[Snapshot, Snapshot]], on_cpu: bool) -> Note | None:
    """A card needs one core to launch its work, and a CPU as many as it has threads."""
    seconds = others_s = 0.0
    for before, after in spans:
        if before.host.others_cpu_s is not None and after.host.others_cpu_s is not None:
            seconds += after.unix_time_s - before.unix_time_s
            others_s += after.host.others_cpu_s - before.host.others_cpu_s
            cores, needed = after.host.cores or 1, (after.host.threads or 1) if on_cpu else 1
    if seconds <= SHORTEST_S or others_s / seconds <= max(0, cores - needed) + _SLACK_CORES:
        return None
    fewer = ", or give --threads 1, since threads that wait for each other suffer most" * (needed > 1)
    return Note.advising(
        "busy-host",
        f"The host was busy: other work took {min(cores, others_s / seconds):.1f} of its {cores} cores.",
        f"Measure on an idle machine{fewer}.",
    )
