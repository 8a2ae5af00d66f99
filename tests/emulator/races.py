"""Who last wrote and read each piece of a memory, and whether anything orders a new access after theirs.

Nothing orders two programs of a launch, and only a barrier orders two warps of a program. So an access is known by a
stamp: one integer that holds its program, the barriers that the program has passed, and its warp.
"""

import numpy as np

from tests.emulator.errors import Race

ONE_BARRIER, _ONE_PROGRAM = 1 << 8, 1 << 32
NOBODY = 0
_SEVERAL_WARPS = ONE_BARRIER - 1
_SEVERAL_PROGRAMS = (1 << 62) - _ONE_PROGRAM
_IN_FLIGHT = 1 << 62  # an asynchronous copy that has not been waited for


def stamp(program, warp):
    return (program + 1) * _ONE_PROGRAM + warp


def program_of(stamps):
    return stamps // _ONE_PROGRAM - 1


def other_program(earlier, stamps):
    return (earlier != NOBODY) & (earlier ^ stamps >= _ONE_PROGRAM)


def other_warp(earlier, stamps):
    """Whether it is another warp of the same program, with no barrier between the two."""
    return (earlier != stamps) & (earlier ^ stamps < ONE_BARRIER)


class History:
    """Accesses are arrays of byte offsets, aligned to their common size, with a stamp for each."""

    def __init__(self, size):
        self._unit = 16  # the narrowest access so far, in bytes
        self._writers, self._readers = np.full((2, size // self._unit + 1), NOBODY, np.int64)

    def read(self, offsets, size, stamps):
        units, stamps = self._units(offsets, size), stamps[:, None]
        writers, earlier = self._writers[units], self._readers[units]
        if (writers == _IN_FLIGHT).any():
            raise Race("it reads the target of an asynchronous copy without waiting for it")
        _forbid(other_program(writers, stamps), "it reads what another program writes")
        _forbid(other_warp(writers, stamps), "it reads what another warp writes, with no barrier between")
        self._readers[units] = stamps
        beside = self._readers[units]  # of several that read a unit at once, one has left its stamp
        for other, several in ((other_warp, _SEVERAL_WARPS), (other_program, _SEVERAL_PROGRAMS)):
            shared = other(earlier, stamps) | other(beside, stamps)
            self._readers[units[shared]] = beside[shared] | several

    def write(self, offsets, size, stamps, differences):
        """Returns which of the writes may overtake a read by another warp: the caller judges those.

        Warps that hold copies of a value may all store it, so two warps collide only where their values differ.
        `differences` says that of each write twice: against earlier writes, and against those made beside it.
        """
        units, stamps = self._units(offsets, size), stamps[:, None]
        earlier, readers = self._writers[units], self._readers[units]
        if (earlier == _IN_FLIGHT).any():
            raise Race("it writes to the target of an asynchronous copy without waiting for it")
        self._writers[units] = stamps
        for writers, differs in zip((earlier, self._writers[units]), differences, strict=True):
            _forbid(other_program(writers, stamps), "it writes what another program writes")
            _forbid(other_warp(writers, stamps) & differs[:, None], "two warps write different values to one place")
        _forbid(other_program(readers, stamps), "it writes what another program reads")
        return other_warp(readers, stamps).any(axis=1)

    def start_copy(self, offsets, size):
        units = self._units(offsets, size)
        self._writers[units] = _IN_FLIGHT

    def finish_copy(self, offsets, size, stamps):
        units = self._units(offsets, size)
        self._writers[units] = stamps[:, None]

    def _units(self, offsets, size):
        """[access, unit]"""
        if size < self._unit:
            self._writers, self._readers = (past.repeat(self._unit // size) for past in (self._writers, self._readers))
            self._unit = size
        return (offsets // self._unit)[:, None] + np.arange(size // self._unit)


def _forbid(found, message):
    if found.any():
        raise Race(message)
