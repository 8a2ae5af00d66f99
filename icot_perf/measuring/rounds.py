"""The order of a round's calls."""

from collections.abc import Iterator, Sequence
from typing import Literal

from icot_perf.analysis.schedule import round_order

Block = list[tuple[int, int]]  # the calls between two readings, each as a row and an example


def blocks(
    rows: Sequence[int], examples: range, number: int, interleave: Literal["example", "round"]
) -> Iterator[Block]:
    """Reading a card can take milliseconds, so rows that take turns by example share one pair of readings."""
    if interleave == "example":
        yield [(rows[place], example) for example in examples for place in round_order(len(rows), example)]
    else:
        yield from ([(rows[place], example) for example in examples] for place in round_order(len(rows), number))
