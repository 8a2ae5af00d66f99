"""What the readings of the card and the host say about a row's speed."""

from collections import Counter
from collections.abc import Iterator, Sequence

from icot_perf.analysis.crowding import busy_host
from icot_perf.analysis.measurements import Measurement
from icot_perf.analysis.results import Note
from icot_perf.analysis.validity import Attempt, clocks_apart, power_capped, shared, sync_boosted
from icot_perf.records.conditions import CardState
from icot_perf.records.runs import Manifest, Turn

__all__ = ["condition_notes"]

_CHECKS = {"sm_clock_mhz": "SM clocks", "clock_event_reasons": "slowdowns", "other_processes": "other processes"}


def condition_notes(row: Measurement, manifest: Manifest) -> Iterator[Note]:
    if not row.samples or row.record.interpreted:
        return
    counted = [attempt for attempt in row.attempts if attempt.last and not attempt.faults]
    yield from _invalid_rounds(row)
    yield from _warnings(counted, manifest.study.settings.clock_tolerance, row.turn)
    spans = {one.before.unix_time_s: (one.before, one.after) for attempt in counted for one in attempt.readings}
    yield from filter(None, [busy_host(spans.values(), manifest.environment.device == "cpu")])
    if manifest.environment.card is not None or manifest.environment.device.startswith("cuda"):
        yield from _unchecked(counted)
        if row.record.joules_unavailable:
            yield Note("no-energy", f"Energy was not measured: {row.record.joules_unavailable.rstrip('.')}.")


def _invalid_rounds(row: Measurement) -> Iterator[Note]:
    if dropped := [attempt for attempt in row.attempts if attempt.last and attempt.faults]:
        yield Note(
            "throttled", f"Speed leaves out {_rounds(dropped, row)} ({_causes(dropped)}). Their answers still count."
        )
    if replaced := [attempt for attempt in row.attempts if not attempt.last and attempt.faults]:
        yield Note("remeasured", f"{_rounds(replaced, row)} had to be measured again ({_causes(replaced)}).")
    if not row.timed:
        yield Note.advising(
            "too-few-rounds",
            f"No speed is stated: {len(row.valid_round_ns)} of {row.rounds} rounds had valid conditions, and "
            f"{row.rounds_needed} must.",
            "Measure again on a cool, idle card, or raise --retries.",
        )


def _rounds(attempts: Sequence[Attempt], row: Measurement) -> str:
    return f"{len({attempt.round for attempt in attempts})} of {row.rounds} rounds"


def _causes(attempts: Sequence[Attempt]) -> str:
    rounds = Counter(fault for _, fault in sorted({(one.round, fault) for one in attempts for fault in one.faults}))
    return ", ".join(f"{fault} in {count}" for fault, count in rounds.most_common())


def _warnings(counted: Sequence[Attempt], clock_tolerance: float, turn: Turn) -> Iterator[Note]:
    of_all = f"of {len(counted)} counted rounds"
    if capped := sum(power_capped(attempt.readings) for attempt in counted):
        text = f"The card was at its power limit in {capped} {of_all}."
        if apart := sum(clocks_apart(attempt.readings, clock_tolerance) for attempt in counted):
            text += f" In {apart}, this held the rows' SM clocks more than {clock_tolerance * 100:g}% apart."
        if turn.interleave == "example" and len(turn.rows) > 1:
            text += " The rows took turns by example, so one row's power may have slowed another."
            yield Note.advising("power-cap", text, "With --interleave round, each row has its own clocks.")
        else:
            yield Note("power-cap", text)
    if boosted := sum(sync_boosted(attempt.readings) for attempt in counted):
        yield Note("sync-boost", f"Sync boost tied the card's clocks to another card's in {boosted} {of_all}.")
    if crowded := sum(shared(attempt.readings) for attempt in counted):
        yield Note("shared-card", f"Another process was on the card in {crowded} {of_all}.")


def _unchecked(counted: Sequence[Attempt]) -> Iterator[Note]:
    """One note for each set of checks that the same failure of NVML left undone."""
    undone: dict[tuple[int, str], list[str]] = {}
    for field, check in _CHECKS.items():
        if reasons := [reason for attempt in counted if (reason := _why_unread(attempt, field))]:
            undone.setdefault((len(reasons), reasons[0]), []).append(check)
    for (rounds, reason), checks in undone.items():
        yield Note(
            "unchecked",
            f"Conditions were not checked in {rounds} of {len(counted)} counted rounds: NVML gave no reading of "
            f"{' or '.join(checks)} ({reason}).",
        )


def _why_unread(attempt: Attempt, field: str) -> str | None:
    for reading in attempt.readings:
        state = reading.after.card or CardState()
        if getattr(state, field) is None:
            return state.unavailable.get(field, "no reason was recorded")
    return None
