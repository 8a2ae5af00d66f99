"""What a timed call amounts to: text, a verdict, and why it stopped."""

from collections.abc import Sequence
from typing import NamedTuple

from icot_perf.errors import ParityError
from icot_perf.measuring.clock import Call
from icot_perf.methods.method import Method
from icot_perf.planning.rows import PreparedRow
from icot_perf.records.runs import Sample, StopReason
from icot_perf.tasks.answers import Scoring


class Place(NamedTuple):
    """The fields that a `Sample` and a `Reading` start with."""

    group: str
    task: str
    label: str
    engine: str
    turn: int
    round: int


def make_sample(row: PreparedRow, place: Place, example: int, call: Call) -> Sample:
    method, gold = row.method, row.task.examples[example].answer
    text, stop_reason = method.tokenizer.decode(call.tokens, method.marker), _stop_reason(row, example, call.tokens)
    verdict = None if row.timing_only else row.scoring.judge(text, gold, stop_reason)
    return Sample(
        *place,
        example,
        prompt_ids=row.requests[example].prompt_ids,
        token_ids=tuple(call.tokens),
        text=text,
        gold=gold,
        answer=verdict.answer if verdict else None,
        correct=verdict.correct if verdict else None,
        stop_reason=stop_reason,
        past_answer=not row.timing_only and (_ends_before_its_end(method, call.tokens) or _rambles(method, text, gold)),
        latency_ns=call.latency_ns,
        passes=call.passes,
    )


def _is_eos(method: Method, token: int) -> bool:
    return token == method.eos_id or token in method.other_eos_ids


def _stop_reason(row: PreparedRow, example: int, tokens: Sequence[int]) -> StopReason:
    """Worked out again on the host for every call, since a device that stops at the wrong token moves Speed."""
    request = row.requests[example]
    ends = [index + 1 for index, token in enumerate(tokens) if _is_eos(row.method, token)]
    by_eos = 0 < request.eos_count <= len(ends)
    due = min(ends[request.eos_count - 1], request.max_new_tokens) if by_eos else request.max_new_tokens
    if len(tokens) != due:
        raise ParityError(f"The engine stopped {row.row.label!r} after {len(tokens)} tokens, against its stop rule.")
    if row.timing_only:
        return "cap" if example in row.cut_short else "assumed"
    if by_eos:
        return "eos"
    return "cap" if request.max_new_tokens == row.method.max_new_tokens else "context"


def _ends_before_its_end(method: Method, tokens: Sequence[int]) -> bool:
    """Whether an EOS closed an answer, and more tokens followed."""
    for index, token in enumerate(tokens[:-1]):
        if _is_eos(method, token):
            before = method.tokenizer.decode(tokens[:index], method.marker)
            if (before.partition(method.marker)[2] if method.marker else before).strip():
                return True
    return False


def _rambles(method: Method, text: str, gold: str) -> bool:
    """Whether, with no EOS between, the answer is followed by another line, another marker or a run of text."""
    if method.rule != "exact" and not method.marker:  # free text is the format
        return False
    answer = Scoring("exact", method.marker, method.last_marker).judge(text, gold).answer
    if answer is None:
        return False
    return "\n" in answer or bool(method.marker and method.marker in answer) or len(answer) > 2 * len(gold) + 20
