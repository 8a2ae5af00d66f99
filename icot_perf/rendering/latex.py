"""The table as a float for \\input, needing only booktabs.

Without graphicx nothing can be scaled, so the width is estimated here: first the type shrinks, then tasks move to a
further tabular below.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from icot_perf.rendering.latex_text import escape, spelled
from icot_perf.rendering.table import Block, Cell, Line, Table

ARTICLE_WIDTH_PT = 345.0  # \textwidth of the article class, narrower than that of the usual conference styles


class _Style(NamedTuple):
    size: str
    em_pt: float
    interval_size: str
    interval_em_pt: float
    tabcolsep_pt: float


class _Band(NamedTuple):
    """What one tabular holds."""

    tasks: Sequence[int]
    columns: Sequence[int]


# The ems are Computer Modern's in a 10 pt document. Times is narrower.
_STYLES = (_Style(r"\small", 9.25, r"\scriptsize", 8.0, 4), _Style(r"\footnotesize", 8.5, r"\scriptsize", 8.0, 2))
_NAME_SHARE = 0.35  # of the width; a label or a task's name that needs more is wrapped


def to_latex(table: Table, name: str = "results", width_pt: float = ARTICLE_WIDTH_PT) -> str:
    """`name` makes the float's \\label, and `width_pt` is the \\linewidth to fit."""
    layout = min((_Layout(table, style, width_pt) for style in _STYLES), key=lambda layout: len(layout.bands()))
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', name)}}}",
        rf"\smallskip{layout.style.size}\setlength{{\tabcolsep}}{{{layout.style.tabcolsep_pt:g}pt}}",
        "\n\\par\\medskip\n".join("\n".join(layout.tabular(band)) for band in layout.bands()),
    ]
    if table.notes:
        lines.append(r"\par\smallskip\footnotesize\raggedright")
        lines += [rf"\textsuperscript{{{mark}}}\,{escape(text)}\par" for mark, text in table.notes.items()]
    return "\n".join([*lines, r"\end{table}"]) + "\n"


class _Layout(NamedTuple):
    table: Table
    style: _Style
    width_pt: float

    def bands(self) -> list[_Band]:
        """The fewest tabulars, equally full, that fit. If one task does not fit alone, its columns are parted."""
        tasks, columns = range(len(self.table.tasks)), range(len(self.table.columns))
        plans = [[_Band(some, columns) for some in parts] for parts in _partitions(tasks)]
        plans += [[_Band([task], some) for task in tasks for some in parts] for parts in _partitions(columns)]
        return next((plan for plan in plans if max(map(self._width_pt, plan), default=0) <= self.width_pt), plans[-1])

    def tabular(self, band: _Band) -> Iterator[str]:
        # A task's marks have a narrow column of their own, so that they do not push figures out of line.
        span = len(band.columns) + 1
        yield rf"\begin{{tabular}}{{@{{}}l{('c' * len(band.columns) + '@{}l') * len(band.tasks)}@{{}}}}"
        yield r"\toprule"
        titles = [self._name(self.table.tasks[task], r"\centering") for task in band.tasks]
        yield _row(["", *(rf"\multicolumn{{{span}}}{{c}}{{{title}}}" for title in titles)])
        firsts = range(2, 2 + span * len(band.tasks), span)
        yield " ".join(rf"\cmidrule(l{{2pt}}r{{2pt}}){{{first}-{first + span - 1}}}" for first in firsts)
        yield _row(
            ["Method", *[*(escape(self.table.columns[column]) for column in band.columns), ""] * len(band.tasks)]
        )
        for block in self.table.blocks_under(band.tasks):
            yield from self._block(block, band)
        yield r"\bottomrule"
        yield r"\end{tabular}"

    def _block(self, block: Block, band: _Band) -> Iterator[str]:
        yield r"\midrule"
        if block.heading:
            heading = self._name(block.heading, r"\raggedright", room_pt=self._width_pt(band))
            yield _row(
                [rf"\multicolumn{{{1 + (len(band.columns) + 1) * len(band.tasks)}}}{{@{{}}l}}{{\itshape {heading}}}"]
            )
        for line in block.lines:
            yield from self._line(line, band)

    def _line(self, line: Line, band: _Band) -> Iterator[str]:
        figures, intervals = [self._name(line.label, r"\raggedright")], [""]
        for task in band.tasks:
            entry = self.table.entry(line, task)
            cells = [entry.cells[column] for column in band.columns]
            figures += [*map(_figure, cells), entry.marks and rf"\textsuperscript{{{entry.marks}}}"]
            intervals += [
                *(cell.interval and f"{{{self.style.interval_size} {_dashed(cell.interval)}}}" for cell in cells),
                "",
            ]
        if any(intervals):
            yield _row(figures) + "[-2pt]"
            yield _row(intervals) + "[1pt]"
        else:
            yield _row(figures)

    def _name(self, text: str, alignment: str, room_pt: float | None = None) -> str:
        room_pt = room_pt or _NAME_SHARE * self.width_pt
        if _ems(text) * self.style.em_pt <= room_pt:
            return escape(text)
        return rf"\parbox[b]{{{room_pt:.0f}pt}}{{{alignment}\strut {escape(text)}}}"

    def _width_pt(self, band: _Band) -> float:
        style, most_pt = self.style, _NAME_SHARE * self.width_pt
        lines = [line for block in self.table.blocks_under(band.tasks) for line in block.lines]
        total = min(most_pt, max(_ems(text) for text in ["Method", *(line.label for line in lines)]) * style.em_pt)
        for task in band.tasks:
            entries = [self.table.entry(line, task) for line in lines]
            own = max(_ems(entry.marks) for entry in entries) * style.interval_em_pt
            for column in band.columns:
                cells = [entry.cells[column] for entry in entries]
                figure = max(_ems(self.table.columns[column]), *(_ems(cell.text, cell.best) for cell in cells))
                interval = max(_ems(cell.interval) for cell in cells)
                own += max(figure * style.em_pt, interval * style.interval_em_pt) + 2 * style.tabcolsep_pt
            total += max(own, min(most_pt, _ems(self.table.tasks[task]) * style.em_pt) + 3 * style.tabcolsep_pt)
        return total


def _partitions(items: range) -> list[list[range]]:
    """`items` in one part, then in two, and so on down to one item a part."""
    sizes = dict.fromkeys(math.ceil(len(items) / parts) for parts in range(1, len(items) + 1))
    return [[items[start : start + size] for start in range(0, len(items), size)] for size in sizes]


def _ems(text: str, bold: bool = False) -> float:
    """Close to the width in Computer Modern, and seldom below it."""
    return sum(map(_character_ems, spelled(text))) * (1.15 if bold else 1)


def _character_ems(char: str) -> float:
    if char in " .,:;'!-Iiljft[]()":
        return 0.34 if char != "." else 0.28
    if char in "WMmw@%&—…":
        return 1.0
    if char.isdigit() or char in "–/":
        return 0.5
    return 0.53 if char.isascii() and char.islower() else 0.76


def _figure(cell: Cell) -> str:
    return rf"\textbf{{{cell.text}}}" if cell.best else _dashed(cell.text)


def _dashed(number: str) -> str:
    return number.replace("–", "--")


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells).strip() + r" \\"
