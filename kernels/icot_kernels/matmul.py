"""A `Linear` on all of a prompt's positions."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import linear_arguments
from icot_kernels.launch import Launch
from icot_kernels.operands import Linear, finish, normalize
from icot_kernels.pieces import activate, dot, round_to


class MatmulTile(NamedTuple):
    positions: int
    outputs: int
    depth: int
    warps: int
    stages: int


@triton.jit
def _moments(
    starts: tl.tensor, valid: tl.tensor, CENTER: tl.constexpr, EPS: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's mean (0 unless CENTER) and the reciprocal of its deviation from that, both as [row, 1]."""
    depth = tl.arange(0, DEPTH)[None, :]
    total = tl.zeros((starts.shape[0], DEPTH), tl.float32)
    if CENTER:
        for first in range(0, K, DEPTH):
            total += tl.load(starts + first + depth, mask=valid & (first + depth < K), other=0.0)
    mean = tl.sum(total, axis=1, keep_dims=True) / K
    squares = tl.zeros((starts.shape[0], DEPTH), tl.float32)
    for first in range(0, K, DEPTH):
        mask = valid & (first + depth < K)
        x = tl.where(mask, tl.load(starts + first + depth, mask=mask) - mean, 0.0)
        squares += x * x
    return mean, tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / K + EPS)


@triton.jit
def matmul_kernel(
    x: tl.tensor,
    out: tl.tensor,
    last_row: tl.tensor,
    length: tl.tensor,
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
    POSITIONS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[row, N] = (or +=) activation(weight[N, K] · norm(x[row, K]) + bias), for rows below `length`.

    A program owns POSITIONS × OUTPUTS of out. Neighbouring programs read the same weights, so those leave memory once.
    With `last_row`, row length − 1 is stored there too.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    count = tl.load(length)
    rows = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    clamped = tl.minimum(outputs, N - 1)
    if gain is not None:
        mean, scale = _moments(x + rows * K, rows < count, shift is not None, EPS, K, DEPTH)
    y = tl.zeros((POSITIONS, OUTPUTS), tl.float32)
    up = tl.zeros((POSITIONS, OUTPUTS), tl.float32)
    for first in range(0, K, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        inside = depth < K
        a = tl.load(x + rows * K + depth[None, :], mask=(rows < count) & inside[None, :], other=0.0)
        if gain is not None:
            a = (a - mean) * scale * tl.load(gain + depth, mask=inside, other=0.0).to(tl.float32)[None, :]
        if shift is not None:
            a += tl.load(shift + depth, mask=inside, other=0.0).to(tl.float32)[None, :]
        rounded = round_to(a, weight.dtype.element_ty)  # the tensor cores take both operands in the model's dtype
        tile = weight + clamped.to(tl.int64) * K + depth[:, None]
        y = dot(rounded, tl.load(tile, mask=inside[:, None], other=0.0), y)
        if GATED:
            up = dot(rounded, tl.load(tile + N * K, mask=inside[:, None], other=0.0), up)
    if bias is not None:
        y += tl.load(bias + clamped).to(tl.float32)
        if GATED:
            up += tl.load(bias + N + clamped).to(tl.float32)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up
    mask = (rows < count) & (outputs < N)
    if ACCUMULATE:
        y += tl.load(out + rows * N + outputs, mask=mask)
    tl.store(out + rows * N + outputs, y, mask=mask)
    if last_row is not None:
        tl.store(last_row + rows * 0 + outputs, y, mask=mask & (rows == count - 1))


def matmul(
    x: Tensor,
    linear: Linear,
    out: Tensor,
    length: Tensor,
    tile: MatmulTile,
    *,
    pdl: bool,
    accumulate: bool = False,
    last_row: Tensor | None = None,
) -> Launch:
    arguments = {
        "x": x,
        "out": out,
        "last_row": last_row,
        "length": length,
        **linear_arguments(linear),
        "ACCUMULATE": accumulate,
        "POSITIONS": tile.positions,
        "OUTPUTS": tile.outputs,
        "DEPTH": tile.depth,
    }
    grid = (triton.cdiv(len(x), tile.positions), triton.cdiv(linear.outputs, tile.outputs))
    return Launch(matmul_kernel, grid, arguments, tile.warps, pdl, tile.stages)


def matmul_reference(x: Tensor, linear: Linear) -> Tensor:
    rounded = normalize(x, linear.norm).to(linear.weight.dtype)
    return finish(rounded.float() @ linear.weight.float().T, linear)
