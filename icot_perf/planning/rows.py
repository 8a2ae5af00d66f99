"""A study's rows made ready without a device: checkpoints opened and checked, and every prompt tokenized."""

import hashlib
import math
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import cast, get_args

import msgspec

from icot_perf.engines.runner import Request, Workload
from icot_perf.errors import InputError
from icot_perf.methods import find_method
from icot_perf.methods.method import Method
from icot_perf.methods.own_code import OwnCode, hash_own_code
from icot_perf.methods.rehearsal import Footprint, footprints
from icot_perf.models.checkpoint import Checkpoint
from icot_perf.models.layouts import open_checkpoint
from icot_perf.records.study import METHOD_SETTINGS, Dtype, Group, Row, Study
from icot_perf.tasks.answers import Scoring
from icot_perf.tasks.examples import Example, Task
from icot_perf.tasks.sources import load_task

_GOLD_SAMPLE = 200


@dataclass(frozen=True, eq=False)
class PreparedRow:
    """One row on one task."""

    name: str  # in messages
    row: Row
    task: Task
    checkpoint: Checkpoint
    method: Method
    scoring: Scoring
    footprint: Footprint  # the examples' mean number of hidden passes, and the most positions that they add
    may_pad: bool
    timing_only: bool
    requests: tuple[Request, ...]
    cut_short: frozenset[int]  # the timing-only examples whose gold is longer than the row's cap
    code: OwnCode = field(default_factory=OwnCode)

    def workload(self) -> Workload:
        extra = self.footprint.extra_positions
        return Workload(
            self.method.think,
            self.method.banned_id,
            frozenset(len(request.prompt_ids) for request in self.requests),
            extra,
            max(request.max_new_tokens for request in self.requests),
            max(len(request.prompt_ids) + max(extra, 0) + request.max_new_tokens for request in self.requests),
            self.may_pad,
            self.method.other_eos_ids,
        )

    def prompts_sha256(self) -> str:
        """Of the prompts and of where each output stops."""
        others = () if self.timing_only else self.method.other_eos_ids
        return hashlib.sha256(msgspec.json.encode((*self.requests, *others))).hexdigest()

    def gold_tokens(self) -> float | None:
        """The mean length of the first gold outputs in the method's format, if the task has what that needs."""
        try:
            return fmean(_gold_length(self.method, example) for example in self.task.examples[:_GOLD_SAMPLE])
        except InputError:
            return None

    def notices(self) -> tuple[str, ...]:
        unknown = self.method.tokenizer.unknown_id
        count = 0 if self.timing_only else sum(unknown in request.prompt_ids for request in self.requests)
        unspelt = [f"{count} of {len(self.requests)} prompts hold text that the tokenizer does not know."] * bool(count)
        examples = () if self.timing_only else self.task.examples
        golds = self.scoring.gold_notes(
            [one.answer for one in examples], [f"{one.place}: the answer" for one in examples]
        )
        return (*self.checkpoint.provenance.notes, *self.task.notes, *golds, *unspelt)


@dataclass(frozen=True, eq=False)
class PreparedGroup:
    group: Group
    task: Task
    dtype: Dtype
    rows: tuple[PreparedRow, ...]


def prepare(study: Study) -> list[PreparedGroup]:
    """Everything that can be wrong with the input shows here, the cheapest checks first."""
    settings = study.settings
    read_task, opener = cache(load_task), cache(open_checkpoint)
    tasks = [
        read_task(
            one.source, limit=one.limit or settings.limit, seed=settings.seed, question=one.question, answer=one.answer
        )
        for one in study.groups
    ]
    names = dict.fromkeys(row.method for group in study.groups for row in group.rows)
    methods = {name: (find_method(name), hash_own_code(name)) for name in names}
    prepared = []
    for group, task in zip(study.groups, tasks, strict=True):
        rows, place = [], ", ".join(filter(None, (group.label, group.task)))
        for row in group.rows:
            name, (kind, code) = f"Row {row.label!r} ({place})", methods[row.method]
            row = msgspec.structs.replace(row, rule=row.rule or group.rule or task.rule)
            try:
                ready = _prepare_row(name, row, kind, task, _open(row, kind, opener), settings.seed)
                ready.notices()  # refuses a gold that the rule cannot take
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
            rows.append(replace(ready, code=_with_rule(code, ready.scoring.rule)))
        prepared.append(PreparedGroup(group, task, group.dtype or _stored_dtype(rows), tuple(rows)))
    return prepared


def _with_rule(code: OwnCode, rule: str) -> OwnCode:
    """A rule of the user's own counts as one more module."""
    if (own := hash_own_code(rule)).file_sha256 is None:
        return code
    return code._replace(module_sha256s=code.module_sha256s | own.module_sha256s | {Path(rule).name: own.file_sha256})


def synthetic_row(checkpoint: Checkpoint, prompt_tokens: int, new_tokens: int, examples: int) -> PreparedRow:
    """Plain decoding of seeded random prompts, which every process draws alike."""
    task = load_task(f"synthetic:{prompt_tokens}:{new_tokens}", limit=examples, seed=0)
    return _prepare_row("The model", Row("model", checkpoint.network.name), Method, task, checkpoint, seed=0)


