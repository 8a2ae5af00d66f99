"""GSM8K's test split from the Hugging Face hub."""

import logging

from icot_perf.errors import InputError
from icot_perf.tasks.examples import Example
from icot_perf.tasks.files import CHAIN_COLUMNS, COLUMNS, table_examples
from icot_perf.tasks.tables import select_rows

GSM8K = "openai/gsm8k"

_REMEDY = "or give a copy as the task: OpenAI's test.jsonl, the hub's Parquet file, or the paper's text file."


def gsm8k_examples() -> list[Example]:
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"The task gsm8k needs the `datasets` package ({error}). Install it, {_REMEDY}") from error
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)  # without a network, its retries would bury our message in warnings
    try:
        split = datasets.load_dataset(GSM8K, "main", split="test")
    except Exception as error:  # datasets, huggingface_hub and its HTTP client share no base class
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{GSM8K} could not be loaded from the hub. Check the connection, {_REMEDY} (`datasets` says: {cause})"
        ) from error
    finally:
        logger.setLevel(level)
    found = ((f"gsm8k, row {number}", list(row.items())) for number, row in enumerate(split, 1))
    return table_examples(select_rows(GSM8K, found, COLUMNS, CHAIN_COLUMNS))
