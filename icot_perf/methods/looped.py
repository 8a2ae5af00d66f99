"""Looped depth: a range of blocks that every position passes through several times."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta

from icot_perf.errors import InputError
from icot_perf.methods.method import Method


class Looped(Method):
    loops: Annotated[int, Meta(ge=1, le=1000)] = 1
    first_block: Annotated[int, Meta(ge=0)] = 0
    last_block: Annotated[int, Meta(ge=0)] | None = None  # the model's last

    def block_order(self, blocks: int) -> Sequence[int]:
        if "loops" not in self.row.settings and type(self).loops == 1:
            raise InputError("The method looped needs the setting loops: checkpoints do not store it.")
        first, last = self.first_block, blocks - 1 if self.last_block is None else self.last_block
        if not first <= last < blocks:
            raise InputError(f"Blocks {first} to {last} cannot be looped: the model's are numbered 0 to {blocks - 1}.")
        return [*range(first), *list(range(first, last + 1)) * self.loops, *range(last + 1, blocks)]
