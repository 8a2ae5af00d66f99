"""Rescoring the outputs that run folders store."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from icot_perf.errors import InputError
from icot_perf.records.runs import RowRecord, Run, Sample, Turn
from icot_perf.records.study import Rule
from icot_perf.score.counts import Counts, RowScore, Score
from icot_perf.store import find_runs, read_run
from icot_perf.tasks.answers import check_gold, judge


def score_runs(path: Path, rule: Rule | None, marker: str | None) -> Score:
    rows: list[RowScore] = []
    notes = []
    for folder in find_runs(path):
        run = read_run(folder)
        rows.extend(_rows(run, rule, marker))
        if not run.manifest.finished:
            notes.append(f"{folder} is unfinished: these are the counts of its whole rounds so far.")
    if not rows:
        raise InputError(f"{path} has no rows to score. Measure again.")
    # Beside a model that has no accuracy, the baseline's must not pass for it.
    first = min(range(len(rows)), key=lambda index: (rows[index].is_baseline, rows[index].accuracy is None))
    counts = {name: getattr(rows[first], name) for name in Counts.__struct_fields__}
    return Score(**counts, row=first, rows=tuple(rows), finished=not notes, notes=tuple(notes))


def _rows(run: Run, rule: Rule | None, marker: str | None) -> Iterator[RowScore]:
    samples: defaultdict[tuple[int, str, str], dict[int, Sample]] = defaultdict(dict)
    for sample in run.samples:
        samples[sample.turn, sample.label, sample.engine][sample.example] = sample
    seen = set()
    for index, turn in enumerate(run.manifest.turns):
        for record in turn.rows:
            key = turn.group, turn.task, record.label, record.engine
            if key in seen:  # a baseline is measured again in each turn, on the same examples
                continue
            seen.add(key)
            own = samples[index, record.label, record.engine].values()
            row = RowScore(
                n=len(own),
                rule=rule or record.rule,
                marker=record.marker if marker is None else marker,
                run=run.folder,
                group=turn.group,
                task=turn.task,
                label=record.label,
                engine=record.engine,
                is_baseline=record.label == turn.baseline,
                notes=tuple(_notes(turn, record, len(own))),
            )
            scorable = own and not record.timing_only and record.failure is None
            yield _counted(row, own, record.last_marker) if scorable else row


def _counted(row: RowScore, samples: Iterable[Sample], last_marker: bool) -> RowScore:
    counts = Counter(_outcome(sample, row.rule, row.marker, last_marker) for sample in samples)
    outcomes = {name: counts[name] for name in ("correct", "capped", "unparsed", "wrong")}
    return replace(row, accuracy=counts["correct"] / row.n, **outcomes)


def _outcome(sample: Sample, rule: Rule, marker: str, last_marker: bool) -> str:
    check_gold(sample.gold, rule, f"The gold of {sample.task}, example {sample.example},")
    verdict = judge(sample.text, sample.gold, rule=rule, marker=marker, last_marker=last_marker)
    if verdict.correct:
        return "correct"
    if sample.stop_reason in ("cap", "context"):
        return "capped"
    return "unparsed" if verdict.answer is None else "wrong"


def _notes(turn: Turn, record: RowRecord, measured: int) -> Iterator[str]:
    if record.failure is not None:
        yield f"Failed, so it has no accuracy: {record.failure}"
    elif not turn.finished:
        yield f"Unfinished: {measured} of {turn.examples} examples are measured."
    if record.timing_only:
        yield "Timing-only: its lengths are assumed, and it has no accuracy."
    if turn.generated:
        yield "The examples are generated, not a published test set."
    yield from record.notices
