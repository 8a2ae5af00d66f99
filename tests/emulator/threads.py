"""The threads of several programs, side by side: each register is an array with one value to a thread."""

import re
from functools import cache

import numpy as np

from tests.emulator.errors import Unsupported
from tests.emulator.races import stamp

WARP_SIZE = 32
TYPES = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype("uint16"),  # numpy has no such type: see `widen` and `narrow`
    "pred": np.dtype("bool"),
}
_REGISTER_BYTES = {"%rs": 2, "%r": 4, "%rd": 8}


class Threads:
    def __init__(self, programs, grid, warps, parameters, global_memory, shared_memory):
        """`programs` are flat indices into `grid`. `parameters` are the kernel's, as integers."""
        self.parameters, self.global_memory, self.shared_memory = parameters, global_memory, shared_memory
        self.program_size = warps * WARP_SIZE
        self.count = len(programs) * self.program_size
        self.slot, thread = np.divmod(np.arange(self.count), self.program_size)  # a slot is a place in `programs`
        self.lane = thread % WARP_SIZE
        self.stamps = stamp(programs[self.slot], thread // WARP_SIZE)
        self.active = None  # who carries out the current instruction: a mask, or None for all
        self.copies = [[]]  # the groups of asynchronous copies under way, of which the last is still open
        x, y, z = np.unravel_index(programs[self.slot], (*grid, 1, 1)[:3], order="F")
        special = {"%tid.x": thread, "%laneid": self.lane, "%ctaid.x": x, "%ctaid.y": y, "%ctaid.z": z}
        self._registers = {name: values.astype(np.uint32) for name, values in special.items()}
        self._registers["global_smem"] = np.zeros(self.count, np.uint32)

    def read(self, operand, kind):
        if operand.startswith("!"):
            return ~self.read(operand[1:], kind)
        dtype = TYPES[kind]
        if operand not in self._registers:
            return _constant(operand, dtype, self.count)
        bits = self._registers[operand]
        return (bits if bits.itemsize == dtype.itemsize else bits.astype(f"u{dtype.itemsize}")).view(dtype)

    def write(self, register, values):
        """Only the active threads' registers change. A narrow integer is extended as its sign asks."""
        if values.dtype != bool:
            size = _REGISTER_BYTES.get(register.rstrip("0123456789"), values.itemsize)
            values = values.view(f"u{size}") if values.itemsize == size else values.astype(f"u{size}")
        if self.active is not None:
            kind = "pred" if values.dtype == bool else f"b{8 * values.itemsize}"
            values = np.where(self.active, values, self.read(register if register in self._registers else "-1", kind))
        self._registers[register] = np.ascontiguousarray(values)

    def address(self, operand, kind):
        base, _, offset = operand.strip("[]").partition("+")
        return self.read(base, kind) + np.int64(int(offset or "0", 0))

    def among(self, mask=None):
        """An index of the active threads, or of those of them in `mask`."""
        if self.active is not None:
            mask = self.active if mask is None else mask & self.active
        return slice(None) if mask is None or mask.all() else np.flatnonzero(mask)


@cache
def _constant(operand, dtype, count):
    """A literal. A register that was never written has all its bits set, which is NaN in every float."""
    if re.fullmatch(r"%(p|r|rs|rd)\d+", operand):
        bits = -1
    elif operand[:2] in ("0f", "0d"):
        bits = int(operand[2:], 16)
    elif re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", operand):
        bits = int(operand.rstrip("U"), 0)
    else:
        raise Unsupported(f"{operand} is an unknown operand. Add it to tests/emulator.")
    value = np.array(bool(bits)) if dtype.kind == "b" else np.array(bits % 256**dtype.itemsize, f"u{dtype.itemsize}")
    return np.broadcast_to(value.view(dtype), count)


def split(values, dtype):
    """[thread, piece]: each value as narrower ones, the lowest bits first."""
    return np.ascontiguousarray(values).view(dtype).reshape(len(values), -1)


def join(pieces, dtype):
    return np.stack(pieces, axis=1).view(dtype)[:, 0]


def widen(values, kind):
    """bfloat16 as float32, and any other type as it is."""
    return (values.astype(np.uint32) << 16).view(np.float32) if kind == "bf16" else values


def narrow(values, kind):
    """To `kind`. Floats round to nearest even."""
    if kind != "bf16":
        return values.astype(TYPES[kind])
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
