"""What a launch compiles to for a given card, and what is wrong with it.

This needs no GPU, but a process in which Triton does not interpret.
"""

import itertools
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from icot_kernels.launch import Launch

REGISTERS_PER_SM = 65_536
SHARED_BYTES_PER_PROGRAM = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
_WAIT, _TRIGGER = "ACQBULK", "PREEXIT"


class MachineCode(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int
    shared_bytes: int
    instructions: tuple[str, ...]  # opcodes with their modifiers, in program order

    @property
    def barriers(self) -> int:
        return sum(opcode.startswith("BAR") for opcode in self.instructions)

    @property
    def wide_loads(self) -> int:
        """The 128-bit loads from global memory, to registers or to shared memory."""
        return sum(opcode.startswith("LDG") and ".128" in opcode for opcode in self.instructions)

    @property
    def narrow_loads(self) -> int:
        return sum(bool(re.match(r"LDG(STS)?\.", opcode)) for opcode in self.instructions) - self.wide_loads


class _AbsentCard:
    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


def binary_for(launch: Launch, capability: int) -> Any:
    """Compile for sm_`capability`. The process can launch no kernel afterwards."""
    triton.runtime.driver.set_active(_AbsentCard(capability))
    return launch.compile()


def compile_for(launch: Launch, capability: int) -> MachineCode:
    """As `binary_for`, disassembled."""
    return disassemble(binary_for(launch, capability))


def disassemble(kernel: Any) -> MachineCode:
    return _read_binary(kernel.asm["cubin"], kernel.metadata.shared)


@cache  # the disassembler takes half a second to start
def _read_binary(binary: bytes, shared_bytes: int) -> MachineCode:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", str(cubin)]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", listing)}
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", listing)
    return MachineCode(usage["REG"], usage["STACK"], shared_bytes, tuple(opcodes))


def program_registers(launch: Launch, code: MachineCode) -> int:
    return -(-code.registers // 8) * 8 * 32 * launch.warps  # they are handed out in eights


def faults(launch: Launch, code: MachineCode, capability: int) -> list[str]:
    found = []
    if code.spilled_bytes:
        found.append(f"spills {code.spilled_bytes} bytes")
    if code.shared_bytes > SHARED_BYTES_PER_PROGRAM.get(capability, SHARED_BYTES_PER_PROGRAM[89]):
        found.append(f"needs {code.shared_bytes} bytes of shared memory")
    if "weight" in launch.arguments and not _weight_loads_are_wide(launch, code):
        found.append("loads weights in less than 128 bits")
    if any(opcode.startswith("HGMMA") for opcode in code.instructions):
        # With a left operand in registers, Triton 3.6.0 lets the next iteration overwrite it too early.
        found.append("has an asynchronous product (wgmma)")
    if capability >= 90 and "EVICTION" in launch.arguments and _loads_weights_late(launch, code):
        found.append("loads weights after its first shuffle")
    if launch.pdl:
        found += _pdl_faults(code)
    if launch.pdl and launch.arguments.get("LATE_TRIGGER") and _TRIGGER in _before(_WAIT, code):
        found.append("triggers before its wait")
    return found


def _weight_loads_are_wide(launch: Launch, code: MachineCode) -> bool:
    """Whether the loads that can be the weights' are enough to bring a thread its share of them at 128 bits each."""
    arguments = launch.arguments
    if "STACK" in arguments:  # a matvec, whose weights carry their hint
        values = arguments["STACK"] * arguments["ROWS"] * arguments["K"]
        pattern = _hinted_wide_load(launch)
    else:  # a matmul, whose weights are copied to shared memory once for each stage of its pipeline, if it loops
        values = arguments["OUTPUTS"] * min(arguments["DEPTH"] * (launch.stages - 1), arguments["SPAN"])
        pattern = r"LDG.*\.128"
    share = values * (1 + arguments["GATED"]) * arguments["weight"].element_size() / (32 * launch.warps)
    return bool(16 * sum(bool(re.match(pattern, opcode)) for opcode in code.instructions) >= share)


def _loads_weights_late(launch: Launch, code: MachineCode) -> bool:
    """Whether a matvec asks for weights only once it has x and has begun a sum, so that it waits for memory twice."""
    late = code.instructions[len(_before("SHFL", code)) :]
    return any(re.match(_hinted_wide_load(launch), opcode) for opcode in late)


def _hinted_wide_load(launch: Launch) -> str:
    return r"LDG\.E\." + {"evict_first": "EF", "evict_last": "EL"}[launch.arguments["EVICTION"]] + r"\.128"


def _before(prefix: str, code: MachineCode) -> list[str]:
    return list(itertools.takewhile(lambda opcode: not opcode.startswith(prefix), code.instructions))


def _pdl_faults(code: MachineCode) -> list[str]:
    if code.instructions.count(_WAIT) != 1:
        return ["does not wait exactly once"]
    early = _before(_WAIT, code)
    unhinted = [op for op in early if re.match(r"LDG(STS)?\.", op) and not re.search(r"\.E[FL]\b", op)]
    stores = [op for op in early if re.match(r"(STG|ATOMG|RED)\b", op)]
    leaves = [op for op in early if op == "EXIT"]
    return [f"has {opcode} before its wait" for opcode in dict.fromkeys(unhinted + stores + leaves)]
