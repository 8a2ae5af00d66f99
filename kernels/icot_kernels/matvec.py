"""A `Linear` on one position: every projection of a decode step, and the head."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.argmax import pack_key
from icot_kernels.arguments import linear_arguments
from icot_kernels.launch import Launch
from icot_kernels.operands import Linear, finish, normalize
from icot_kernels.pieces import activate


class MatvecTile(NamedTuple):
    """A program owns `stack` tiles of `rows` rows, which share its copy of x, and holds each as chunks of columns."""

    rows: int
    stack: int
    chunk: int
    warps: int

    def programs(self, linear: Linear) -> int:
        return -(-linear.outputs // (self.rows * self.stack))


@triton.jit
def _load_chunks(starts: tl.tensor, K: tl.constexpr, CHUNK: tl.constexpr, HINT: tl.constexpr) -> tl.tuple:
    """K values from each of `starts` [row, 1], as a tuple of [row, CHUNK]. Only a last, partial chunk is masked."""
    chunks: tl.tuple = ()
    for first in tl.static_range(0, K, CHUNK):
        columns = first + tl.arange(0, CHUNK)[None, :]
        if first + CHUNK <= K:
            chunks += (tl.load(starts + columns, eviction_policy=HINT),)
        else:
            chunks += (tl.load(starts + columns, mask=columns < K, other=0.0, eviction_policy=HINT),)
    return chunks


@triton.jit
def _inner(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Each row's inner product, in float32, with one reduction across threads for all chunks."""
    total = a[0].to(tl.float32) * b[0]
    for index in tl.static_range(1, len(a)):
        total += a[index].to(tl.float32) * b[index]
    return tl.sum(total, axis=1)


@triton.jit
def _center(xs: tl.tuple, K: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    total = xs[0]
    for index in tl.static_range(1, len(xs)):
        total += xs[index]
    mean = tl.sum(total, axis=1)[:, None] / K
    centered: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        centered += (tl.where(index * CHUNK + tl.arange(0, CHUNK)[None, :] < K, xs[index] - mean, 0.0),)
    return centered


@triton.jit
def _normalize(xs: tl.tuple, gains: tl.tuple, shifts: tl.tuple, K: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    scale = tl.rsqrt(_inner(xs, xs) / K + EPS)[:, None]
    normed: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        x = xs[index] * scale * gains[index].to(tl.float32)
        if len(shifts) > 0:
            x += shifts[index].to(tl.float32)
        normed += (x,)
    return normed


@triton.jit
def matvec_kernel(
    x: tl.tensor,
    out: tl.tensor,
    best: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    EPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BANNED: tl.constexpr,
    ROWS: tl.constexpr,
    STACK: tl.constexpr,
    CHUNK: tl.constexpr,
    LATE_TRIGGER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[N] = (or +=) activation(weight[N, K] · norm(x[K]) + bias).

    A program owns STACK × ROWS outputs, and has all their weights in registers before it waits for x.
    With `best`, it also stores the argmax key of its outputs, BANNED left out, in best[program].
    """
    if PDL and not LATE_TRIGGER:
        tl.extra.cuda.gdc_launch_dependents()
    HALVES: tl.constexpr = 2 if GATED else 1
    first_rows = tl.program_id(0) * (STACK * ROWS) + tl.arange(0, ROWS)
    tiles: tl.tuple = ()
    biases: tl.tuple = ()
    for index in tl.static_range(STACK * HALVES):
        # Rows past the end read the last row again, which spares the wide loads a mask.
        rows = tl.minimum(first_rows + index // HALVES * ROWS, N - 1) + index % HALVES * N
        tiles += (_load_chunks(weight + rows.to(tl.int64)[:, None] * K, K, CHUNK, "evict_first"),)
        if bias is not None:
            biases += (tl.load(bias + rows, eviction_policy="evict_first"),)
    # Vectors are loaded in the tile's shape, so that no value has to move between threads.
    spread = tl.zeros((ROWS, 1), tl.int32)
    gains = () if gain is None else _load_chunks(gain + spread, K, CHUNK, "evict_last")
    shifts = () if shift is None else _load_chunks(shift + spread, K, CHUNK, "evict_last")
    if PDL:
        tl.extra.cuda.gdc_wait()
        if LATE_TRIGGER:
            tl.extra.cuda.gdc_launch_dependents()

    xs = _load_chunks(x + spread, K, CHUNK, "")
    if shift is not None:
        xs = _center(xs, K, CHUNK)
    if gain is not None:
        xs = _normalize(xs, gains, shifts, K, EPS)
    ys: tl.tuple = ()
    for index in tl.static_range(STACK * HALVES):
        y = _inner(tiles[index], xs)
        if bias is not None:
            y += biases[index].to(tl.float32)
        ys += (y,)
    key = tl.full((ROWS,), -(2**63), tl.int64)
    for index in tl.static_range(STACK):
        rows = first_rows + index * ROWS
        y = activate(ys[index * HALVES], ACTIVATION)
        if GATED:
            y *= ys[index * HALVES + 1]
        if ACCUMULATE:
            y += tl.load(out + rows, mask=rows < N)
        tl.store(out + rows, y, mask=rows < N)
        if best is not None:
            key = tl.where((rows < N) & (rows != BANNED), tl.maximum(key, pack_key(y, rows)), key)
    if best is not None:
        tl.store(best + tl.program_id(0), tl.max(key, axis=0))


def matvec(
    x: Tensor,
    linear: Linear,
    out: Tensor,
    tile: MatvecTile,
    *,
    pdl: bool,
    accumulate: bool = False,
    late_trigger: bool = False,
    best: Tensor | None = None,
    banned_id: int | None = None,
) -> Launch:
    """`late_trigger` holds the next kernel back until all before this one are complete, so that it may read theirs."""
    arguments = {
        "x": x,
        "out": out,
        "best": best,
        **linear_arguments(linear),
        "ACCUMULATE": accumulate,
        "BANNED": -1 if banned_id is None else banned_id,
        "ROWS": tile.rows,
        "STACK": tile.stack,
        "CHUNK": tile.chunk,
        "LATE_TRIGGER": late_trigger,
    }
    return Launch(matvec_kernel, (tile.programs(linear),), arguments, tile.warps, pdl)


def matvec_reference(x: Tensor, linear: Linear) -> Tensor:
    return finish(torch.mv(linear.weight.float(), normalize(x, linear.norm)), linear)
