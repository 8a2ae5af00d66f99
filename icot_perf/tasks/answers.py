"""The rules that find the answer in an output and compare it with the gold."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal
from typing import NamedTuple, cast, get_args

from icot_perf.errors import InputError
from icot_perf.records import Record
from icot_perf.records.study import Rule
from icot_perf.tasks.numerals import as_text, plain
from icot_perf.text import suggestion

__all__ = ["MARKER", "Verdict", "check_gold", "judge", "judge_predictions", "known_rule", "score_outputs"]

MARKER = "####"

_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![0-9A-Za-z)]) [-−] [$€£]? )?  # after an operand, a hyphen subtracts
    (?P<size>
        (?: (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)?  |  (?<![\w.]) \.\d+ )
        (?: [eE] [+-]? \d{1,3} (?!\d) )?
    )
    """,
    re.VERBOSE,
)
_COMPOUND = re.compile(r"-?\d+(?:[ /:]\d+)*")  # spaced digits, fractions, times
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|</?s>|<(?:bos|eos|pad)>")


class Verdict(Record, frozen=True):
    answer: str | None  # None if unparsed
    correct: bool


class Judgement(NamedTuple):
    verdicts: list[Verdict]
    marker: str  # empty if the predictions were taken as bare answers
    notes: tuple[str, ...]


def judge(output: str, gold: str, *, rule: Rule, marker: str, last_marker: bool = False) -> Verdict:
    """Read one output by the rule. An empty `marker` says that the format has none: the whole output is the answer."""
    marked = marker in output
    tail = (output.rpartition if last_marker else output.partition)(marker)[2] if marker and marked else output
    if known_rule(rule) == "numeric":
        answer, expected = _numeric_answers(tail, gold.strip())
    else:
        answer, expected = _exact_answer(tail) if marked else None, _exact_answer(gold)
    return Verdict(answer, answer is not None and answer == expected)


def score_outputs(
    predictions: Iterable[object],
    golds: Iterable[object],
    *,
    rule: Rule = "exact",
    marker: str = MARKER,
    last_marker: bool = False,
) -> Judgement:
    """Judge each prediction against its gold. Both may be text or numbers, and a gold may hold the marker itself."""
    outputs, targets = _texts(predictions, "predictions"), _texts(golds, "golds")
    if len(outputs) != len(targets):
        raise InputError(f"There are {len(outputs)} predictions and {len(targets)} golds. Give one gold for each.")
    if not outputs:
        raise InputError("There are no predictions to score. Give at least one, with its gold.")
    places = [f"golds[{index}]" for index in range(len(targets))]
    return judge_predictions(outputs, targets, places, rule=rule, marker=marker, last_marker=last_marker)


def judge_predictions(
    outputs: Sequence[str],
    targets: Sequence[str],
    places: Sequence[str],
    *,
    rule: Rule,
    marker: str,
    last_marker: bool = False,
) -> Judgement:
    """Texts that someone else decoded, and so may hold special tokens, or be bare answers. `places` name the golds."""

    def as_decoded(text: str) -> str:
        return _SPECIAL_TOKEN.sub(lambda token: token[0] if token[0] in marker else "", text)

    outputs = list(map(as_decoded, outputs))
    used = marker if any(marker in output for output in outputs) else ""
    verdicts = []
    for output, target, place in zip(outputs, targets, places, strict=True):
        check_gold(gold := gold_answer(as_decoded(target), marker, place), rule, place)
        verdicts.append(judge(output, gold, rule=rule, marker=used, last_marker=last_marker))
    bare = f"No prediction holds {marker!r}, so each is taken as a bare answer. --marker sets another marker."
    return Judgement(verdicts, used, (bare,) if used != marker and rule == "exact" else ())


def check_gold(gold: str, rule: Rule, what: str) -> None:
    """By its last number alone, a gold of "3 hours 20 minutes" would equal any output that ends in 20."""
    if rule == "numeric" and not _COMPOUND.fullmatch(gold.strip()) and len(_NUMBER.findall(gold)) != 1:
        raise InputError(f"{what} is {gold!r}, and the numeric rule needs one number. Use --rule exact.")


def gold_answer(gold: str, marker: str, what: str) -> str:
    """What follows the marker, where a gold is a whole target and not the answer alone."""
    # The longer first: Coconut's "###" is a part of the "####" in GSM8K's targets.
    for candidate in sorted((marker, MARKER), key=len, reverse=True):
        if candidate and candidate in gold:
            gold = gold.partition(candidate)[2]
            if candidate in gold:
                raise InputError(f"{what} holds {candidate!r} more than once. Keep the one before the final answer.")
            break
    if _exact_answer(gold) is None:
        raise InputError(f"{what} has no final answer. Fill it in, or remove the example.")
    return gold.strip()


def known_rule(name: str) -> Rule:
    if name not in get_args(Rule):
        raise InputError(f"There is no answer rule {name!r}. {suggestion(str(name), get_args(Rule))}")
    return cast(Rule, name)


def _exact_answer(text: str) -> str | None:
    return text.replace(",", "").strip() or None


def _numeric_answers(output: str, gold: str) -> tuple[str | None, str | None]:
    if _COMPOUND.fullmatch(gold) and not _NUMBER.fullmatch(gold):
        # By its last number alone, "7 8 0 3" would equal any product that ends in 3, and 3/4 would equal 1/4.
        found = _COMPOUND.findall(output)
        return found[-1] if found else None, gold
    return _last_number(output), _last_number(gold)


def _last_number(text: str) -> str | None:
    if not (found := _NUMBER.findall(text)):
        return None
    minus, size = found[-1]
    return plain(Decimal(("-" if minus else "") + size.replace(",", "")))


def _texts(items: Iterable[object], name: str) -> list[str]:
    if isinstance(items, str | bytes | Mapping | Set) or not isinstance(items, Iterable):
        raise InputError(f"{name} is of type {type(items).__name__}. Give a list with one item for each example.")
    return [as_text(item, f"{name}[{index}]") for index, item in enumerate(items)]
