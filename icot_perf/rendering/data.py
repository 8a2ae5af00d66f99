"""Every figure at full precision, for programs and spreadsheets."""

import csv
import io
import json

import msgspec
from msgspec.structs import asdict

from icot_perf.analysis.results import Conditions, Report, Result
from icot_perf.rendering.conditions import with_table_notes
from icot_perf.text import printable

_SPREAD = {
    "conditions": Conditions.__struct_fields__,
    "accuracy_interval": ("accuracy_low", "accuracy_high"),
    "speed_interval": ("speed_low", "speed_high"),
    "notes": ("note_kinds", "notes"),
}
_CSV_COLUMNS = [name for field in Result.__struct_fields__ for name in _SPREAD.get(field, (field,))]


def to_json(report: Report) -> str:
    """One object, with no final newline. It is all ASCII, so no label can reach a terminal as a control code."""
    return json.dumps(msgspec.to_builtins(with_table_notes(report)), indent=2)


def to_csv(report: Report) -> str:
    """A line for each result. A figure that cannot be stated is an empty cell."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for row in with_table_notes(report).rows:
        values = asdict(row) | asdict(row.conditions)
        for field in ("accuracy_interval", "speed_interval"):
            values.update(zip(_SPREAD[field], values[field] or (None, None), strict=True))
        values["software"] = "; ".join(row.conditions.software)
        values["note_kinds"] = " ".join(dict.fromkeys(note.kind for note in row.notes))
        values["notes"] = " ".join(note.text for note in row.notes)
        writer.writerow(_inert(values[name]) for name in _CSV_COLUMNS)
    return file.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
