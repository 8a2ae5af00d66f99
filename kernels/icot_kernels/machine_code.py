"""What a launch compiles to for a given card. This needs no GPU, but a process in which Triton does not interpret."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from icot_kernels.launch import Launch


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: tuple[str, ...]  # opcodes with their modifiers, in program order

    def matching(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, opcode)) for opcode in self.instructions)


class _AbsentCard:
    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


def compile_for(launch: Launch, capability: int) -> MachineCode:
    """Compile for sm_`capability`. The process can launch no kernel afterwards."""
    triton.runtime.driver.set_active(_AbsentCard(capability))
    kernel = launch.compile()
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", str(cubin)]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", listing)
    return MachineCode(usage["REG"], usage["STACK"], kernel.metadata.shared, tuple(opcodes))
