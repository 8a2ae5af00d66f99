"""A `Linear` on one position: every projection of a decode step, and the head."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.argmax import pack_key
from icot_kernels.arguments import linear_arguments, norm_arguments
from icot_kernels.launch import Launch, by_role
from icot_kernels.operands import Linear, finish, normalize
from icot_kernels.pieces import INTERPRETED, activate


class MatvecTile(NamedTuple):
    """A program owns `stack` tiles of `rows` rows, which share its copy of x, and holds each as chunks of columns."""

    rows: int
    stack: int  # 1, 2 or 4
    chunk: int
    warps: int
    late_trigger: bool = False  # under PDL, let the next kernel start only once all before this one are complete
    eviction: str = "evict_first"  # the weights' cache hint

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
def _products(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a × b in float32, summed over the chunks. Each thread still holds its own columns."""
    total = a[0].to(tl.float32) * b[0]
    for index in tl.static_range(1, len(a)):
        total += a[index].to(tl.float32) * b[index]
    return total


@triton.jit
def _join_halves(parts: tl.tuple) -> tl.tuple:
    joined: tl.tuple = ()
    for index in tl.static_range(len(parts) // 2):
        joined += (tl.join(parts[index], parts[index + len(parts) // 2]),)
    return joined


@triton.jit
def _row_sums(parts: tl.tuple) -> tl.tensor:
    """[row, part] from 1, 2, 4 or 8 parts of [row, CHUNK].

    They are joined first: a reduction across warps costs the same barriers for all of them as for one.
    """
    COUNT: tl.constexpr = len(parts)
    for _ in tl.static_range((COUNT > 1) + (COUNT > 2) + (COUNT > 4)):
        parts = _join_halves(parts)
    return tl.reshape(tl.sum(parts[0], axis=1), (parts[0].shape[0], COUNT))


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
    scale = tl.rsqrt(tl.sum(_products(xs, xs), axis=1) / K + EPS)[:, None]
    normed: tl.tuple = ()
    for index in tl.static_range(len(xs)):
        x = xs[index] * scale * gains[index].to(tl.float32)
        if len(shifts) > 0:
            x += shifts[index].to(tl.float32)
        normed += (x,)
    return normed


@triton.jit(repr=by_role("matvec"))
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
    EVICTION: tl.constexpr,
    ROLE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[N] = (or +=) activation(weight[N, K] · norm(x[K]) + bias).

    A program owns STACK × ROWS outputs, and has all their weights in registers before it waits for x.
    With `best`, it also stores the argmax key of its outputs, BANNED left out, in best[program].
    """
    if PDL and not LATE_TRIGGER:
        tl.extra.cuda.gdc_launch_dependents()
    HALVES: tl.constexpr = 2 if GATED else 1
    first_rows = tl.program_id(0) * (STACK * ROWS) + tl.arange(0, ROWS)[:, None] * STACK
    outputs = first_rows + tl.arange(0, STACK)[None, :]
    tiles: tl.tuple = ()
    for index in tl.static_range(STACK * HALVES):
        # Rows past the end read the last row again, which spares the wide loads a mask.
        rows = tl.minimum(first_rows + index // HALVES, N - 1) + index % HALVES * N
        tiles += (_load_chunks(weight + rows.to(tl.int64) * K, K, CHUNK, EVICTION),)
    biases: tl.tuple = ()
    for half in tl.static_range(0 if bias is None else HALVES):
        biases += (tl.load(bias + half * N + outputs, mask=outputs < N, eviction_policy="evict_first"),)
    # Vectors are loaded in the tile's shape, so that no value has to move between threads.
    spread = tl.zeros((ROWS, 1), tl.int32)
    gains = () if gain is None else _load_chunks(gain + spread, K, CHUNK, "evict_last")
    shifts = () if shift is None else _load_chunks(shift + spread, K, CHUNK, "evict_last")
    # Without PDL the wait does nothing, but it keeps ptxas from moving the weights' loads behind the norm.
    if PDL or (not INTERPRETED and tl.target_info.cuda_capability_geq(9, 0)):
        tl.extra.cuda.gdc_wait()
    if PDL and LATE_TRIGGER:
        tl.extra.cuda.gdc_launch_dependents()

    xs = _load_chunks(x + spread, K, CHUNK, "")
    if ACCUMULATE:
        before = tl.load(out + outputs, mask=outputs < N)
    if shift is not None:
        xs = _center(xs, K, CHUNK)
    if gain is not None:
        xs = _normalize(xs, gains, shifts, K, EPS)
    parts: tl.tuple = ()
    for index in tl.static_range(STACK * HALVES):
        parts += (_products(tiles[index], xs),)
    y = _row_sums(parts)
    if GATED:
        y, up = tl.split(tl.reshape(y, (ROWS, STACK, 2)))
    if bias is not None:
        y += biases[0].to(tl.float32)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up if bias is None else up + biases[1].to(tl.float32)
    if ACCUMULATE:
        y += before
    tl.store(out + outputs, y, mask=outputs < N)
    if best is not None:
        keys = tl.where((outputs < N) & (outputs != BANNED), pack_key(y, outputs), -(2**63))
        tl.store(best + tl.program_id(0), tl.max(keys))


def matvec(
    x: Tensor,
    linear: Linear,
    out: Tensor,
    tile: MatvecTile,
    *,
    pdl: bool,
    role: str = "kernel",
    accumulate: bool = False,
    best: Tensor | None = None,
    banned_id: int | None = None,
) -> Launch:
    arguments = {
        "x": x,
        "out": out,
        "best": best,
        **linear_arguments(linear),
        **norm_arguments(linear.norm),
        "ACCUMULATE": accumulate,
        "BANNED": -1 if banned_id is None else banned_id,
        "ROWS": tile.rows,
        "STACK": tile.stack,
        "CHUNK": tile.chunk,
        "LATE_TRIGGER": tile.late_trigger,
        "EVICTION": tile.eviction,
        "ROLE": role,
    }
    return Launch(matvec_kernel, (tile.programs(linear),), arguments, tile.warps, pdl)


def matvec_reference(x: Tensor, linear: Linear) -> Tensor:
    return finish(torch.mv(linear.weight.float(), normalize(x, linear.norm)), linear)
