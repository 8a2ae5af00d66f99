"""The frozen types that a run folder stores. A change to a stored field needs a new `FORMAT_VERSION`."""

import msgspec

FORMAT_VERSION = 1


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A frozen value that refuses unknown keys when it is decoded."""
