"""One HTML file that needs no other and runs no script. Importing this module imports jinja2 and matplotlib."""

import base64
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from icot_perf.analysis.results import Report, Result
from icot_perf.records.runs import Run, Sample
from icot_perf.rendering.evidence import Evidence, gather
from icot_perf.rendering.figures import pictures
from icot_perf.rendering.html import fill_template
from icot_perf.rendering.table import Table

# With these, the page's size does not grow with the number of examples.
MOST_FIGURES = 48
MOST_MISSES_A_ROW = 25
_OUTPUT_END_CHARS = 200  # kept of each end of a long text


class _Misses(NamedTuple):
    row: Result
    total: int
    first: list[Sample]


def to_html(table: Table, report: Report, runs: Sequence[Run], percent: bool = False) -> str:
    evidence, planned = gather(report, runs), pictures(report, runs, percent)
    return fill_template(
        "page.jinja",
        table=table,
        linked=True,
        methods=list(filter(None, report.methods.split("\n\n"))),
        clipped=_clipped,
        figures=[
            (picture.description, base64.b64encode(picture.render(["png"])["png"]).decode())
            for picture in planned[:MOST_FIGURES]
        ],
        figures_left_out=len(planned[MOST_FIGURES:]),
        runs={run.folder: dict(_facts(run)) for run in runs},
        misses=list(_misses(evidence)),
        scored=any(row.accuracy is not None for row, _ in evidence),
    )


def _misses(evidence: Sequence[Evidence]) -> Iterator[_Misses]:
    for row, measurement in evidence:
        if missed := [sample for _, sample in sorted(measurement.samples.items()) if sample.correct is False]:
            yield _Misses(row, len(missed), missed[:MOST_MISSES_A_ROW])


def _clipped(text: str) -> str:
    """Both ends are kept: the start shows the format, and the end the answer."""
    left_out = len(text) - 2 * _OUTPUT_END_CHARS
    if left_out <= _OUTPUT_END_CHARS:
        return text
    return f"{text[:_OUTPUT_END_CHARS]} [… {left_out} characters …] {text[-_OUTPUT_END_CHARS:]}"


def _facts(run: Run) -> Iterator[tuple[str, str]]:
    manifest, environment = run.manifest, run.manifest.environment
    settings, card = manifest.study.settings, environment.card
    yield "Started", manifest.started
    resumed = f"; resumes: {manifest.resumes}" if manifest.resumes else ""
    yield "State", ("finished" if manifest.finished else "unfinished") + resumed
    yield "Device", f"{environment.device_name} ({environment.device})"
    if card:
        identity = {
            "driver": card.driver,
            "UUID": card.uuid,
            "MIG enabled": card.mig_enabled,
            "highest SM clock in MHz": card.max_sm_clock_mhz,
            "highest memory clock in MHz": card.max_memory_clock_mhz,
        }
        yield "Card", "; ".join(f"{key}: {'unknown' if value is None else value}" for key, value in identity.items())
    yield "Host", f"{environment.cpu}; threads: {environment.threads}; {environment.platform}"
    yield "Versions", "; ".join(f"{name} {version}" for name, version in environment.versions.items())
    if environment.numeric_flags:
        yield "Numeric flags", "; ".join(f"{name}: {value}" for name, value in environment.numeric_flags.items())
    yield (
        "Settings",
        f"seed: {settings.seed}; clock tolerance: {settings.clock_tolerance:g}; retries: {settings.retries}",
    )
    if environment.commit:
        yield "Commit", environment.commit
