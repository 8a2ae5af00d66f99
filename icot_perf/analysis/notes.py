"""What a reader must know of a row before quoting its figures: what it is, how far it got, what it is divided by."""

from collections.abc import Iterator
from pathlib import PurePath
from statistics import fmean

from icot_perf.analysis.measurements import Measurement
from icot_perf.analysis.results import Note
from icot_perf.analysis.schedule import FEWEST_ROUNDS
from icot_perf.analysis.stop_rules import is_capped, stop_notes

__all__ = ["baseline_notes", "row_notes", "why_no_ratio"]

_RULES = {
    "numeric": "the output's boxed or last number, compared by value",
    "math": "the output's final expression, compared by math-verify",
    "choice": "the letter that the output chooses",
}


def row_notes(row: Measurement, turns: int) -> Iterator[Note]:
    """`turns` is how many the row's group took."""
    record, turn = row.record, row.turn
    if record.failure is not None:
        yield Note.advising("failed", "This row failed and has no figures.", record.failure)
        return
    if not turn.finished:
        unproven = record.engine != "hf" and record.parity_after is None
        parity = ", and the closing parity check has not run" if unproven else ""
        yield Note("unfinished", f"Unfinished: {turn.rounds_done} of {turn.rounds} rounds are done{parity}.")
    if record.timing_only:
        yield Note("timing-only", f"Timing only: lengths are assumed {_assumed_lengths(row)}. There is no accuracy.")
    if turn.generated:
        yield Note("generated", "The examples are generated, and are not a published test set.")
    if record.rule != "exact" and not record.timing_only:
        kind = record.rule if record.rule in _RULES else "own-rule"
        own = f"Accuracy is by the rule {PurePath(record.rule).name}, which is the user's own."
        yield Note(kind, f"Accuracy is by the {kind} rule: {_RULES[kind]}." if kind in _RULES else own)
    if cut_off := sum(
        bool(sample.correct) and is_capped(sample) for sample in row.samples.values() if not record.marker
    ):
        yield Note.advising(
            "cut-off",
            f"{cut_off} outputs that count as correct were cut off, so what was read may be a step and no answer.",
            "Raise the cap, or ask for the answer in \\boxed{} or after a marker.",
        )
    if record.interpreted:
        yield Note("interpreted", "The kernels ran in Triton's interpreter, so no speed, latency or energy is stated.")
    if turns > 1:
        beside = " Each ratio divides by the baseline's speed in the row's own turn." if turn.baseline else ""
        yield Note("turns", f"The rows did not fit in memory together, and were measured in {turns} turns.{beside}")
    yield from stop_notes(row)
    yield from (Note("engine", note) for note in record.choice.notes)
    for notice in record.notices:
        finding, _, advice = notice.partition("\n")
        yield Note.advising("notice", finding, advice)


def why_no_ratio(row: Measurement, baseline: Measurement | None) -> str | None:
    """Why a row that has a speed cannot be divided by the baseline of its turn and engine."""
    if row.turn.baseline is None:
        return "no baseline was given"
    if baseline is None:
        return f"the baseline did not run on {row.record.engine}"
    if baseline.record.failure is not None:
        return "the baseline failed"
    if baseline.record.dtype != row.record.dtype:
        return f"this row ran in {row.record.dtype} and the baseline in {baseline.record.dtype}"
    if not baseline.timed or baseline.samples.keys() != row.samples.keys():
        return "the baseline has no speed on the same examples"
    return None


def baseline_notes(row: Measurement, baseline: Measurement | None) -> Iterator[Note]:
    """Why a ratio or its interval is missing, and the baseline's own warnings, which every ratio inherits."""
    if row.is_baseline or row.record.failure is not None:
        return
    if baseline is not None and baseline.record.timing_only:
        yield Note("timing-only", f"The baseline is timing-only: its lengths are assumed {_assumed_lengths(baseline)}.")
    if not row.timed:
        return
    if reason := why_no_ratio(row, baseline):
        other_dtype = baseline is not None and baseline.record.dtype != row.record.dtype
        yield Note.advising("no-baseline", f"Speed is not normalised: {reason}.", "Set --dtype." * other_dtype)
    elif baseline is not None:
        for note in stop_notes(baseline):
            yield note.after("In the baseline, which Speed is divided by, ")
        if row.record.own_loop != baseline.record.own_loop:
            yield Note(
                "other-loop",
                "This row and the baseline were timed through different generation loops, so Speed includes the "
                "difference in the loops' overhead.",
            )
        if (own := row.record.shape) != (other := baseline.record.shape):
            yield Note(
                "other-shape", f"Speed compares models of different shapes: this is {own}, the baseline {other}."
            )
        if len(row.valid_round_ns) < FEWEST_ROUNDS:
            yield Note("no-interval", f"Speed has no interval, which takes at least {FEWEST_ROUNDS} rounds.")


def _assumed_lengths(row: Measurement) -> str:
    if not row.record.synthetic_ids:
        return "from the gold outputs"
    if not row.samples:
        return "(synthetic ids)"
    prompt = fmean(len(sample.prompt_ids) for sample in row.samples.values())
    generated = fmean(len(sample.token_ids) for sample in row.samples.values())
    return f"(synthetic ids: {round(prompt, 1):g} prompt and {round(generated, 1):g} generated tokens on average)"
