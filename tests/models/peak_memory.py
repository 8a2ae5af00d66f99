"""Prints by how many bytes loading each folder in each form raised this process's peak resident memory."""

import ctypes
import gc
import json
import re
import sys
from pathlib import Path

import torch

from icot_perf.engines import ENGINES
from icot_perf.models.layouts import open_checkpoint


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(folder, engine):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    checkpoint = open_checkpoint(folder)
    ENGINES[engine](torch.device("cpu")).load(checkpoint.network, checkpoint.dtype)
    return status("VmHWM") - before


if __name__ == "__main__":
    for engine in ("hf", "compiled"):
        growth(sys.argv[1], engine)  # a tiny model, so that imports are not counted
    print(json.dumps([growth(folder, engine) for folder in sys.argv[2:] for engine in ("hf", "compiled")]))
