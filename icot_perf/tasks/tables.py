"""Rows of named cells from JSON Lines, JSON, CSV, TSV and Parquet files."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from icot_perf.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_JSON_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks
_JSON_COMMA = re.compile(r"[\s,]*")


class Row(NamedTuple):
    place: str  # "test.csv, line 7"
    cells: dict[str, object]  # the columns that were asked for, by lower-case name
    delimiter: str = ""  # of a CSV or TSV file, whose cells do not say whether they are text or numbers


class _Object(NamedTuple):
    """A JSON object, with any repeated key still in it."""

    pairs: Sequence[tuple[str, object]]


_Found = tuple[str, Sequence[tuple[str, object]]]  # a place and its named cells


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """Every row that holds anything. The suffix names the format."""
    suffix, delimiter = path.suffix.lower(), ""
    if suffix not in TABLE_SUFFIXES:
        raise InputError(f"{path} does not end in one of {', '.join(TABLE_SUFFIXES)}. Save or rename it as one.")
    if suffix == ".parquet":
        found = _parquet_rows(path)
    elif suffix in (".csv", ".tsv"):
        text = re.sub(r"\Asep=.\n", "\n", read_text(path))  # Excel's hint; the header tells as much
        delimiter = _delimiter(path, text, required)
        found = _csv_rows(path, text, delimiter, required)
    else:
        found = _json_rows(path)
    return select_rows(str(path), found, required, optional, delimiter)


def select_rows(
    source: str, found: Iterable[_Found], required: Sequence[str], optional: Sequence[str], delimiter: str = ""
) -> list[Row]:
    rows = []
    for place, pairs in found:
        # pandas numbers even an empty row, in a column without a name.
        if not all(is_blank(value) or (not name and str(value).isdigit()) for name, value in pairs):
            rows.append(Row(place, _cells(place, pairs, required, optional), delimiter))
            check_count(source, len(rows))
    if not rows:
        raise InputError(f"{source} has no rows. Give a file with at least one.")
    return rows


def read_text(path: Path) -> str:
    """With every kind of line end as "\\n"."""
    try:
        _check_size(path, path.stat().st_size)
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL byte, so this is not UTF-8 text. Save the file as UTF-8.")
    return text


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def check_count(source: str, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{source} has more than {MAX_ROWS:,} rows, the limit. Give a part of it.")


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {size:,} bytes, over the limit of {MAX_BYTES // 2**20} MiB. Give a part of it.")


def _key(name: str) -> str:
    return name.lstrip("\ufeff").strip().lower()


def _cells(
    place: str, pairs: Sequence[tuple[str, object]], required: Sequence[str], optional: Sequence[str]
) -> dict[str, object]:
    cells: dict[str, object] = {}
    for name, value in pairs:
        if (key := _key(name)) in cells:
            raise InputError(f"{place}: {key!r} is given twice (letter case does not count). Keep one.")
        if key in required or key in optional:
            if isinstance(value, _Object):
                raise InputError(
                    f"{place}: {name!r} holds an object. Give one object for each row, with text or a number "
                    'under each key (in pandas, orient="records").'
                )
            cells[key] = value
    for key in required:
        if key not in cells:
            names = ", ".join(repr(name[:40]) for name, _ in pairs[:12])
            raise InputError(f"{place}: there is no {key!r} among {names}. Each row needs {' and '.join(required)}.")
    return cells


def _json_rows(path: Path) -> Iterator[_Found]:
    """Objects one after another, or in an array: `datasets` and pandas write either under both suffixes."""
    text = read_text(path)
    decoder = json.JSONDecoder(object_pairs_hook=_Object, parse_int=Decimal)  # int() has a limit on digits
    line, counted = 1, 0
    try:
        for start, item, value in _json_values(text, decoder):
            line, counted = line + text.count("\n", counted, start), start
            place = f"{path}, line {line}" + (f" (item {item})" if item else "")
            if not isinstance(value, _Object):
                raise InputError(f"{place}: {text[start : start + 30]!r} is not an object. Write each row as {{...}}.")
            yield place, value.pairs
    except json.JSONDecodeError as error:
        near = text[error.pos : error.pos + 40].partition("\n")[0]
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON at {near!r} ({error.msg}). Look for a row that was cut "
            "short, a comment, single quotes, or a comma too many or too few."
        ) from error
    except RecursionError as error:
        raise InputError(f"{path}: the JSON at or after line {line} is nested too deeply. Give flat rows.") from error


def _json_values(text: str, decoder: json.JSONDecoder) -> Iterator[tuple[int, int | None, object]]:
    """Each row's offset, its number if it is in an array, and its value."""
    end = 0
    while (start := _skip(_JSON_SPACE, text, end)) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that was cut short is noticed only on the next line; point at the row itself.
            at = start if text[start] == "{" else error.pos
            raise json.JSONDecodeError(error.msg.removesuffix(" at"), text, at) from error
        if not isinstance(value, list):
            yield start, None, value
            continue
        position = start + 1
        for item, element in enumerate(value, 1):
            position = _skip(_JSON_COMMA, text, position)
            yield position, item, element
            position = decoder.raw_decode(text, position)[1]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    return match.end() if (match := pattern.match(text, position)) else position


