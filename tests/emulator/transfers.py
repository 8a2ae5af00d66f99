"""The instructions that move data between a thread and memory."""

import numpy as np

from tests.emulator.errors import Unsupported
from tests.emulator.ptx import as_vector, instruction
from tests.emulator.threads import TYPES

_HINTS = r"(?:\.(?:nc|ca|cg|wt|L1::evict_\w+|L2::cache_hint))*"  # they change no value
_ACCESS = rf"(?P<space>global|shared)(?:::cta)?{_HINTS}(?:\.v[24])?\.(?P<kind>[bsuf]\d+)"


def _locate(threads, space, address):
    if space == "global":
        return threads.global_memory, threads.address(address, "s64")
    return threads.shared_memory, threads.address(address, "s32")


def _load(threads, space, address, size, wanted=None):
    """[thread, byte], with zeros for those that take no part."""
    (memory, addresses), who = _locate(threads, space, address), threads.among(wanted)
    if isinstance(who, slice):
        return memory.load(threads, who, addresses, size)
    data = np.zeros((threads.count, size), np.uint8)
    if len(who):
        data[who] = memory.load(threads, who, addresses, size)
    return data


@instruction(r"ld\.param(?:::entry)?\.(?P<kind>[bsu](?:32|64))")
def load_parameter(threads, target, address, *, kind):
    index = int(address.strip("[]").rpartition("_")[2])
    threads.write(target, np.full(threads.count, threads.parameters[index]).astype(TYPES[kind]))


@instruction(rf"ld(?:\.volatile)?\.{_ACCESS}")
def load(threads, targets, address, cache_policy=None, *, space, kind):
    registers = as_vector(targets)
    data = _load(threads, space, address, len(registers) * TYPES[kind].itemsize)
    for register, values in zip(registers, data.view(TYPES[kind]).T, strict=True):
        threads.write(register, values)


@instruction(rf"st\.{_ACCESS}")
def store(threads, address, sources, cache_policy=None, *, space, kind):
    (memory, addresses), who = _locate(threads, space, address), threads.among()
    data = np.stack([threads.read(source, kind)[who] for source in as_vector(sources)], axis=1)
    memory.store(threads, who, addresses, data.view(np.uint8))


@instruction(r"prefetch\.global\.L2")
def prefetch(threads, address):
    """A card would forgive an address out of bounds, but it would be a wasted request."""
    threads.global_memory.find(threads.address(address, "s64")[threads.among()], 1)


@instruction(rf"cp\.async\.c[ag]\.shared\.global{_HINTS}")
def start_copy(threads, target, source, length, source_length=None):
    """A masked copy has a `source_length` of 0, and fills its target with zeros."""
    size, taken = int(length, 0), threads.read(source_length or length, "u32")
    who = threads.among()
    if ((taken != 0) & (taken != size))[who].any():
        raise Unsupported("a copy takes all of its source here, or none")
    data = _load(threads, "global", source, size, taken != 0)
    threads.copies[-1].append(threads.shared_memory.start_copy(threads, who, threads.address(target, "s32"), data[who]))


@instruction(r"cp\.async\.commit_group")
def close_group_of_copies(threads):
    _require_all(threads)
    threads.copies.append([])


@instruction(r"cp\.async\.wait_group")
def wait_for_copies(threads, groups_left):
    _require_all(threads)
    while len(threads.copies) - 1 > int(groups_left):
        for finish in threads.copies.pop(0):
            finish()


def _require_all(threads):
    if threads.active is not None:
        raise Unsupported("all threads share their groups of copies here, so all must take the same path")


@instruction(r"griddepcontrol\.(?:wait|launch_dependents)|createpolicy\.fractional\.L2::evict_\w+\.b64")
def change_no_value(threads, *operands):
    """Launches run one after another here, and there is no cache."""
