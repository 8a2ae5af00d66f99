"""The columns that can stand under a task, and the names that `--columns` knows them by."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from icot_perf.analysis.results import Interval, Result
from icot_perf.errors import InputError
from icot_perf.rendering import rounding
from icot_perf.text import suggestion


class Column(NamedTuple):
    heading: str
    value: Callable[[Result], float | None]
    show: Callable[[float], str]
    interval: Callable[[Result], Interval | None] = lambda _: None


ACCURACY = Column("Acc", lambda row: row.accuracy, rounding.accuracy, lambda row: row.accuracy_interval)
SPEED = Column("Speed", lambda row: row.speed_normalized, rounding.ratio, lambda row: row.speed_interval)
SPEEDUP = Column("Over hf", lambda row: row.speedup_over_hf, rounding.ratio)
AGREEMENT = Column("Agree", lambda row: row.agree_with_hf, str)

_OPTIONAL: dict[str, tuple[Column, ...]] = {
    "intervals": (),  # they join Acc and Speed
    "examples-per-s": (Column("Ex/s", lambda row: row.examples_per_s, rounding.quantity),),
    "latency": (
        Column("p50 ms", lambda row: row.latency_p50_ms, rounding.quantity),
        Column("p90 ms", lambda row: row.latency_p90_ms, rounding.quantity),
        Column("p99 ms", lambda row: row.latency_p99_ms, rounding.quantity),
    ),
    "passes": (Column("Passes", lambda row: row.passes_per_example, rounding.mean_count),),
    "tokens": (Column("Tokens", lambda row: row.tokens_per_example, rounding.mean_count),),
    "joules": (Column("J/ex", lambda row: row.joules_per_example, rounding.quantity),),
    "n": (Column("n", lambda row: row.n, str),),
    "counts": (Column("Unparsed", lambda row: row.unparsed, str), Column("Capped", lambda row: row.capped, str)),
}
NAMES = tuple(_OPTIONAL)
ON_SCREEN = ("intervals", "examples-per-s", "passes", "counts")  # the default in a terminal and in HTML


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in _OPTIONAL:
            raise InputError(f"--columns has no column {name!r}. {suggestion(name, NAMES)}")


def choose_columns(names: Sequence[str], rows: Sequence[Result]) -> tuple[Column, ...]:
    """Acc and Speed, the comparison with `hf` where another engine has one, then the columns named."""
    columns = [ACCURACY, SPEED]
    others = [row for row in rows if row.engine != "hf"]
    columns += [column for column in (SPEEDUP, AGREEMENT) if any(column.value(row) is not None for row in others)]
    for name in dict.fromkeys(names):
        columns += [column for column in _OPTIONAL[name] if name != "counts" or any(map(column.value, rows))]
    return tuple(columns)
