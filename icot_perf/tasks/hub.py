"""A split of a data set on the Hugging Face hub."""

import logging
import re
from typing import NamedTuple

from icot_perf.errors import InputError
from icot_perf.tasks.tables import Row, arrow_rows, check_count, filled_rows

PREFIX = "hub:"
_NAME = re.compile(r"hub:(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?(?::([^:]*))?(?::([^:]+))?", re.IGNORECASE)


class Split(NamedTuple):
    id: str
    revision: str | None
    config: str | None
    split: str


def parse_split(source: str) -> Split:
    """`hub:ID[@REVISION][:CONFIG[:SPLIT]]`, or `gsm8k[@REVISION]`."""
    source = re.sub(r"(?i)\Agsm8k(@.*|)\Z", r"hub:openai/gsm8k\1:main", source)
    if not (match := _NAME.fullmatch(source)):
        raise InputError(
            f"There is no task {source!r}. Write hub:ID@REVISION:CONFIG:SPLIT; all but ID may be left out."
        )
    return Split(match[1], match[2], match[3] or None, match[4] or "test")


def hub_rows(source: str) -> list[Row]:
    name, remedy = parse_split(source), "or give a copy as the task, such as its test.jsonl or the hub's Parquet file."
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"The task {source} needs the `datasets` package ({error}). Install it, {remedy}") from error
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # without a network, its retries would bury our message in warnings
    try:
        split = datasets.load_dataset(name.id, name.config, split=name.split, revision=name.revision)
    except Exception as error:  # datasets, huggingface_hub and its HTTP client share no base class
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(
            f"{name.id} could not be loaded from the hub. Check the name and the connection, {remedy} "
            f"(`datasets` says: {cause})"
        ) from error
    finally:
        logger.setLevel(level)
    check_count(source, len(split))
    return filled_rows(source, arrow_rows(source, split.with_format("arrow")[:]))
