"""Tiles that were found fastest on a card, by shape. Any other shape follows the default rules."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from icot_kernels.attend import AttendTile
from icot_kernels.matmul import MatmulTile
from icot_kernels.matvec import MatvecTile
from icot_kernels.operands import Attention, Linear
from icot_kernels.tiles import ROW_BUCKETS, SPANS, GpuTiles

SHIPPED = Path(__file__).with_name("tuned.json")

Tile = MatvecTile | MatmulTile | AttendTile
Entries = dict[str, dict[str, Any]]  # a tile's fields, by its shape's key
SomeTile = TypeVar("SomeTile", MatvecTile, MatmulTile, AttendTile)


def heading(card: str, pdl: bool) -> str:
    return f"{card}, PDL {'on' if pdl else 'off'}"


def shipped_entries(card: str, pdl: bool) -> Entries:
    return dict(json.loads(SHIPPED.read_text()).get(heading(card, pdl), {}))


class TunedTiles(GpuTiles):
    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self.used: dict[str, Tile] = {}  # every tile that was asked for and can be tuned

    def matvec(self, linear: Linear) -> MatvecTile:
        return self._tuned(f"matvec {_shape(linear)}", super().matvec(linear))

    def matmul(self, linear: Linear, rows: int) -> MatmulTile:
        bucket = next((most for most in ROW_BUCKETS if rows <= most), ROW_BUCKETS[-1])
        key = f"matmul {_shape(linear)}, {_range(bucket, ROW_BUCKETS)} rows"
        return self._tuned(key, super().matmul(linear, bucket))

    def attend(self, attention: Attention, element_size: int, span: int) -> AttendTile:
        heads = f"{attention.heads}/{attention.kv_heads}x{attention.head_size}"
        key = f"attend {heads} {8 * element_size}-bit, {_range(span, SPANS)} positions"
        return self._tuned(key, super().attend(attention, element_size, span))

    def use_all(self, linears: Sequence[Linear], attention: Attention, head: Linear) -> None:
        """Ask for every tile that a model of such blocks can need."""
        for linear in (*linears, head):
            self.matvec(linear)
        for span in SPANS:
            self.attend(attention, head.weight.element_size(), span)
        for rows, linear in itertools.product(ROW_BUCKETS, linears):
            self.matmul(linear, rows)

    def _tuned(self, key: str, default: SomeTile) -> SomeTile:
        self.used[key] = tile = default._replace(**self._entries.get(key, {}))
        return tile


def _range(bucket: int, buckets: Sequence[int]) -> str:
    return f"over {buckets[-2]}" if bucket == buckets[-1] else f"up to {bucket}"


def _shape(linear: Linear) -> str:
    outputs, inputs = linear.weight.shape
    norm = "" if linear.norm is None else " rmsnorm" if linear.norm.bias is None else " layernorm"
    return f"{inputs}>{outputs} {8 * linear.weight.element_size()}-bit{norm}{' gated' * linear.gated}"
