"""Which figures a report has, and their files. Importing this module imports matplotlib."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.figure import Figure

from icot_perf.analysis.results import Result
from icot_perf.analysis.validity import attempts
from icot_perf.records.runs import Run
from icot_perf.rendering import plots
from icot_perf.rendering.evidence import Evidence

FILE_TYPES = ("pdf", "svg", "png")

_STYLE = {
    "font.size": 8,
    "figure.titlesize": 8,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "legend.borderaxespad": 0.2,
    "legend.labelspacing": 0.3,
    "legend.handlelength": 2.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "hatch.linewidth": 0.5,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "icot_perf",
    "savefig.dpi": 250,
}
# Without dates, the same runs give the same bytes.
_METADATA: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


class Picture(NamedTuple):
    """A figure that is drawn only when it is asked for."""

    name: str  # safe as the stem of a file's name, and unique in its report
    description: str
    draw: Callable[[], Figure]

    def render(self, file_types: Sequence[str] = FILE_TYPES) -> dict[str, bytes]:
        files = {file_type: io.BytesIO() for file_type in file_types}
        with matplotlib.style.context(["default", _STYLE]):  # a matplotlibrc could hand the labels to TeX
            figure = self.draw()
            for file_type, file in files.items():
                figure.savefig(file, format=file_type, metadata=_METADATA[file_type])
        return {file_type: file.getvalue() for file_type, file in files.items()}


class _Kind(NamedTuple):
    name: str
    description: str
    plot: Callable[[str, Sequence[plots.Series]], Figure]
    takes: Callable[[Result], bool]


_KINDS = (
    _Kind(
        "accuracy-speed",
        "Accuracy against speed, with 95% intervals",
        plots.accuracy_against_speed,
        lambda row: row.accuracy is not None and row.speed_normalized is not None,
    ),
    _Kind(
        "latency",
        "The share of examples that took at most this long, in valid rounds",
        plots.latency_distributions,
        lambda row: row.examples_per_s is not None,
    ),
    _Kind(
        "latency-tokens",
        f"Latency against tokens generated, with each row's mean and up to {plots.MOST_POINTS} of its examples",
        plots.latency_against_tokens,
        lambda row: row.examples_per_s is not None,
    ),
)


def pictures(evidence: Sequence[Evidence], runs: Sequence[Run]) -> list[Picture]:
    """Three for each task of each group on each engine, and one for each run; none that would be empty."""
    named: dict[str, Picture] = {}
    for picture in (*_of_results(evidence), *_of_runs(runs)):
        stem = re.sub("[^a-z0-9]+", "-", picture.name.lower().replace("×", "x"))[:100].strip("-")
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(named) + 2)))
        name = next(name for name in names if name not in named)
        named[name] = picture._replace(name=name)
    return list(named.values())


def _of_results(evidence: Sequence[Evidence]) -> Iterator[Picture]:
    looks: dict[tuple[str, int], int] = {}
    subjects: dict[tuple[str, str, str], list[plots.Series]] = defaultdict(list)
    for one in evidence:
        row = one.result
        series = subjects[row.group, row.task, row.engine]
        repeat = sum(other.evidence.result.label == row.label for other in series)
        series.append(plots.Series(one, looks.setdefault((row.label, repeat), len(looks))))
    for (group, task, engine), series in subjects.items():
        title = ", ".join(filter(None, (group, task, f"engine {engine}")))
        for kind in _KINDS:
            if taken := [one for one in series if kind.takes(one.evidence.result)]:
                name = f"{kind.name} {group} {task} {engine}"
                yield Picture(name, f"{kind.description}: {title}.", partial(kind.plot, title, taken))


def _of_runs(runs: Sequence[Run]) -> Iterator[Picture]:
    for number, run in enumerate(runs, 1):
        if plots.gauges(judged := attempts(run)):
            device = run.manifest.environment.device_name
            title = f"{device}, run {run.folder}" if len(runs) > 1 else device
            description = f"Conditions after each row's share of each round, in the run {run.folder}."
            name = f"conditions {number}" if len(runs) > 1 else "conditions"
            yield Picture(name, description, partial(plots.conditions_over_run, title, judged))
