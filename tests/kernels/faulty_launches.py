"""Run by test_machine_code.py: compiles launches with planted faults, and prints what the check finds in each."""

import json
import sys

import torch

from icot_kernels import matmul, matvec
from icot_kernels.machine_code import compile_for, faults
from icot_kernels.operands import Linear
from icot_kernels.tiles import GpuTiles
from tests.kernels.planting import planted

WAIT = "        tl.extra.cuda.gdc_wait()\n"
LOAD = '    xs = _load_chunks(x + spread, K, CHUNK, "")\n'
TRIGGER = "        if LATE_TRIGGER:\n            tl.extra.cuda.gdc_launch_dependents()\n\n"


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def projection(module=matvec, width=768, **tile):
    linear = Linear(empty(768, width, dtype=torch.bfloat16))
    return module.matvec(empty(width), linear, empty(768), GpuTiles().matvec(linear)._replace(**tile), pdl=True)


def main(folder):
    even, odd = (Linear(empty(768, width, dtype=torch.bfloat16)) for width in (768, 770))
    length = empty(1, dtype=torch.int32)
    waiting = f"    if PDL:\n{WAIT}{TRIGGER}"
    launches = {
        "none": lambda: projection(),
        "huge tile": lambda: projection(rows=32, warps=1),
        "misaligned matvec": lambda: projection(width=770),
        "misaligned matmul": lambda: matmul.matmul(
            empty(16, 770), odd, empty(16, 768), length, GpuTiles().matmul(odd, 16), pdl=True
        ),
        "tall matmul": lambda: matmul.matmul(
            empty(64, 768), even, empty(64, 768), length, matmul.MatmulTile(64, 32, 64, 4, 4), pdl=True
        ),
        "early load": lambda: projection(planted(folder, "matvec", waiting + LOAD, LOAD + waiting)),
        "no wait": lambda: projection(planted(folder, "matvec", WAIT, "")),
    }
    found = {}
    for name, make in launches.items():
        launch = make()
        found[name] = faults(launch, compile_for(launch, 90), 90)
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
