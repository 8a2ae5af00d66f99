"""Examples that the caller holds in memory, as the rows that a file would give."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from icot_perf.errors import InputError
from icot_perf.tasks.examples import Example
from icot_perf.tasks.tables import Row, filled_rows, named

_SOURCE = "The list of examples"


def rows_in_memory(examples: Any) -> list[Row]:
    """From a list of dicts, anything that yields them, such as a `datasets` split, or a pandas DataFrame."""
    if hasattr(examples, "iloc") and hasattr(examples, "columns"):
        examples = examples.to_dict("records")
    if isinstance(examples, Mapping | bytes) or not isinstance(examples, Iterable):
        raise InputError(f"The task is a {type(examples).__name__}. Give a list of dicts, one for each example.")
    return filled_rows(_SOURCE, _rows(examples))


def _rows(examples: Iterable[Any]) -> Iterator[Row]:
    for index, item in enumerate(examples):
        if isinstance(item, Example):
            item = {"question": item.question, "answer": item.answer, "chain": item.chain}
        if not isinstance(item, Mapping):
            raise InputError(f'{_SOURCE} holds {item!r:.40} at index {index}. Give {{"question": ..., "answer": ...}}.')
        yield Row(f"{_SOURCE}, index {index}", _plain(item))


def _plain(value: Any) -> Any:
    """As JSON would hold it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return named((str(key), _plain(part)) for key, part in value.items())
    return [_plain(part) for part in value] if isinstance(value, list | tuple) else value
