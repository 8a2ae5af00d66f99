"""Intervals, tests and percentiles. scipy.special loads several times faster than scipy.stats."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from icot_perf.analysis.results import Interval
from icot_perf.analysis.schedule import FEWEST_ROUNDS

__all__ = ["paired_p_value", "percentile", "ratio_interval", "wilson_interval"]

_ALPHA = 0.05


def wilson_interval(correct: int, n: int) -> Interval:
    """Wilson's score interval on a proportion, without continuity correction."""
    z = float(special.ndtri(1 - _ALPHA / 2))
    centre = (correct + z**2 / 2) / (n + z**2)
    half = z * math.sqrt(correct * (n - correct) / n + z**2 / 4) / (n + z**2)
    return (0.0 if correct == 0 else centre - half, 1.0 if correct == n else centre + half)


def paired_p_value(only_first: int, only_second: int) -> float:
    """McNemar's exact two-sided test, from the counts of examples that only one of two rows got right."""
    if only_first == only_second:
        return 1.0
    return min(1.0, 2 * float(special.bdtr(min(only_first, only_second), only_first + only_second, 0.5)))


def ratio_interval(numerators: Sequence[float], denominators: Sequence[float]) -> Interval | None:
    """An interval on sum(numerators) / sum(denominators), given one pair per round: the jackknife of its log, with t.

    A mean of the rounds' own ratios would be another quantity where rounds hold unequal work.
    """
    rounds = len(numerators)
    if rounds < FEWEST_ROUNDS:
        return None
    top, bottom = np.asarray(numerators, dtype=float), np.asarray(denominators, dtype=float)
    without_each = np.log((top.sum() - top) / (bottom.sum() - bottom))
    error = math.sqrt((rounds - 1) * without_each.var())
    factor = math.exp(float(special.stdtrit(rounds - 1, 1 - _ALPHA / 2)) * error)
    ratio = sum(numerators) / sum(denominators)
    return (ratio / factor, ratio * factor)


def percentile(values: Sequence[float], percent: int) -> float | None:
    """None unless there are enough values for the largest to lie above the true percentile with 95% probability."""
    if (percent / 100) ** len(values) > _ALPHA:
        return None
    return float(np.percentile(values, percent))
