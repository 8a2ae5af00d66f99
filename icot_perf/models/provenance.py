"""Where a checkpoint's parts came from, and whether its files are still the ones that were hashed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from icot_perf.errors import ChangedError

Stamp = tuple[int, int, int, int] | None


@dataclass(frozen=True)
class Provenance:
    """It is filled in while the checkpoint is opened."""

    commits: dict[str, str] = field(default_factory=dict)  # by hub id
    notes: list[str] = field(default_factory=list)  # sentences that every table must carry
    unapplied: dict[str, object] = field(
        default_factory=dict
    )  # the options of its generation config that no row follows
    stamps: dict[Path, Stamp] = field(default_factory=dict)

    def watch(self, files: Sequence[Path]) -> None:
        """Call it before the files are first read."""
        for path in files:
            self.stamps.setdefault(path, _stamp(path))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around whatever reads the weights. A change is also the likely cause of any error inside."""
        self._check()
        try:
            yield
        finally:
            self._check()

    def _check(self) -> None:
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise ChangedError(
                    f"{path} has changed since it was hashed. If a training job writes to it, measure a copy. Every "
                    "whole round is kept, and the same command goes on once the file holds the same weights again."
                )


def _stamp(path: Path) -> Stamp:
    """The file is opened, because NFS answers a mere `stat` from its cache."""
    try:
        with path.open("rb") as file:
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
