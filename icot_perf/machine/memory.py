"""How much memory a piece of work takes beyond what was in use before it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch


def rise_during(device: torch.device, work: Callable[[], object]) -> int | None:
    """In bytes: of torch's allocations on a card, and of the process's resident memory on Linux. Elsewhere None."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the work would reuse freed pages that are still resident
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = peak_resident_bytes()
    except (OSError, AttributeError, TypeError):
        return None
    work()
    return max(0, peak_resident_bytes() - before)


def peak_resident_bytes() -> int:
    """Of this process, on Linux. getrusage would start from its parent's peak."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
