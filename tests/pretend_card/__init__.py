"""A pretend H100, on which the product's CUDA branches run without a GPU.

    python -m tests.pretend_card -m icot_perf.profile --limit 5

Its tensors are CPU tensors whose storage is marked. It raises what a card would: on mixed devices, on a read or a
pageable copy in a capture, and on a graph that points at freed memory. A capture runs nothing, and a replay does only
what was recorded. Kernels are their torch references and torch.compile is off, so it says nothing of kernels, Inductor,
the driver or time. Every `random:` shape is cut down to two narrow blocks.

`install` is the way in. `memory` marks tensors, `placement` decides where each operation runs, `graphs` records and
replays, `kernels` stands in for ours, and `profiler` for CUPTI.
"""

import os
import subprocess
import sys
from pathlib import Path

NAME = "Pretend H100"
ROOT = Path(__file__).resolve().parents[2]


def environment(root=ROOT):
    """Every Python process that starts under it has the card, and so have that process's children."""
    paths = [root / "tests" / "pretend_card" / "startup", root, root / "kernels"]
    switches = {"TRITON_INTERPRET": "0", "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    return os.environ | switches | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def python(*arguments, root=ROOT, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment(root), **options)
