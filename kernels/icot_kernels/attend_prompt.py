"""Attention of several new rows, with their QK norm, RoPE and cache writes. Its reference is `attend_reference`.

The rows are a prompt, or are appended to what the cache holds. A long prompt takes a second launch, which fills the
cache first: its programs then read 16-bit keys, where each would otherwise norm and rotate all earlier ones again.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import attention_arguments
from icot_kernels.launch import Launch
from icot_kernels.operands import Attention
from icot_kernels.pieces import attend_to, load_cache, load_head, nothing_attended, round_to


class AttendPromptTile(NamedTuple):
    positions: int  # new rows that a program owns
    cached_positions: int  # that it holds at a time
    warps: int
    fills_first: bool = False  # a launch of its own writes a prompt's rows to the cache


@triton.jit
def _new_keys_and_values(
    head: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    key_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    EPS: tl.constexpr,
    ROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of `rows` [row, 1], where `head` points at one key head in the first row of qkv."""
    starts, dims = head + rows * ((HEADS + 2 * KV_HEADS) * SIZE), tl.arange(0, PADDED)[None, :]
    k = load_head(starts, start + rows, rows < count, key_gain, cos, sin, EPS, ROTATED, SIZE, PADDED)
    return k, tl.load(starts + KV_HEADS * SIZE + dims, mask=(rows < count) & (dims < SIZE), other=0.0)


@triton.jit
def _is_visible(age: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return (age >= 0) & (age < WINDOW) if WINDOW else age >= 0


@triton.jit
def fill_cache_kernel(
    qkv: tl.tensor,
    length: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    key_gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    EPS: tl.constexpr,
    ROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    POSITIONS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The caches get the keys and values of the rows below `length`. A program owns POSITIONS rows of one key head."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    kv_head, count = tl.program_id(0), tl.load(length)
    rows, dims = tl.program_id(1) * POSITIONS + tl.arange(0, POSITIONS)[:, None], tl.arange(0, PADDED)[None, :]
    head = qkv + (HEADS + kv_head) * SIZE
    k, v = _new_keys_and_values(head, rows, 0, count, key_gain, cos, sin, EPS, ROTATED, HEADS, KV_HEADS, SIZE, PADDED)
    places, inside = (kv_head * capacity + rows) * SIZE + dims, (rows < count) & (dims < SIZE)
    tl.store(keys + places, round_to(k, keys.dtype.element_ty), mask=inside)
    tl.store(values + places, round_to(v, keys.dtype.element_ty), mask=inside)


@triton.jit
def attend_prompt_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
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
    CACHED_POSITIONS: tl.constexpr,
    FILLED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[row, head] = softmax(SCALE × q[row] · k[..row]) · v[..row], for rows below `length`.

    The last of those rows is at `position`. Without one, the first is at position 0. A program owns POSITIONS rows of
    one head. Unless the caches are FILLED with the new rows, it takes their keys from qkv, so that no program depends
    on another, and the first head of each group writes its own rows to the caches.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    DTYPE: tl.constexpr = keys.dtype.element_ty
    head, own, count = tl.program_id(0), tl.program_id(1) * POSITIONS, tl.load(length)
    start = 0 if position is None else tl.load(position) + 1 - count
    kv_head = head // (HEADS // KV_HEADS)
    keys += kv_head * capacity * SIZE
    values += kv_head * capacity * SIZE
    dims = tl.arange(0, PADDED)[None, :]
    rows = own + tl.arange(0, POSITIONS)[:, None]
    starts = qkv + rows * ((HEADS + 2 * KV_HEADS) * SIZE) + head * SIZE
    queries = load_head(starts, start + rows, rows < count, query_gain, cos, sin, EPS, ROTATED, SIZE, PADDED)
    queries = round_to(queries, DTYPE)
    top, total, mixed = nothing_attended(POSITIONS, PADDED)

    if FILLED or position is not None:
        end = tl.minimum(own + POSITIONS, count) if FILLED else start
        first = tl.maximum(start + own - WINDOW + 1, 0) if WINDOW else own * 0
        while first < tl.where(own < count, end, 0):
            seen = first + tl.arange(0, CACHED_POSITIONS)
            old_keys = load_cache(keys, seen[:, None], seen[:, None] < end, dims, SIZE, "")
            old_values = load_cache(values, seen[:, None], seen[:, None] < end, dims, SIZE, "")
            visible = _is_visible(start + rows - seen[None, :], WINDOW) & (seen[None, :] < end)
            top, total, mixed = attend_to(queries, old_keys, old_values, visible, top, total, mixed, SCALE)
            first += CACHED_POSITIONS
    if not FILLED:
        first = tl.maximum(own - WINDOW + 1, 0) // POSITIONS * POSITIONS if WINDOW else own * 0
        while first <= own:
            new, key_head = first + tl.arange(0, POSITIONS)[:, None], qkv + (HEADS + kv_head) * SIZE
            k, v = _new_keys_and_values(
                key_head, new, start, count, key_gain, cos, sin, EPS, ROTATED, HEADS, KV_HEADS, SIZE, PADDED
            )
            k, v = round_to(k, DTYPE), round_to(v, DTYPE)
            writes = (new < count) & (dims < SIZE) & (new >= tl.where(head % (HEADS // KV_HEADS) == 0, own, count))
            tl.store(keys + (start + new) * SIZE + dims, k, mask=writes)
            tl.store(values + (start + new) * SIZE + dims, v, mask=writes)
            age = rows - (first + tl.arange(0, POSITIONS)[None, :])
            top, total, mixed = attend_to(queries, k, v, _is_visible(age, WINDOW), top, total, mixed, SCALE)
            first += POSITIONS
    mixed = round_to(mixed / tl.where(rows < count, total, 1.0), DTYPE)
    tl.store(out + (rows * HEADS + head) * SIZE + dims, mixed, mask=(rows < count) & (dims < SIZE))


def attend_prompt(
    qkv: Tensor,
    attention: Attention,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    length: Tensor,
    tile: AttendPromptTile,
    *,
    pdl: bool,
    position: Tensor | None = None,
) -> list[Launch]:
    """With a `position`, the rows are appended, and that is the position of their last. That takes one launch."""
    fills_first = tile.fills_first and position is None
    arguments = {
        "qkv": qkv,
        "out": out,
        "length": length,
        "position": position,
        **attention_arguments(attention, keys, values),
        "POSITIONS": tile.positions,
        "CACHED_POSITIONS": tile.cached_positions,
        "FILLED": fills_first,
    }
    tiles = triton.cdiv(len(qkv), tile.positions)
    attends = Launch(attend_prompt_kernel, (attention.heads, tiles), arguments, tile.warps, pdl)
    if not fills_first:
        return [attends]
    taken = {name: value for name, value in arguments.items() if name in fill_cache_kernel.arg_names}
    return [Launch(fill_cache_kernel, (attention.kv_heads, tiles), taken, tile.warps, pdl), attends]
