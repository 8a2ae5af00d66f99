"""The rules that say whether a round's timings count. They read telemetry alone, never a latency."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from icot_perf.records import Record
from icot_perf.records.conditions import CardState
from icot_perf.records.runs import Reading, Run

__all__ = ["Attempt", "attempts", "clocks_apart", "power_capped", "round_faults", "shared", "sync_boosted"]

# Bits of NVML's clock-event reasons. The others (idle, application clocks, display) are only recorded.
_POWER_CAP, _SYNC_BOOST = 0x4, 0x10
_THERMAL_SLOWDOWN = "thermal slowdown"
_SLOWDOWNS = {"hardware slowdown": 0x8, _THERMAL_SLOWDOWN: 0x20 | 0x40, "power brake": 0x80}


class Attempt(Record):
    """One attempt at one round, by all rows of a turn. A plot shades those that have faults."""

    turn: int
    round: int
    attempt: int
    start_unix_time_s: float
    end_unix_time_s: float
    faults: tuple[str, ...]
    last: bool  # the stored samples are this attempt's
    readings: tuple[Reading, ...]


def round_faults(readings: Sequence[Reading], clock_tolerance: float) -> list[str]:
    """Why one attempt at a round is invalid, given every row's reading of it. Empty if it is valid."""
    states = _states(readings)
    # A slowdown that came and went between two snapshots shows only in the cumulative counter.
    heated = _moved(state.thermal_throttled_ns for state in states)
    faults = [
        name for name, bits in _SLOWDOWNS.items() if _shows(states, bits) or (heated and name == _THERMAL_SLOWDOWN)
    ]
    if not all(power_capped([reading]) for reading in _slow_readings(readings, clock_tolerance)):
        faults.append(f"SM clocks more than {clock_tolerance * 100:g}% apart")
    return faults


def attempts(run: Run) -> list[Attempt]:
    """Every stored attempt, judged, by turn, round and attempt."""
    grouped: dict[tuple[int, int, int], list[Reading]] = defaultdict(list)
    for reading in run.readings:
        grouped[reading.turn, reading.round, reading.attempt].append(reading)
    last = {(turn, round_index): attempt for turn, round_index, attempt in sorted(grouped)}
    return [
        Attempt(
            turn=turn,
            round=round_index,
            attempt=attempt,
            start_unix_time_s=min(reading.before.unix_time_s for reading in readings),
            end_unix_time_s=max(reading.after.unix_time_s for reading in readings),
            faults=tuple(round_faults(readings, run.manifest.study.settings.clock_tolerance)),
            last=attempt == last[turn, round_index],
            readings=tuple(readings),
        )
        for (turn, round_index, attempt), readings in sorted(grouped.items())
    ]


def clocks_apart(readings: Sequence[Reading], clock_tolerance: float) -> bool:
    """In a valid attempt, this is a gap that the power cap explains."""
    return bool(_slow_readings(readings, clock_tolerance))


def power_capped(readings: Sequence[Reading]) -> bool:
    states = _states(readings)
    return _shows(states, _POWER_CAP) or _moved(state.power_capped_ns for state in states)


def sync_boosted(readings: Sequence[Reading]) -> bool:
    return _shows(_states(readings), _SYNC_BOOST)


def shared(readings: Sequence[Reading]) -> bool:
    return any(state.other_processes for state in _states(readings))


def _slow_readings(readings: Sequence[Reading], clock_tolerance: float) -> list[Reading]:
    """Only `after` shows the clock that a row ran at: before its work, the card may have been idling."""
    clocks = [
        (reading, card.sm_clock_mhz)
        for reading in readings
        if (card := reading.after.card) is not None and card.sm_clock_mhz is not None
    ]
    fastest = max((mhz for _, mhz in clocks), default=0)
    return [reading for reading, mhz in clocks if fastest - mhz > clock_tolerance * fastest]


def _states(readings: Sequence[Reading]) -> list[CardState]:
    return [card for reading in readings for card in (reading.before.card, reading.after.card) if card is not None]


def _shows(states: Sequence[CardState], bits: int) -> bool:
    return any((state.clock_event_reasons or 0) & bits for state in states)


def _moved(counter: Iterable[int | None]) -> bool:
    return len(set(counter) - {None}) > 1
