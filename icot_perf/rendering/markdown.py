"""The table in GitHub's Markdown, which has one row of headings and so names the task in each."""

import re

from tabulate import tabulate

from icot_perf.rendering.table import Cell, Entry, Table


def to_markdown(table: Table) -> str:
    headings = ["Method", *(f"{_escape(task)} {column}" for task in table.tasks for column in table.columns)]
    rows = []
    for block in table.blocks:
        if block.heading:
            rows.append([f"*{_escape(block.heading)}*", *[""] * (len(headings) - 1)])
        for line in block.lines:
            cells = [text for task in range(len(table.tasks)) for text in _entry(table.entry(line, task))]
            rows.append([_escape(line.label), *cells])
    grid = tabulate(rows, headings, "pipe", disable_numparse=True, colalign=["left"] + ["right"] * (len(headings) - 1))
    notes = [f"<sup>{mark}</sup> {_escape(text)}" for mark, text in table.notes.items()]
    return "\n\n".join([grid, _escape(table.caption), *notes]) + "\n"


def _entry(entry: Entry) -> list[str]:
    texts = [_cell(cell) for cell in entry.cells]
    if entry.marks:
        texts[-1] += f" <sup>{entry.marks}</sup>"
    return texts


def _cell(cell: Cell) -> str:
    figure = f"**{cell.text}**" if cell.best else cell.text
    return f"{figure} ({cell.interval})" if cell.interval else figure


def _escape(text: str) -> str:
    """Users' text never starts a line, so only the characters of inline markup need escaping."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text.strip())
