class EmulatorError(Exception):
    """No AssertionError, so that a test of wrong values cannot pass on one of these."""


class BadAccess(EmulatorError):
    """An address is out of bounds or misaligned, or a store goes to an input."""


class Race(EmulatorError):
    """The result depends on the order in which warps or programs run."""


class Unsupported(EmulatorError):
    """The code may be right, but the emulator has to be taught to run it."""
