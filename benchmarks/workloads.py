"""What the benchmarks have in common: their options, and a model ready on prompts of stated lengths."""

import argparse
from pathlib import Path
from typing import Any

import torch

from icot_perf.planning.rows import PreparedGroup, prepare
from icot_perf.records.study import Group, Row, Settings, Study

# Prompt and generated tokens under GPT-2's tokenizer.
WORKLOADS = {"4x4": (11, 13), "9x9": (21, 23), "9x9-explicit": (21, 270), "gsm8k": (58, 6)}


def model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    has_card = torch.cuda.is_available()
    parser.add_argument("--model", default="random:gpt2", help="as for profile")
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda" if has_card else "cpu",
        help="CUDA_VISIBLE_DEVICES picks a card",
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "float16"), default="bfloat16" if has_card else "float32"
    )
    return parser


def ready_workloads(model: str, dtype: Any, lengths: list[tuple[int, int]], examples: int) -> list[PreparedGroup]:
    """One group of one row for each pair of lengths. The prompts are seeded, so every process gets the same."""
    sources = [f"synthetic:{prompt}:{generated}" for prompt, generated in lengths]
    groups = tuple(Group("", source, source, (Row("model", model),), dtype=dtype) for source in sources)
    return prepare(Study(Settings(limit=examples), groups))


def peak_host_bytes() -> int:
    """Of this process, on Linux. getrusage would start from its parent's peak."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
