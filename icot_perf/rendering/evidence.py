"""The stored samples behind each result, for the figures and the list of wrong answers."""

from collections.abc import Sequence
from typing import NamedTuple

from icot_perf.analysis.measurements import Measurement, measurements
from icot_perf.analysis.results import Report, Result
from icot_perf.records.runs import Run
from icot_perf.rendering.conditions import with_table_notes


class Evidence(NamedTuple):
    result: Result
    measurement: Measurement


def gather(report: Report, runs: Sequence[Run]) -> list[Evidence]:
    """In the report's order. A baseline that ran in several turns is shown, as in the table, by its first sound one."""
    found: dict[tuple[str, ...], Measurement] = {}
    for run in runs:
        for one in sorted(measurements(run), key=lambda one: one.record.failure is not None):
            found.setdefault((run.folder, one.turn.group, one.turn.task, one.record.label, one.record.engine), one)
    rows = with_table_notes(report).rows
    return [Evidence(row, found[row.run, row.group, row.task, row.label, row.engine]) for row in rows]
