"""What a timed call's tokens amount to: text, a verdict, and why it stopped."""

from collections.abc import Sequence
from typing import Any

from icot_perf.errors import ParityError
from icot_perf.methods.method import Method
from icot_perf.planning.rows import PreparedRow
from icot_perf.records.runs import StopReason
from icot_perf.tasks.answers import judge


def outcome(entrant: PreparedRow, example: int, gold: str, tokens: Sequence[int]) -> dict[str, Any]:
    """The fields of a `Sample` that follow from its tokens."""
    method = entrant.method
    text = method.tokenizer.decode(tokens, method.marker)
    fields = {"text": text, "gold": gold, "stop_reason": _stop_reason(entrant, example, tokens)}
    if entrant.timing_only:
        return fields | {"answer": None, "correct": None, "past_answer": False}
    verdict = judge(text, gold, rule=method.rule, marker=method.marker, last_marker=method.last_marker)
    went_on = _ends_before_its_end(method, tokens) or _rambles(method, text, gold)
    return fields | {"answer": verdict.answer, "correct": verdict.correct, "past_answer": went_on}


def _stop_reason(entrant: PreparedRow, example: int, tokens: Sequence[int]) -> StopReason:
    """Worked out again on the host for every call, since a device that stops at the wrong token moves Speed."""
    request = entrant.requests[example]
    ends = [index + 1 for index, token in enumerate(tokens) if token == request.eos_id]
    by_eos = 0 < request.eos_count <= len(ends)
    due = min(ends[request.eos_count - 1], request.max_new_tokens) if by_eos else request.max_new_tokens
    if len(tokens) != due:
        raise ParityError(
            f"The engine stopped row {entrant.row.label!r} after {len(tokens)} tokens, against its stop rule. "
            "No table is written: use --engine hf, and report this with your run.json."
        )
    if entrant.timing_only:
        return "cap" if example in entrant.cut_short else "assumed"
    if by_eos:
        return "eos"
    return "cap" if request.max_new_tokens == entrant.method.max_new_tokens else "context"


def _ends_before_its_end(method: Method, tokens: Sequence[int]) -> bool:
    """Whether an EOS closed an answer, and more tokens followed."""
    for index, token in enumerate(tokens[:-1]):
        if token == method.eos_id:
            before = method.tokenizer.decode(tokens[:index], method.marker)
            if (before.partition(method.marker)[2] if method.marker else before).strip():
                return True
    return False


def _rambles(method: Method, text: str, gold: str) -> bool:
    """Whether, with no EOS between, the answer is followed by another line, another marker or a run of text."""
    if method.rule == "numeric" and not method.marker:  # free text is the format
        return False
    answer = judge(text, gold, rule="exact", marker=method.marker, last_marker=method.last_marker).answer
    if answer is None:
        return False
    return "\n" in answer or bool(method.marker and method.marker in answer) or len(answer) > 2 * len(gold) + 20
