"""Attention of a prompt over itself, with its QK norm, RoPE and cache writes. Its reference is `attend_reference`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import attention_arguments
from icot_kernels.launch import Launch
from icot_kernels.operands import Attention
from icot_kernels.pieces import dot, load_head, round_to


class AttendPromptTile(NamedTuple):
    positions: int
    warps: int


@triton.jit
def attend_prompt_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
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
    PDL: tl.constexpr,
) -> None:
    """out[row, head] = softmax(SCALE × q[row] · k[..row]) · v[..row], for rows below `length`.

    A program owns POSITIONS rows of one head. It takes every key from qkv, so no program depends on another, and the
    first head of each group writes its own rows to the caches.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    DTYPE: tl.constexpr = keys.dtype.element_ty
    head, own = tl.program_id(0), tl.program_id(1) * POSITIONS
    kv_head = head // (HEADS // KV_HEADS)
    count = tl.load(length)
    dims = tl.arange(0, PADDED)[None, :]
    rows = own + tl.arange(0, POSITIONS)[:, None]
    starts = qkv + rows * STRIDE + head * SIZE
    queries = round_to(load_head(starts, rows, rows < count, query_gain, cos, sin, EPS, ROTATED, SIZE, PADDED), DTYPE)

    top = tl.full((POSITIONS, 1), -1e30, tl.float32)  # finite, since a block can hold no key that a row may see
    total = tl.zeros((POSITIONS, 1), tl.float32)
    mixed = tl.zeros((POSITIONS, PADDED), tl.float32)
    first = tl.maximum(own - WINDOW + 1, 0) // POSITIONS * POSITIONS if WINDOW else own * 0
    while first <= own:
        seen = first + tl.arange(0, POSITIONS)[:, None]
        inside = (seen < count) & (dims < SIZE)
        starts = qkv + seen * STRIDE + (HEADS + kv_head) * SIZE
        k = round_to(load_head(starts, seen, seen < count, key_gain, cos, sin, EPS, ROTATED, SIZE, PADDED), DTYPE)
        v = round_to(tl.load(starts + KV_HEADS * SIZE + dims, mask=inside, other=0.0), DTYPE)
        writes = inside & (seen >= tl.where(head % (HEADS // KV_HEADS) == 0, own, count))
        tl.store(keys + (kv_head * capacity + seen) * SIZE + dims, k, mask=writes)
        tl.store(values + (kv_head * capacity + seen) * SIZE + dims, v, mask=writes)

        age = rows - (first + tl.arange(0, POSITIONS)[None, :])
        visible = (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
        scores = SCALE * dot(queries, tl.trans(k), tl.zeros((POSITIONS, POSITIONS), tl.float32))
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1, keep_dims=True))
        weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, axis=1, keep_dims=True)
        mixed = dot(round_to(weights, DTYPE), v, mixed * decay)
        top = new_top
        first += POSITIONS
    mixed = round_to(mixed / total, DTYPE)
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
) -> Launch:
    arguments = {
        "qkv": qkv,
        "out": out,
        "length": length,
        **attention_arguments(attention, keys, values),
        "POSITIONS": tile.positions,
    }
    grid = (attention.heads, triton.cdiv(len(qkv), tile.positions))
    return Launch(attend_prompt_kernel, grid, arguments, tile.warps, pdl)