def _open(row: Row, kind: type[Method], opener: Callable[..., Checkpoint]) -> Checkpoint:
    for setting in METHOD_SETTINGS:
        if getattr(row, setting) is not None and setting not in kind.takes:
            raise InputError(f"The method {row.method} has no use for {setting}. Remove it, or choose another method.")
    return opener(row.model, kind=kind.layout, base=row.base, lora_alpha=row.lora_alpha, extras=tuple(kind.extras))


def _prepare_row(name: str, row: Row, kind: type[Method], task: Task, checkpoint: Checkpoint, seed: int) -> PreparedRow:
    with _blaming(row):
        method = kind(row, checkpoint)
    asks_for_box = "boxed" in method.prompt or all("boxed" in example.question for example in task.examples)
    scoring = Scoring(method.rule, method.marker, method.last_marker, asks_for_box)
    footprint_at = footprints(method, checkpoint)
    timing_only = row.timing_only or checkpoint.random or task.lengths is not None
    context = min(network.context for network in checkpoint.networks)
    vocabulary, noise = checkpoint.network.vocabulary, random.Random(seed)
    requests, cut_short = [], set()
    for index, example in enumerate(task.examples):
        if task.lengths is not None:
            length, wanted = task.lengths
            prompt = tuple(noise.choices(range(vocabulary), k=_synthetic_length(method, example, length, context)))
        else:
            prompt = _prompt(method, example, vocabulary)
            wanted = _gold_length(method, example) if timing_only else method.max_new_tokens
        if timing_only and row.max_new_tokens is not None and wanted > row.max_new_tokens:
            wanted = row.max_new_tokens
            cut_short.add(index)
        room = context - len(prompt) - max(footprint_at(min(len(prompt), context)).extra_positions, 0)
        if room < (needed := wanted if timing_only else 1):
            raise InputError(
                f"{example.place} does not fit the model's context of {context} positions: the prompt takes "
                f"{context - room} and the output needs {needed}. Shorten it, or use a model with a longer context."
            )
        requests.append(Request(prompt, min(wanted, room), method.eos_id, 0 if timing_only else method.eos_count))
    footprint, may_pad = _overall(footprint_at, [len(request.prompt_ids) for request in requests])
    return PreparedRow(
        name,
        row,
        task,
        checkpoint,
        method,
        scoring,
        footprint,
        may_pad,
        timing_only,
        tuple(requests),
        frozenset(cut_short),
    )


def _overall(footprint_at: Callable[[int], Footprint], lengths: list[int]) -> tuple[Footprint, bool]:
    """With whether the prompts may be padded: not if the method would then do other work."""
    each = [footprint_at(length) for length in lengths]
    padded = {footprint_at(max(lengths) + more) for more in (1, 64, max(lengths))}
    passes, positions = zip(*each, strict=True)
    return Footprint(math.ceil(fmean(passes)), max(positions)), len({*each, *padded}) == 1


@contextmanager
def _blaming(row: Row, place: str = "its set-up") -> Iterator[None]:
    """A method may be the user's code."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The method {row.method} fails on {place}: {type(error).__name__}: {error}") from error


def _prompt(method: Method, example: Example, vocabulary: int) -> tuple[int, ...]:
    if method.tokenizer.eos in example.question:
        raise InputError(f"{example.place} holds the EOS token {method.tokenizer.eos} in its question. Remove it.")
    with _blaming(method.row, example.place):
        ids = tuple(method.prompt_ids(example))
    if not ids or not 0 <= min(ids) <= max(ids) < vocabulary:
        found = f"ids outside the model's vocabulary of {vocabulary}" if ids else "no tokens"
        raise InputError(
            f"The prompt of {example.place} has {found}. Check that the tokenizer (--base) is the model's."
        )
    return ids


def _synthetic_length(method: Method, example: Example, length: int, context: int) -> int:
    """The stated length, and as many more as the method's latent or pause tokens take."""
    if length > context:
        raise InputError(f"A prompt of {length} tokens does not fit the model's context of {context}. Shorten it.")
    added = len(method.prompt_ids(example)) - len(Method.prompt_ids(method, example)) if method.takes else 0
    return length + added


def _gold_length(method: Method, example: Example) -> int:
    """Tokenized after an EOS, as in a training text: some tokenizers treat the start of a text differently."""
    # Models write numbers without the separators that a few of GSM8K's golds have.
    example = msgspec.structs.replace(example, answer=re.sub(r"(?<=\d),(?=\d{3}\b)", "", example.answer))
    tokenizer = method.tokenizer
    before = len(tokenizer.encode(tokenizer.eos, start=False))
    with _blaming(method.row, example.place):
        return len(tokenizer.encode(tokenizer.eos + method.gold_output(example), start=False)) - before


def _stored_dtype(rows: list[PreparedRow]) -> Dtype:
    stored = {
        str(prepared.checkpoint.dtype).removeprefix("torch."): prepared.row.label
        for prepared in rows
        if not prepared.checkpoint.random
    }
    if len(stored) > 1 or not stored.keys() <= set(get_args(Dtype)):
        found = " and ".join(f"{label!r} is stored in {dtype}" for dtype, label in stored.items())
        raise InputError(f"{found}. Speeds compare only within one of {', '.join(get_args(Dtype))}: give --dtype.")
    return cast(Dtype, next(iter(stored), "float32"))
