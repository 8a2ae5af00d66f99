"""What a table's figures are, and what they were measured on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from icot_perf.analysis.results import Pooled, Report, Result, is_average
from icot_perf.rendering.columns import PERCENT, Column
from icot_perf.rendering.conditions import describe
from icot_perf.text import listed, printable


def caption(report: Report, lines: Sequence[Result], columns: Sequence[Column], intervals: bool) -> str:
    baselines = list(dict.fromkeys(report.presentation.text(line.baseline) for line in lines if line.baseline))
    divisor = baselines[0] if len(baselines) == 1 else "each group's baseline"
    if len(baselines) > 1:
        divisor += f" ({', '.join(baselines)})"
    sentences = [
        f"Acc is exact-match accuracy{' in percent' * (PERCENT in columns)}.",
        f"Speed is examples per second at batch 1, relative to {divisor}.",
        *(column.meaning for column in columns),
        "Ranges are 95% intervals." * intervals,
        *_pooling(report, intervals),
        describe(report.rows),
        "Measuring is unfinished." * (not report.finished),
    ]
    return printable(" ".join(filter(None, sentences)))


def _pooling(report: Report, intervals: bool) -> Iterator[str]:
    text = report.presentation.text
    seeded: dict[str, dict[str, None]] = defaultdict(dict)
    for line in (line for line in report.pooled if line.average_over):
        count = len(line.members)
        seeded[f"{count} value{'s' * (count > 1)} of {line.average_over}"][text(line.label)] = None
    if seeded:
        over = (what + f" ({', '.join(labels)})" * (len(seeded) > 1) for what, labels in seeded.items())
        yield f"A line with ± gives means, and the sample standard deviation, over {listed(over)}."
        yield "Its range is the uncertainty of measuring these checkpoints, not of training others." * intervals
    for label, tasks in dict.fromkeys((line.task, line.tasks) for line in report.pooled if is_average(line)):
        yield f"{text(label)} is the unweighted mean over {listed(map(text, tasks))}."
    if counts := sorted({line.processes for line in report.lines() if isinstance(line, Pooled)} - {1}):
        across = ", and the interval of their Speed is across these" * intervals
        yield f"Repeated runs are pooled over {' or '.join(map(str, counts))} processes{across}."
