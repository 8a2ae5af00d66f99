"""The tiles that benchmarks/tune.py found fastest, by card and shape. Any other shape follows the default rules."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from icot_kernels.attend import AttendTile
from icot_kernels.matvec import MatvecTile
from icot_kernels.operands import Attention, Linear
from icot_kernels.tiles import GpuTiles

TABLE = Path(__file__).with_name("tuned.json")
VERSION = 1

Tile = MatvecTile | AttendTile
Entries = dict[str, dict[str, Any]]  # a tile's fields, by its shape's key


class Table(NamedTuple):
    cards: dict[str, Entries]  # by `_heading`

    def entries(self, card: str, pdl: bool) -> Entries:
        return self.cards.get(_heading(card, pdl), {})

    def updated(self, card: str, pdl: bool, entries: Entries) -> "Table":
        return Table(self.cards | {_heading(card, pdl): self.entries(card, pdl) | entries})

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": VERSION, "cards": self.cards}, indent=1, sort_keys=True) + "\n")


def read_table(path: Path = TABLE) -> Table:
    content = json.loads(path.read_text())
    if content["format_version"] != VERSION:
        raise ValueError(f"{path} has format version {content['format_version']}, not {VERSION}")
    return Table(content["cards"])


def _heading(card: str, pdl: bool) -> str:
    return f"{card}, PDL {'on' if pdl else 'off'}"


class TunedTiles(GpuTiles):
    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self.used: dict[str, Tile] = {}  # every decode tile that was asked for, tuned or not

    def matvec(self, linear: Linear) -> MatvecTile:
        outputs, inputs = linear.weight.shape
        norm = "" if linear.norm is None else " rmsnorm" if linear.norm.bias is None else " layernorm"
        key = f"matvec {inputs}>{outputs} {8 * linear.weight.element_size()}-bit{norm}{' gated' * linear.gated}"
        self.used[key] = tile = super().matvec(linear)._replace(**self._entries.get(key, {}))
        return tile

    def attend(self, attention: Attention, element_size: int) -> AttendTile:
        key = f"attend {attention.heads}/{attention.kv_heads}x{attention.head_size} {8 * element_size}-bit"
        self.used[key] = tile = super().attend(attention, element_size)._replace(**self._entries.get(key, {}))
        return tile

    def describe(self) -> dict[str, str]:
        return {key: f"{'tuned' if key in self._entries else 'default'} {tile}" for key, tile in self.used.items()}
