"""The frozen types that a run folder stores. A change to a stored field needs a new format and a migration."""

from typing import dataclass_transform

import msgspec

FORMAT_VERSION = 2


@dataclass_transform(frozen_default=True)
class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A frozen value that refuses unknown keys when it is decoded."""
