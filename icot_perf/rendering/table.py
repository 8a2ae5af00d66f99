"""The paper's table, in no format yet: methods down, tasks across, Acc and Speed under each, grouped by model.

Every string in it is plain text without control characters. Each format escapes the rest in its own way.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, product
from string import ascii_lowercase
from typing import NamedTuple

from msgspec.structs import replace

from icot_perf.analysis.results import Note, Report, Result
from icot_perf.rendering import rounding
from icot_perf.rendering.columns import ACCURACY, AGREEMENT, SPEED, SPEEDUP, Column, choose_columns
from icot_perf.rendering.conditions import MIXED_CONDITIONS, describe, with_table_notes
from icot_perf.text import printable

UNSTATED = "–"
_MOST_TIMING_NOTES = 4
_TIMING_ONLY = Note(
    "timing-only",
    "Timing only: lengths are assumed for this row or its baseline (the CSV and JSON formats state them). "
    "A timing-only row has no accuracy.",
)


class Cell(NamedTuple):
    text: str
    interval: str = ""
    best: bool = False


class Entry(NamedTuple):
    """One result: a cell for each of the table's columns, and the marks of its notes."""

    cells: tuple[Cell, ...]
    marks: str = ""


class Line(NamedTuple):
    label: str
    entries: dict[int, Entry]  # by index into `Table.tasks`; absent where the task was not measured


class Block(NamedTuple):
    """One group on one engine."""

    heading: str  # may be empty
    lines: tuple[Line, ...]


class Table(NamedTuple):
    tasks: tuple[str, ...]
    columns: tuple[str, ...]  # the headings under each task
    blocks: tuple[Block, ...]
    notes: dict[str, str]  # by mark
    caption: str

    def entry(self, line: Line, task: int) -> Entry:
        return line.entries.get(task, Entry((Cell(""),) * len(self.columns)))

    def blocks_under(self, tasks: Sequence[int]) -> list[Block]:
        """The blocks and lines that have a result under any of these tasks."""
        return [
            Block(block.heading, lines)
            for block in self.blocks
            if (lines := tuple(line for line in block.lines if line.entries.keys() & tasks))
        ]


def build_table(report: Report, column_names: Sequence[str] = ()) -> Table:
    rows = _with_few_timing_notes(with_table_notes(report).rows)
    columns = choose_columns(column_names, rows)
    intervals = "intervals" in column_names
    tasks = list(dict.fromkeys(row.task for row in rows))
    marks = dict(zip(dict.fromkeys(note.text for row in rows for note in row.notes), _marks(), strict=False))
    engines = list(dict.fromkeys(row.engine for row in rows))
    blocks = []
    for group, engine in product(dict.fromkeys(row.group for row in rows), engines):
        if members := [row for row in rows if (row.group, row.engine) == (group, engine)]:
            heading = ", ".join(filter(None, [group, f"engine {engine}" if len(engines) > 1 else ""]))
            blocks.append(Block(printable(heading), _lines(members, tasks, columns, intervals, marks)))
    blocks.sort(key=lambda block: bool(block.heading))  # rows with no heading would seem to belong to the one above
    return Table(
        tasks=tuple(map(printable, tasks)),
        columns=tuple(column.heading for column in columns),
        blocks=tuple(blocks),
        notes={mark: printable(text) for text, mark in marks.items()},
        caption=printable(_caption(report, columns, intervals)),
    )


def _with_few_timing_notes(rows: Sequence[Result]) -> Sequence[Result]:
    """Each states its own lengths, so a whole study's would outgrow the table."""
    kind = _TIMING_ONLY.kind
    if len({note for row in rows for note in row.notes if note.kind == kind}) <= _MOST_TIMING_NOTES:
        return rows
    return [replace(row, notes=tuple(_TIMING_ONLY if n.kind == kind else n for n in row.notes)) for row in rows]


def _marks() -> Iterator[str]:
    for length in count(1):
        yield from map("".join, product(ascii_lowercase, repeat=length))


def _lines(
    rows: Sequence[Result], tasks: list[str], columns: Sequence[Column], intervals: bool, marks: dict[str, str]
) -> tuple[Line, ...]:
    """A line for each label and method, and a further one for each result that would fall in a cell already taken."""
    best = {
        (task, column): _best([row for row in rows if row.task == task], column)
        for task in tasks
        for column in (ACCURACY, SPEED)
    }
    methods = {row.label: {other.method for other in rows if other.label == row.label} for row in rows}
    seen: Counter[tuple[str, str]] = Counter()
    lines: dict[tuple[str, int], dict[int, Entry]] = defaultdict(dict)
    for row in rows:
        label = row.label if len(methods[row.label]) == 1 else f"{row.label} ({row.method})"
        cells = tuple(_cell(row, column, intervals, best.get((row.task, column))) for column in columns)
        own = sorted({marks[note.text] for note in row.notes}, key=lambda mark: (len(mark), mark))
        lines[label, seen[label, row.task]][tasks.index(row.task)] = Entry(cells, ",".join(own))
        seen[label, row.task] += 1
    return tuple(Line(printable(label), entries) for (label, _), entries in lines.items())


def _best(rows: Sequence[Result], column: Column) -> str | None:
    """The highest figure as it is shown, so that ties are all bold. None where the rows cannot be ranked."""
    rivals = [(value, row) for row in rows if (value := column.value(row)) is not None]
    footings = {_footing(row, column) for _, row in rivals}
    return column.show(max(value for value, _ in rivals)) if len(rivals) > 1 and len(footings) == 1 else None


def _footing(row: Result, column: Column) -> tuple[object, ...]:
    conditions = (row.baseline, *(note for note in row.notes if note.kind == MIXED_CONDITIONS))
    return (row.data_sha256, row.n, *(conditions if column is SPEED else ()))


def _cell(row: Result, column: Column, intervals: bool, best: str | None) -> Cell:
    value = column.value(row)
    if value is None:
        return Cell(UNSTATED)
    text = f"{value}/{row.n}" if column is AGREEMENT else column.show(value)
    bounds = column.interval(row) if intervals else None
    return Cell(text, rounding.interval(bounds, text) if bounds and bounds[0] != bounds[1] else "", text == best)


def _caption(report: Report, columns: Sequence[Column], intervals: bool) -> str:
    baselines = list(dict.fromkeys(row.baseline for row in report.rows if row.baseline))
    divisor = baselines[0] if len(baselines) == 1 else "each group's baseline"
    if len(baselines) > 1:
        divisor += f" ({', '.join(baselines)})"
    sentences = [f"Acc is exact-match accuracy. Speed is examples per second at batch 1, relative to {divisor}."]
    if SPEEDUP in columns:
        sentences.append("Over hf is the speed-up over the same row on the hf engine.")
    if AGREEMENT in columns:
        sentences.append("Agree counts the outputs whose tokens equal those on hf.")
    if intervals:
        sentences.append("Ranges are 95% intervals.")
    sentences.append(describe(report.rows))
    if not report.finished:
        sentences.append("Measuring is unfinished.")
    return " ".join(filter(None, sentences))