def _delimiter(path: Path, text: str, required: Sequence[str]) -> str:
    """The one under which the first row names the required columns."""
    if not (first := re.search(r'[^\s,;"]', text)):
        return ","
    start = text.rfind("\n", 0, first.start()) + 1
    header = text[start : start + 100_000]
    for delimiter in ",;\t":
        if set(required) <= set(
            map(_key, next(csv.reader(io.StringIO(header), delimiter=delimiter, skipinitialspace=True)))
        ):
            return delimiter
    line, shown = text.count("\n", 0, start) + 1, header.partition("\n")[0][:80]
    raise InputError(
        f"{path}, line {line}: {shown!r} does not name the columns {' and '.join(required)}. "
        "Start the file with a header that does, separated by commas, semicolons or tabs."
    )


def _csv_rows(path: Path, text: str, delimiter: str, required: Sequence[str]) -> Iterator[_Found]:
    header: list[str] = []
    for place, cells in _csv_records(path, text, delimiter):
        if not header:
            header = [_key(cell) for cell in cells]
            _cells(place, list(zip(header, cells, strict=True)), required, ())
            while not header[-1]:
                header.pop()
        elif set(required) <= set(map(_key, cells)):
            raise InputError(f"{place}: the header is repeated. Remove this line.")
        elif len(cells) < len(header) or not all(map(is_blank, cells[len(header) :])):
            raise InputError(
                f"{place}: the row has {len(cells)} cells and the header names {len(header)} columns. Name every "
                f"column, give one cell for each, and put a cell that holds {delimiter!r} in double quotes."
            )
        else:
            yield place, list(zip(header, cells, strict=False))


def _csv_records(path: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if not all(map(is_blank, cells)):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: not valid CSV ({error}). Close each quoted cell, and double any quote inside it."
        ) from error


def _parquet_rows(path: Path) -> Iterator[_Found]:
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as stream, pq.ParquetFile(stream) as file:
            check_count(str(path), file.metadata.num_rows)
            _check_size(path, sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)))
            table = file.read()
        columns = [column.to_pylist() for column in table.columns]
    except InputError:
        raise
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}. Check the path, or save it again.") from error
    for index, kind in enumerate(table.schema.types):
        if pa.types.is_floating(kind) and kind.bit_width < 64:  # the width decides which digits are real
            narrow = np.dtype(f"float{kind.bit_width}").type
            columns[index] = [None if is_blank(value) else narrow(value) for value in columns[index]]
    names = ["" if name.startswith("__index_level_") else name for name in table.column_names]  # pandas' row labels
    for number, values in enumerate(zip(*columns, strict=True), 1):
        yield f"{path}, row {number}", list(zip(names, values, strict=True))
