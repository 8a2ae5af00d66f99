"""Attention of one new position over a short KV cache, with its QK norm, RoPE and cache write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import attention_arguments
from icot_kernels.launch import Launch
from icot_kernels.operands import Attention, split_heads
from icot_kernels.pieces import load_cache, load_head, round_to


class AttendTile(NamedTuple):
    positions: int  # cached positions held in registers at a time
    value_dims: int
    warps: int


@triton.jit
def _scores(query: tl.tensor, key_rows: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.where(visible, tl.sum(key_rows.to(tl.float32) * query, axis=1, keep_dims=True), -float("inf"))


@triton.jit
def _weighted(weights: tl.tensor, value_rows: tl.tensor) -> tl.tensor:
    """[1, dimension, 2]: the weighted sum of the values, and the sum of the weights. Joined, they share barriers."""
    values = weights * value_rows.to(tl.float32)
    return tl.sum(tl.join(values, tl.broadcast_to(weights, values.shape)), axis=0, keep_dims=True)


@triton.jit
def attend_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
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
    VALUE_DIMS: tl.constexpr,
    LOOPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[head] = softmax(SCALE × q · keys[..position]) · values[..position], with caches [KV_HEADS, capacity, SIZE].

    A program owns VALUE_DIMS dimensions of one head's output, so there is nothing to merge. It walks back from the new
    position, and without LOOPS one tile holds all that it may see. It reads the position and that tile's old rows
    before its wait: the kernel before it must trigger late. The new row comes from qkv, never from the cache, to which
    the first head of each group adds it.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    head, part = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    keys += kv_head * capacity * SIZE
    values += kv_head * capacity * SIZE
    dims = tl.arange(0, PADDED)[None, :]
    value_dims = part * VALUE_DIMS + tl.arange(0, VALUE_DIMS)[None, :]
    now = tl.load(position, eviction_policy="evict_last")
    first = tl.maximum(now - WINDOW + 1, 0) if WINDOW else now * 0
    rows = now - tl.arange(0, POSITIONS)[:, None]
    old_keys = load_cache(keys, rows, (rows >= first) & (rows < now), dims, SIZE, "evict_last")
    old_values = load_cache(values, rows, (rows >= first) & (rows < now), value_dims, SIZE, "evict_last")
    if PDL:
        tl.extra.cuda.gdc_wait()

    here = now + tl.zeros((1, 1), tl.int32)
    new = qkv + here * 0
    query = SCALE * load_head(new + head * SIZE, here, here >= 0, query_gain, cos, sin, EPS, ROTATED, SIZE, PADDED)
    key = load_head(new + (HEADS + kv_head) * SIZE, here, here >= 0, key_gain, cos, sin, EPS, ROTATED, SIZE, PADDED)
    value = tl.load(new + (HEADS + KV_HEADS + kv_head) * SIZE + value_dims, mask=value_dims < SIZE, other=0.0)
    key_rows = tl.where(rows == now, round_to(key, keys.dtype.element_ty), old_keys)
    value_rows = tl.where(rows == now, round_to(value, values.dtype.element_ty), old_values)
    written = tl.where(head % (HEADS // KV_HEADS) == 0, SIZE, 0)
    tl.store(keys + rows * SIZE + dims, key_rows, mask=(rows == now) & (dims < tl.where(part == 0, written, 0)))
    tl.store(values + rows * SIZE + value_dims, value_rows, mask=(rows == now) & (value_dims < written))

    scores = _scores(query, key_rows, rows >= first)
    top = tl.max(scores, axis=0, keep_dims=True)
    sums = _weighted(tl.exp(scores - top), value_rows)
    if LOOPS:
        latest = now - POSITIONS
        while latest >= first:
            rows = latest - tl.arange(0, POSITIONS)[:, None]
            old_keys = load_cache(keys, rows, rows >= first, dims, SIZE, "")
            old_values = load_cache(values, rows, rows >= first, value_dims, SIZE, "")
            scores = _scores(query, old_keys, rows >= first)
            new_top = tl.maximum(top, tl.max(scores, axis=0, keep_dims=True))
            sums = sums * tl.exp(top - new_top)[:, :, None] + _weighted(tl.exp(scores - new_top), old_values)
            top = new_top
            latest -= POSITIONS
    mixed, total = tl.split(sums)
    tl.store(out + head * SIZE + value_dims, mixed / total, mask=value_dims < SIZE)


def attend(
    qkv: Tensor,
    attention: Attention,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    position: Tensor,
    tile: AttendTile,
    *,
    span: int,
    pdl: bool,
) -> Launch:
    """The position must be below `span`."""
    arguments = {
        "qkv": qkv,
        "out": out,
        "position": position,
        **attention_arguments(attention, keys, values),
        "POSITIONS": tile.positions,
        "VALUE_DIMS": tile.value_dims,
        "LOOPS": min(span, attention.window or span) > tile.positions,
    }
    grid = (attention.heads, triton.cdiv(attention.head_size, tile.value_dims))
    return Launch(attend_kernel, grid, arguments, tile.warps, pdl)


def attend_reference(qkv: Tensor, attention: Attention, keys: Tensor, values: Tensor, first: int) -> Tensor:
    """For rows of qkv from position `first` on, which it adds to the caches."""
    end = first + len(qkv)
    positions = torch.arange(first, end, device=qkv.device)
    queries, keys[:, first:end], values[:, first:end] = split_heads(qkv, positions, attention)
    age = positions[:, None] - torch.arange(end, device=qkv.device)
    mixed = torch.nn.functional.scaled_dot_product_attention(
        queries,
        keys[:, :end].float(),
        values[:, :end].float(),
        attn_mask=(age >= 0) & (age < (attention.window or end)),
        scale=attention.scale,
        enable_gqa=True,
    )
    return mixed.transpose(0, 1).flatten(1)
