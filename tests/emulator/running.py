"""Runs a `Launch`: its programs in batches, and each batch's threads through the code together."""

import math

import numpy as np
import torch

from tests.emulator import arithmetic, transfers, warps  # noqa: F401 (they register the instructions)
from tests.emulator.compiler import compile_ptx
from tests.emulator.errors import EmulatorError, Race
from tests.emulator.memory import OUTPUTS, GlobalMemory, SharedMemory
from tests.emulator.ptx import meaning, parse
from tests.emulator.races import program_of
from tests.emulator.threads import WARP_SIZE, Threads

_BATCH_THREADS = 2**14  # enough to hide Python's cost of an instruction, and few enough for the CPU's caches


def emulate(launch, compiled=None, on_load=None):
    """As `launch.run()` on a card. `compiled` stands in for what the launch compiles to.

    Triton lets every warp that has a copy of a value load it, though only one of them may use it. So when a store may
    overtake another warp's load, the launch runs again with that load's bits inverted, and must store the same.
    """
    compiled = compiled or compile_ptx(launch)
    tensors = {name: value for name, value in launch.arguments.items() if isinstance(value, torch.Tensor)}
    untouched = {name: tensor.clone() for name, tensor in tensors.items() if name in OUTPUTS}
    memory = GlobalMemory(tensors, on_load=on_load)
    _run_grid(launch, compiled, memory)
    if overtaking := memory.overtaking():
        again = GlobalMemory(tensors | untouched, spoiled=overtaking)
        problem = f"{launch.kernel.__name__} uses a value of {', '.join(overtaking)} that another warp may overwrite"
        try:
            _run_grid(launch, compiled, again)
        except EmulatorError as error:
            raise Race(problem) from error
        for first, second in zip(memory.buffers, again.buffers, strict=True):
            if first.name in OUTPUTS and not np.array_equal(first.content, second.content):
                raise Race(problem)


def count_requested_bytes(launch):
    """Runs the launch, and sums over its programs the distinct bytes that each loads from global memory."""
    loaded = {}

    def note(addresses, size, stamps):
        programs = program_of(stamps)
        for program in np.unique(programs):
            starts = np.unique(addresses[programs == program])
            loaded.setdefault(program, []).append((starts[:, None] + np.arange(size)).ravel())

    emulate(launch, on_load=note)
    return sum(len(np.unique(np.concatenate(addresses))) for addresses in loaded.values())


def _run_grid(launch, compiled, memory):
    values = launch.arguments | {buffer.name: buffer.address for buffer in memory.buffers}
    parameters = [values[name] for name in compiled.parameters]
    code, total, batch = parse(compiled.ptx), math.prod(launch.grid), _BATCH_THREADS // (WARP_SIZE * launch.warps)
    for first in range(0, total, batch):
        programs = np.arange(first, min(first + batch, total))
        shared = SharedMemory(compiled.shared_bytes, len(programs))
        with np.errstate(all="ignore"):
            _run_threads(
                launch.kernel.__name__, code, Threads(programs, launch.grid, launch.warps, parameters, memory, shared)
            )


def _run_threads(kernel, code, threads):
    """After a branch, the threads that are furthest behind go first, so that they meet the others again."""
    waiting = {0: np.ones(threads.count, bool)}  # masks of threads, by the index of their next instruction

    def send(mask, index):
        if mask.any():
            waiting[index] = waiting[index] | mask if index in waiting else mask

    while waiting:
        index = min(waiting)
        here, instruction = waiting.pop(index), code.instructions[index]
        try:
            active = here & threads.read(instruction.guard, "pred") if instruction.guard else here
            if instruction.opcode in ("bra", "bra.uni"):
                send(active, code.labels[instruction.operands[0]])
                here = here & ~active
            elif instruction.opcode == "ret":
                here = here & ~active
            elif active.any():
                threads.active = None if active.all() else active
                meaning(instruction.opcode)(threads, *instruction.operands)
        except EmulatorError as error:
            raise type(error)(f"{kernel}, at `{instruction.text}`: {error}") from None
        send(here, index + 1)
