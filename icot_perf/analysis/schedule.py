"""Which examples a round takes, and in which order the rows take them."""

from itertools import pairwise

__all__ = ["FEWEST_ROUNDS", "round_examples", "round_order"]

FEWEST_ROUNDS = 3  # for an interval


def round_examples(examples: int, rounds: int) -> list[range]:
    """Consecutive shares whose sizes differ by at most one. None is empty, so few examples give fewer rounds."""
    rounds = min(rounds, examples)
    if rounds == 0:
        return []
    return [range(start, stop) for start, stop in pairwise(examples * i // rounds for i in range(rounds + 1))]


def round_order(rows: int, round_index: int) -> list[int]:
    """Each odd round mirrors the one before it, which cancels a steady drift. Each such pair starts one place on."""
    order = [(place + round_index // 2) % rows for place in range(rows)]
    return order[::-1] if round_index % 2 else order
