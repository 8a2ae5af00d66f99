"""Run by test_machine_code.py: compiles every launch of tiny models for sm_90, and prints the faults of each."""

import json
import sys
from pathlib import Path

import torch

from icot_kernels.machine_code import compile_for, faults
from icot_kernels.tiles import GpuTiles
from icot_perf.engines.launches import list_launches
from tests.engines.building import network_of


def main(folder):
    found = {}
    for architecture, dtype in [("gpt2-wide-head", torch.float32), ("qwen3", torch.bfloat16), ("phi3", torch.float16)]:
        network, _ = network_of(architecture, Path(folder), num_hidden_layers=1)
        launches = [launch for phase in list_launches(network, dtype, GpuTiles(), pdl=True) for launch in phase]
        found[architecture] = [faults(launch, compile_for(launch, 90), 90) for launch in launches]
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
