"""What `--task` takes: a generated set, a hub data set or a file."""

import os
import re
from itertools import islice
from pathlib import Path

from icot_perf.errors import InputError
from icot_perf.tasks.examples import Example, Task
from icot_perf.tasks.files import read_examples
from icot_perf.tasks.hub import gsm8k_examples
from icot_perf.tasks.multiplication import multiplication_example, operand_pairs
from icot_perf.tasks.tables import MAX_ROWS

__all__ = ["is_named", "load_task", "task_label"]

GENERATED_EXAMPLES = 1000
MAX_SYNTHETIC_TOKENS = 1_000_000


def load_task(source: str, *, limit: int | None = None, seed: int = 0) -> Task:
    """The first `limit` examples of a source, all of which is checked. `seed` chooses the problems of `mult:K`."""
    if limit is not None and not 1 <= limit <= MAX_ROWS:
        raise InputError(f"The limit is {limit}. Give a number of examples from 1 to {MAX_ROWS:,}.")
    if not is_named(source):
        return Task(tuple(read_examples(_task_file(source))[:limit]))
    name = source.strip().lower()
    if name == "gsm8k":
        return Task(tuple(gsm8k_examples()[:limit]))
    if name.startswith("mult:"):
        return _multiplication(name, limit or GENERATED_EXAMPLES, seed)
    return _synthetic(name, limit or GENERATED_EXAMPLES)


def is_named(source: str) -> bool:
    """Whether the source is not a file. A misspelt `mult:x` counts, so that its message is about the name."""
    return bool(re.fullmatch(r"gsm8k|(?:mult|synthetic):(?!.*\.[a-z]+$)[^/]*", source.strip().lower()))


def task_label(source: str) -> str:
    """A file that is named for its split alone, as the paper's are, is told from others by its folder."""
    if is_named(source):
        return source.strip().lower()
    path = Path(source)
    is_split = re.fullmatch(r"(?:test|train|valid|validation|dev)(?:_bigbench)?", path.stem)
    return f"{path.parent.name}/{path.stem}" if is_split and path.parent.name else path.stem


def _task_file(source: str) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on "~$book.csv")
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        found = "a folder" if os.path.isdir(path) else "not a file that exists"  # noqa: PTH112
        raise InputError(f"The task {source!r} is {found}. Give a file, mult:K, gsm8k or synthetic:P:G.")
    return path


def _multiplication(name: str, count: int, seed: int) -> Task:
    match = re.fullmatch(r"mult:([0-9]{1,2})", name)
    if not match or not 2 <= (digits := int(match[1])) <= 20:
        raise InputError(f"There is no task {name!r}. Write mult:K with K from 2 to 20: mult:4 is 4 × 4 digits.")
    if count > (existing := (9 * 10 ** (digits - 1)) ** 2):
        raise InputError(f"{name} has {existing:,} distinct problems, and the limit asks for {count:,}. Lower it.")
    pairs = islice(operand_pairs(digits, seed), count)
    return Task(tuple(multiplication_example(a, b, digits) for a, b in pairs), generated=True)


def _synthetic(name: str, count: int) -> Task:
    match = re.fullmatch(r"synthetic:([0-9]{1,9}):([0-9]{1,9})", name)
    if not match or not all(1 <= int(length) <= MAX_SYNTHETIC_TOKENS for length in match.groups()):
        raise InputError(
            f"There is no task {name!r}. Write synthetic:P:G for P prompt tokens and G generated tokens, "
            f"each from 1 to {MAX_SYNTHETIC_TOKENS:,}: synthetic:11:13 has the lengths of 4 × 4."
        )
    examples = (Example(f"synthetic {index}", None, "0", f"{name}, example {index}") for index in range(count))
    return Task(tuple(examples), generated=True, lengths=(int(match[1]), int(match[2])))
