"""What every source of problems gives."""

import hashlib

import msgspec

from icot_perf.records import Record


class Example(Record, frozen=True):
    question: str
    chain: str | None  # None if the source has no chains; a single chain may be empty
    answer: str
    place: str  # for messages: "test.txt, line 7"
    solution: str | None = None  # the reasoning as the source words it, where `chain` keeps only its calculations


class Task(Record, frozen=True):
    examples: tuple[Example, ...]
    generated: bool = False
    lengths: tuple[int, int] | None = None  # prompt and generated tokens of a task that has ids in place of text
    rule: str | None = None  # that of its layout, if it has one
    notes: tuple[str, ...] = ()  # sentences that every table must carry

    def sha256(self) -> str:
        """Names the problems and their order, whatever kind of file they came in."""
        problems = [(example.question, example.answer) for example in self.examples]
        return hashlib.sha256(msgspec.json.encode([problems, self.lengths])).hexdigest()
