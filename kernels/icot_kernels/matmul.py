"""A `Linear`, without its norm, on all of a prompt's positions."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import linear_arguments
from icot_kernels.launch import Launch, by_role
from icot_kernels.operands import Linear, finish
from icot_kernels.pieces import INTERPRETED, activate, dot, round_to


class MatmulTile(NamedTuple):
    positions: int
    outputs: int  # at most 32: from 64 on the product would be a wgmma, which the tests' emulator cannot run
    depth: int
    splits: int  # at most this many programs share a row of the weights, each leaving a partial sum
    warps: int
    stages: int
    library: bool = False  # leave the product to cuBLAS, and ignore the other fields
    prefetch: bool = True

    def span(self, linear: Linear) -> int:
        """The columns of the weights that one program walks."""
        return -(-linear.weight.shape[1] // (self.splits * self.depth)) * self.depth

    def parts(self, linear: Linear) -> int:
        """How many partial sums an output is left in."""
        return 1 if self.library else -(-linear.weight.shape[1] // self.span(linear))


@triton.jit
def _prefetch(starts: tl.tensor, first: tl.tensor, K: tl.constexpr, LINES: tl.constexpr) -> None:
    """Ask the L2 cache for LINES lines of 128 bytes of each row, from column `first` on."""
    columns = first + tl.arange(0, LINES)[None, :] * (1024 // starts.dtype.element_ty.primitive_bitwidth)
    lines = starts + tl.minimum(columns, K - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit(repr=by_role("matmul"))
def matmul_kernel(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    POSITIONS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    LINES: tl.constexpr,
    ROLE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[part, row, N] = activation(weight[N, part's SPAN of K] · x[row, the same] + bias), for `count` rows.

    A program owns POSITIONS × OUTPUTS of one part.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    rows = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    part = tl.program_id(2)
    clamped = tl.minimum(outputs, N - 1)
    starts = weight + clamped.to(tl.int64) * K
    if PDL:
        if LINES > 0 and not INTERPRETED:
            _prefetch(starts, part * SPAN, K, LINES)
        tl.extra.cuda.gdc_wait()
    if bias is not None:
        offset = tl.load(bias + clamped).to(tl.float32)
        if GATED:
            up_offset = tl.load(bias + N + clamped).to(tl.float32)
    y = tl.zeros((OUTPUTS, POSITIONS), tl.float32)
    up = tl.zeros((OUTPUTS, POSITIONS), tl.float32)
    for first in range(0, SPAN, DEPTH):
        depth = part * SPAN + first + tl.arange(0, DEPTH)
        inside = depth < K
        inputs = tl.load(x + rows * K + depth[:, None], mask=(rows < count) & inside[:, None], other=0.0)
        y = dot(tl.load(starts + depth[None, :], mask=inside[None, :], other=0.0), inputs, y)
        if GATED:
            up = dot(tl.load(starts + N * K + depth[None, :], mask=inside[None, :], other=0.0), inputs, up)
    if bias is not None:
        y += offset
        if GATED:
            up += up_offset
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up
    y = round_to(y, out.dtype.element_ty)
    tl.store(out + (part * count + rows) * N + outputs, y, mask=(rows < count) & (outputs < N))


def matmul(x: Tensor, linear: Linear, out: Tensor, tile: MatmulTile, *, pdl: bool, role: str = "kernel") -> Launch:
    """x has the weights' dtype. Only a `Linear` without a bias and an activation can be split into parts."""
    lines = min(tile.span(linear) * x.element_size() // 128, 32)
    arguments = {
        "x": x,
        "out": out,
        "count": len(x),
        **linear_arguments(linear),
        "POSITIONS": tile.positions,
        "OUTPUTS": tile.outputs,
        "DEPTH": tile.depth,
        "SPAN": tile.span(linear),
        "LINES": triton.next_power_of_2(lines) if tile.prefetch else 0,
        "ROLE": role,
    }
    grid = (triton.cdiv(len(x), tile.positions), triton.cdiv(linear.outputs, tile.outputs), tile.parts(linear))
    return Launch(matmul_kernel, grid, arguments, tile.warps, pdl, tile.stages)


def matmul_reference(x: Tensor, linear: Linear) -> Tensor:
    return finish(x.float() @ linear.weight.float().T, linear)
