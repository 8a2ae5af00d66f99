"""Attention of one new position over a long KV cache, in two launches. Its reference is `attend_reference`.

The first splits the positions over programs, so that a few key heads fill the card. The second merges what they leave.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import attention_arguments, padded_head_size
from icot_kernels.launch import Launch
from icot_kernels.operands import Attention
from icot_kernels.pieces import attend_to, load_cache, load_head, nothing_attended, round_to

MOST_SPLITS = 256
_MERGED_VALUES = 2048  # that one program of the merge holds in registers


class SplitTile(NamedTuple):
    positions: int  # cached positions held at a time
    splits: int  # programs that share a key head: a power of two, up to MOST_SPLITS
    warps: int


@triton.jit
def attend_split_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    softmaxes: tl.tensor,
    position: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    EPS: tl.constexpr,
    ROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    POSITIONS: tl.constexpr,
    SPLITS: tl.constexpr,
    QUERIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[head, split] = Σ exp(score − top) × value, and softmaxes[head, split] = (top, Σ exp(score − top)).

    A program owns one key head with all the queries of its group, and every SPLITS-th tile of positions, counted back
    from the new one. It reads the position and its first tile before its wait: the kernel before it must trigger late.
    The new row comes from qkv, and split 0 adds it to the caches. A split that has no position leaves sums of zero.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    GROUP: tl.constexpr = HEADS // KV_HEADS
    DTYPE: tl.constexpr = keys.dtype.element_ty
    split, kv_head = tl.program_id(0), tl.program_id(1)
    keys += kv_head * capacity * SIZE
    values += kv_head * capacity * SIZE
    dims, ages = tl.arange(0, PADDED)[None, :], tl.arange(0, POSITIONS)
    now = tl.load(position, eviction_policy="evict_last")
    first = tl.maximum(now - WINDOW + 1, 0) if WINDOW else now * 0
    latest = now - split * POSITIONS
    rows = latest - ages[:, None]
    key_rows = load_cache(keys, rows, (rows >= first) & (rows < now), dims, SIZE, "evict_first")
    value_rows = load_cache(values, rows, (rows >= first) & (rows < now), dims, SIZE, "evict_first")
    if PDL:
        tl.extra.cuda.gdc_wait()

    here = latest + tl.zeros((1, 1), tl.int32)
    new = qkv + (HEADS + kv_head) * SIZE + here * 0
    key = load_head(new, here, here == now, key_gain, cos, sin, EPS, ROTATED, SIZE, PADDED)
    value = tl.load(new + KV_HEADS * SIZE + dims, mask=(here == now) & (dims < SIZE), other=0.0)
    key_rows = tl.where(rows == now, round_to(key, DTYPE), key_rows)
    value_rows = tl.where(rows == now, round_to(value, DTYPE), value_rows)
    tl.store(keys + rows * SIZE + dims, key_rows, mask=(rows == now) & (dims < SIZE))
    tl.store(values + rows * SIZE + dims, value_rows, mask=(rows == now) & (dims < SIZE))

    members = tl.arange(0, QUERIES)[:, None]
    heads, in_group = kv_head * GROUP + members, members < GROUP
    queries = load_head(
        qkv + heads * SIZE, now + members * 0, in_group, query_gain, cos, sin, EPS, ROTATED, SIZE, PADDED
    )
    queries = round_to(queries, DTYPE)
    top, total, mixed = nothing_attended(QUERIES, PADDED)
    while latest >= first:
        visible = latest - ages[None, :] >= first
        # The next tile is asked for before this one is used, so that the memory is never idle.
        latest -= SPLITS * POSITIONS
        rows = latest - ages[:, None]
        next_keys = load_cache(keys, rows, rows >= first, dims, SIZE, "evict_first")
        next_values = load_cache(values, rows, rows >= first, dims, SIZE, "evict_first")
        top, total, mixed = attend_to(queries, key_rows, value_rows, visible, top, total, mixed, SCALE)
        key_rows, value_rows = next_keys, next_values
    slots = heads * SPLITS + split
    tl.store(out + slots * SIZE + dims, mixed, mask=in_group & (dims < SIZE))
    tl.store(softmaxes + 2 * slots, top, mask=in_group)
    tl.store(softmaxes + 2 * slots + 1, total, mask=in_group)


@triton.jit
def merge_splits_kernel(
    parts: tl.tensor,
    part_softmaxes: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[head] = Σ w × parts[head, split] / Σ w × the split's total, where w = exp(the split's top − the highest).

    A program owns DIMS dimensions of one head. It sums over all splits at once, so always in the same order.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    head, dims = tl.program_id(0), tl.program_id(1) * DIMS + tl.arange(0, DIMS)[None, :]
    slots = head * SPLITS + tl.arange(0, SPLITS)[:, None]
    mixed = tl.load(parts + slots * SIZE + dims, mask=dims < SIZE, other=0.0)
    softmaxes = part_softmaxes + 2 * slots + dims * 0  # in the tile's shape, so that no value moves between threads
    top, total = tl.load(softmaxes), tl.load(softmaxes + 1)
    weights = tl.exp(top - tl.max(top, axis=0, keep_dims=True))
    merged, whole = tl.split(tl.sum(tl.join(weights * mixed, weights * total), axis=0, keep_dims=True))
    tl.store(out + head * SIZE + dims, merged / whole, mask=dims < SIZE)


def scratch_size(attention: Attention) -> int:
    """The float32 values that lie between the two launches, under any tile."""
    return attention.heads * MOST_SPLITS * (attention.head_size + 2)


def attend_split(
    qkv: Tensor,
    attention: Attention,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    position: Tensor,
    tile: SplitTile,
    *,
    scratch: Tensor,
    pdl: bool,
) -> tuple[Launch, Launch]:
    """They hold at any position."""
    slots, size = attention.heads * tile.splits, attention.head_size
    parts, softmaxes = scratch[: slots * (size + 2)].split([slots * size, slots * 2])
    split = {
        "qkv": qkv,
        "out": parts,
        "softmaxes": softmaxes,
        "position": position,
        **attention_arguments(attention, keys, values),
        "POSITIONS": tile.positions,
        "SPLITS": tile.splits,
        "QUERIES": max(16, triton.next_power_of_2(attention.heads // attention.kv_heads)),  # tl.dot needs 16
    }
    dims = min(padded_head_size(attention), _MERGED_VALUES // tile.splits)
    merge = {"parts": parts, "part_softmaxes": softmaxes, "out": out, "SIZE": size, "SPLITS": tile.splits, "DIMS": dims}
    return (
        Launch(attend_split_kernel, (tile.splits, attention.kv_heads), split, tile.warps, pdl),
        # Fused, each thread would round its own product otherwise than its neighbour's, and copies of a sum differ.
        Launch(merge_splits_kernel, (attention.heads, triton.cdiv(size, dims)), merge, 4, pdl, fuses=False),
    )
