"""Whether a row's latency or accuracy changed by more than chance and the margin allow."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from scipy import special

from icot_perf.analysis.diagnosis.matching import Match, Side
from icot_perf.analysis.diagnosis.results import AccuracyChange, Flip, LatencyChange, Verdict
from icot_perf.analysis.estimates import paired_p_value, ratio_interval
from icot_perf.records.runs import Sample

__all__ = ["accuracy_changes", "holm", "latency_changes"]

_ALPHA = 0.05
_ALPHA_ALONE = 0.01  # with one run a side: its rounds drift together, so their spread understates the noise


class _Spread(NamedTuple):
    error: float  # the standard error of the log ratio
    freedom: float


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down adjustment. None stands for a test that could not be made, and does not count."""
    tests = sorted((p, place) for place, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, place) in enumerate(tests):
        adjusted[place] = floor = min(1.0, max(floor, p * (len(tests) - rank)))
    return adjusted


def latency_changes(matches: Sequence[Match], margin: float) -> list[LatencyChange | None]:
    """None where no example was timed on both sides."""
    limit = math.log1p(margin)
    spreads = [_spread(match) if match.timed_examples else None for match in matches]
    tests = [_p_value(match, spread, limit) if spread else None for match, spread in zip(matches, spreads, strict=True)]
    return [
        _latency_change(match, spread, p_value, limit) if match.timed_examples else None
        for match, spread, p_value in zip(matches, spreads, holm(tests), strict=True)
    ]


def _log_ms(side: Side, examples: Sequence[int]) -> list[float]:
    return [math.log(fmean(one.samples[example].latency_ns for example in examples) / 1e6) for one in side.timed]


def _log_ratio(match: Match) -> float:
    return fmean(_log_ms(match.new, match.timed_examples)) - fmean(_log_ms(match.old, match.timed_examples))


def _spread(match: Match) -> _Spread | None:
    """Between processes, where there are several. A few can agree by luck, so the rounds' own error is the floor."""
    old, new = (_log_ms(side, match.timed_examples) for side in (match.old, match.new))
    within = _spread_of_rounds(match)
    if len(old) == len(new) == 1:
        return within
    if min(len(old), len(new)) == 1:  # the lone run is taken to vary as the other side's do
        several = max(old, new, key=len)
        squared, freedom = variance(several) * (1 + 1 / len(several)), len(several) - 1.0
    else:  # Welch
        parts = [(variance(side) / len(side), len(side) - 1) for side in (old, new)]
        squared = sum(part for part, _ in parts)
        freedom = squared**2 / sum(part**2 / count for part, count in parts) if squared else len(old) + len(new) - 2
    return _Spread(max(math.sqrt(squared), within.error if within else 0.0), freedom)


def _spread_of_rounds(match: Match) -> _Spread | None:
    """The jackknife over rounds, in each of which both sides took the same examples."""
    examples = match.timed_examples
    cuts = [[side.timed[0].samples[example].round for example in examples] for side in (match.old, match.new)]
    rounds: dict[int, list[int]] = {}
    for example, number in zip(examples, max(cuts, key=lambda cut: len(set(cut))), strict=True):
        rounds.setdefault(number, []).append(example)
    old, new = (
        [len(share) * side.mean(share, lambda sample: sample.latency_ns) for share in rounds.values()]
        for side in (match.old, match.new)
    )
    if (bounds := ratio_interval(new, old)) is None:
        return None
    return _Spread(math.log(bounds[1] / bounds[0]) / 2 / _critical(len(rounds) - 1), len(rounds) - 1)


def _critical(freedom: float) -> float:
    return float(special.stdtrit(freedom, 1 - _ALPHA / 2))


def _alone(match: Match) -> bool:
    return len(match.old.timed) == len(match.new.timed) == 1


def _own_change(match: Match) -> float:
    """The size of the log ratio, less as much of it as the host's own change in speed could account for."""
    change = _log_ratio(match)
    return abs(change) - max(0.0, math.copysign(1, change) * math.log(match.host_slowdown))


def _p_value(match: Match, spread: _Spread, limit: float) -> float:
    """Rounds cannot show how processes differ, so with one run a side the test is against the margin, not zero."""
    distance = _own_change(match) - (limit if _alone(match) else 0.0)
    if distance <= 0:
        return 1.0
    return 2 * float(special.stdtr(spread.freedom, -distance / spread.error)) if spread.error else 0.0


def _latency_change(match: Match, spread: _Spread | None, p_value: float | None, limit: float) -> LatencyChange:
    old, new = (fmean(_log_ms(side, match.timed_examples)) for side in (match.old, match.new))
    verdict: Verdict = "inconclusive"
    interval = None
    if spread is not None and p_value is not None:
        half = _critical(spread.freedom) * spread.error
        interval = (math.expm1(new - old - half), math.expm1(new - old + half))
        if abs(new - old) + half <= limit:
            verdict = "unchanged"
        elif p_value < (_ALPHA_ALONE if _alone(match) else _ALPHA) and _own_change(match) > limit:
            verdict = "regressed" if new > old else "improved"
    counts = len(match.timed_examples), len(match.old.timed), len(match.new.timed)
    return LatencyChange(verdict, *counts, math.exp(old), math.exp(new), math.expm1(new - old), interval, p_value)


def accuracy_changes(matches: Sequence[Match]) -> list[AccuracyChange | None]:
    """None where no example was scored on both sides."""
    paired = []
    for match in matches:
        old, new = _answers(match.old), _answers(match.new)
        paired.append([(example, old[example], new[example]) for example in sorted(old.keys() & new.keys())])
    counts = [Counter((old.correct, new.correct) for _, old, new in pairs) for pairs in paired]
    p_values = holm([paired_p_value(count[True, False], count[False, True]) if count else None for count in counts])
    return [None if p is None else _accuracy_change(pairs, p) for pairs, p in zip(paired, p_values, strict=True)]


def _answers(side: Side) -> dict[int, Sample]:
    """Repeats of an example are no new evidence: it counts once, as most of the side's runs answered it."""
    repeats: dict[int, list[Sample]] = {}
    for process in (process for process in side.processes if process.row.scored):
        for example, sample in process.samples.items():
            repeats.setdefault(example, []).append(sample)
    return {
        example: max(samples, key=lambda one: sum(other.correct == one.correct for other in samples))
        for example, samples in repeats.items()
    }


def _accuracy_change(pairs: Sequence[tuple[int, Sample, Sample]], p_value: float) -> AccuracyChange:
    flips = [
        Flip(example, new.gold, old.text, new.text, bool(new.correct))
        for example, old, new in pairs
        if old.correct != new.correct
    ]
    was, now = sum(bool(old.correct) for _, old, _ in pairs), sum(bool(new.correct) for _, _, new in pairs)
    verdict: Verdict = "inconclusive" if flips else "unchanged"
    if p_value < _ALPHA:
        verdict = "regressed" if now < was else "improved"
    return AccuracyChange(verdict, len(pairs), was, now, p_value, tuple(sorted(flips, key=lambda f: f.now_correct)))
