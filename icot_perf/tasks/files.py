"""Examples from a file: the paper's text format, or a table."""

import re
from pathlib import Path

from icot_perf.errors import InputError
from icot_perf.tasks.answers import MARKER, gold_answer
from icot_perf.tasks.doubts import cut_short
from icot_perf.tasks.examples import Example, Task
from icot_perf.tasks.layouts import Templates, match_layout
from icot_perf.tasks.table_tasks import table_task
from icot_perf.tasks.tables import TABLE_SUFFIXES, check_count, read_table
from icot_perf.tasks.text_files import format_suffix, read_text

_PAPER_LINE = "question||chain #### answer"


def read_task(path: Path, own: Templates) -> Task:
    if format_suffix(path) in TABLE_SUFFIXES:
        return table_task(read_table(path, lambda columns: match_layout(columns, own) is not None), own)
    if format_suffix(path) != ".txt":
        raise InputError(
            f"{path} does not end in .txt (lines of {_PAPER_LINE!r}) or one of {', '.join(TABLE_SUFFIXES)}. "
            "Save or rename it as one."
        )
    refuse_templates(own, str(path))
    return _paper_task(path)


def refuse_templates(own: Templates, source: str) -> None:
    if any(own):
        raise InputError(f"{source} has no columns for --question or --answer to name. Remove them, or use --prompt.")


def _paper_task(path: Path) -> Task:
    examples, lines = [], read_text(path).split("\n")  # splitlines would also cut at U+2028
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff").strip()
        if "".join(line.split()) not in ("", "||", f"||{MARKER}"):
            examples.append(_paper_example(line, f"{path}, line {number}"))
            check_count(str(path), len(examples))
    if not examples:
        raise InputError(f"{path} has no examples. Write one a line, as {_PAPER_LINE!r}.")
    is_unended = examples[-1].place.endswith(f" {len(lines)}")
    return Task(tuple(examples), notes=(cut_short(examples[-1].answer),) * is_unended)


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
