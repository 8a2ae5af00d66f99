"""Examples from a file: the paper's text format, or a table."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from icot_perf.errors import InputError
from icot_perf.tasks.answers import MARKER, gold_answer
from icot_perf.tasks.columns import cell_text, gold_column
from icot_perf.tasks.examples import Example
from icot_perf.tasks.tables import TABLE_SUFFIXES, Row, check_count, is_blank, read_table, read_text

COLUMNS = ("question", "answer")
CHAIN_COLUMNS = ("cot", "chain", "steps")

_ANNOTATION = re.compile(r"<<[^<>\n]*>>")
_PAPER_LINE = "question||chain #### answer"


def read_examples(path: Path) -> list[Example]:
    if path.suffix.lower() == ".txt":
        return _paper_examples(path)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(
            f"{path} does not end in .txt (lines of {_PAPER_LINE!r}) or one of {', '.join(TABLE_SUFFIXES)}. "
            "Save or rename it as one."
        )
    return table_examples(read_table(path, COLUMNS, CHAIN_COLUMNS))


def table_examples(rows: Sequence[Row]) -> list[Example]:
    for row in rows:
        for name in COLUMNS:
            if is_blank(row.cells[name]):
                raise InputError(f"{row.place}: the {name} is empty. Fill it in, or remove the row.")
    targets = gold_column(rows, "answer")
    chains = _column_chains(rows) or _target_chains(targets)
    examples = [
        Example(
            cell_text(row, "question", row.cells["question"]).strip(),
            chain,
            gold_answer(target, MARKER, f"{row.place}: the answer"),
            row.place,
        )
        for row, chain, target in zip(rows, chains, targets, strict=True)
    ]
    return _chains_if_any(examples)


def _column_chains(rows: Sequence[Row]) -> list[str] | None:
    name = next((name for row in rows for name in CHAIN_COLUMNS if not is_blank(row.cells.get(name))), None)
    return None if name is None else [_chain(row, name) for row in rows]


def _chain(row: Row, name: str) -> str:
    for other in CHAIN_COLUMNS:
        if other != name and not is_blank(row.cells.get(other)):
            raise InputError(f"{row.place}: {other!r} holds a chain, and so does {name!r} in this file. Keep one.")
    if name not in row.cells:
        raise InputError(f'{row.place}: there is no {name!r}, which other rows have. Add it, as "" if it is empty.')
    value = row.cells[name]
    if isinstance(value, str) and re.fullmatch(r"""\[(['"].*['"])?\]""", value.strip(), re.DOTALL):
        raise InputError(f"{row.place}: {name!r} is a list written as text. Join its steps with spaces, or use JSON.")
    steps = value if isinstance(value, list) else [value]
    return " ".join(cell_text(row, "chain", step).strip() for step in steps if not is_blank(step))


def _target_chains(targets: Sequence[str]) -> list[str]:
    """From the reasoning before the marker. The paper's GSM8K chains are OpenAI's calculator annotations, joined."""
    reasonings = [target.rpartition(MARKER)[0].strip() for target in targets]
    annotations = [" ".join(_ANNOTATION.findall(reasoning)) for reasoning in reasonings]
    return annotations if any(annotations) else reasonings


def _paper_examples(path: Path) -> list[Example]:
    examples = []
    for number, line in enumerate(read_text(path).split("\n"), 1):  # splitlines would also cut at U+2028
        line = line.lstrip("\ufeff").strip()
        if "".join(line.split()) not in ("", "||", f"||{MARKER}"):
            examples.append(_paper_example(line, f"{path}, line {number}"))
            check_count(str(path), len(examples))
    if not examples:
        raise InputError(f"{path} has no examples. Write one a line, as {_PAPER_LINE!r}.")
    return _chains_if_any(examples)


def _paper_example(line: str, place: str) -> Example:
    question, _, target = line.partition("||")
    for separator, count in (("||", len(re.findall(r"\|(?=\|)", line))), (MARKER, len(re.findall("#(?=###)", target)))):
        if count != 1:
            raise InputError(
                f"{place}: {separator!r} occurs {count} times in {line[:60]!r}, not once. Write each line as "
                f"{_PAPER_LINE!r}, or give a table the suffix of its format."
            )
    if not question.strip():
        raise InputError(f"{place}: the question is empty. Fill it in, or remove the line.")
    chain = target.partition(MARKER)[0]
    return Example(question.strip(), chain.strip(), gold_answer(target, MARKER, f"{place}: the line"), place)


def _chains_if_any(examples: list[Example]) -> list[Example]:
    """Where every chain is empty the source has none, and explicit CoT must not be timed as if it wrote nothing."""
    if any(example.chain for example in examples):
        return examples
    return [replace(example, chain=None) for example in examples]
