"""The instructions that the threads of a warp, or of a program, carry out together."""

import numpy as np

from tests.emulator.errors import Race, Unsupported
from tests.emulator.ptx import as_vector, instruction
from tests.emulator.races import ONE_BARRIER
from tests.emulator.threads import TYPES, WARP_SIZE, split, widen

_MATRICES = r"matrix\.sync\.aligned\.m8n8\.x[124](?P<transposed>\.trans)?\.shared(?:::cta)?\.b16"


def _require_together(threads, size):
    """Each `size` threads in a row must all be active, or none of them."""
    if threads.active is not None:
        groups = threads.active.reshape(-1, size)
        if (groups.any(axis=1) != groups.all(axis=1)).any():
            raise Race(f"only some of {size} threads reach an instruction that needs them all")


def _require_whole_warps(threads, members):
    if (threads.read(members, "s32") != -1).any():
        raise Unsupported("only whole warps exchange values here")
    _require_together(threads, WARP_SIZE)


@instruction(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?")
def barrier(threads, name):
    _require_together(threads, threads.program_size)
    threads.stamps[threads.among()] += ONE_BARRIER


@instruction(r"bar\.warp\.sync")
def warp_barrier(threads, members):
    _require_whole_warps(threads, members)


@instruction(r"shfl\.sync\.(?P<mode>bfly|idx)\.b32")
def shuffle(threads, target, source, lane, last_lane, members, *, mode):
    _require_whole_warps(threads, members)
    if last_lane != "31":
        raise Unsupported("a shuffle spans its whole warp here")
    lanes = threads.read(lane, "u32") % WARP_SIZE ^ (threads.lane if mode == "bfly" else 0)
    threads.write(target, threads.read(source, "b32")[np.arange(threads.count) - threads.lane + lanes])


@instruction(r"redux\.sync\.(?P<name>add|min|max)\.(?P<kind>[su]32)")
def reduce(threads, target, source, members, *, name, kind):
    _require_whole_warps(threads, members)
    operation = {"add": np.add, "min": np.minimum, "max": np.maximum}[name]
    results = operation.reduce(threads.read(source, kind).reshape(-1, WARP_SIZE), axis=1, dtype=TYPES[kind])
    threads.write(target, results.repeat(WARP_SIZE))


# A register of each thread of a warp holds an 8 × 8 matrix of 16-bit values: two to a lane, row after row.
# In shared memory, row r of matrix m lies at the address that lane 8m + r gives.


@instruction(f"ld{_MATRICES}")
def load_matrices(threads, targets, address, *, transposed):
    _require_together(threads, WARP_SIZE)
    registers = as_vector(targets)
    who = threads.among(threads.lane < 8 * len(registers))
    rows = np.zeros((threads.count, 16), np.uint8)
    rows[who] = threads.shared_memory.load(threads, who, threads.address(address, "s32"), 16)
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    for index, register in enumerate(registers):
        matrix = matrices[:, index].mT if transposed else matrices[:, index]
        threads.write(register, np.ascontiguousarray(matrix).view(np.uint32).ravel())


@instruction(f"st{_MATRICES}")
def store_matrices(threads, address, sources, *, transposed):
    _require_together(threads, WARP_SIZE)
    registers = as_vector(sources)
    matrices = np.zeros((threads.count // WARP_SIZE, 4, 8, 8), np.uint16)
    for index, register in enumerate(registers):
        matrix = split(threads.read(register, "b32"), np.uint16).reshape(-1, 8, 8)
        matrices[:, index] = matrix.mT if transposed else matrix
    who = threads.among(threads.lane < 8 * len(registers))
    rows = matrices.view(np.uint8).reshape(threads.count, 16)
    threads.shared_memory.store(threads, who, threads.address(address, "s32"), rows[who])


@instruction(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(?P<kind>b?f16)\.(?P=kind)\.f32")
def multiply_matrices(threads, targets, left, right, addends, *, kind):
    """[16, 16] · [16, 8] + [16, 8]. Each lane holds two neighbouring sums of the upper half, and two of the lower."""
    _require_together(threads, WARP_SIZE)

    def matrix(register):
        values = widen(split(threads.read(register, "b32"), TYPES[kind]), kind)
        return values.astype(np.float32, copy=False).reshape(-1, 8, 8)

    upper_left, lower_left, upper_right, lower_right = map(matrix, left)
    columns = np.concatenate([matrix(register).mT for register in right], axis=1)
    product = np.block([[upper_left, upper_right], [lower_left, lower_right]]) @ columns
    halves = product[:, :8], product[:, 8:]
    pieces = [half[:, :, first::2].ravel() for half in halves for first in (0, 1)]
    sums = [piece + threads.read(addend, "f32") for piece, addend in zip(pieces, addends, strict=True)]
    for register, values in zip(targets, sums, strict=True):
        threads.write(register, values)
