"""The start of a hidden pass: make its input rows the residual stream, and move the position past them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import norm_arguments
from icot_kernels.launch import Launch
from icot_kernels.operands import Norm, normalize
from icot_kernels.pieces import normalize_rows, round_to

_TILE_VALUES = 8192


@triton.jit
def feed_kernel(
    x: tl.tensor,
    token: tl.tensor,
    position_table: tl.tensor,
    residual: tl.tensor,
    state: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    EPS: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """residual[row, WIDTH] = norm(x[row]) + position_table[position + 1 + row], for COUNT rows.

    `state` points at the position, which moves on by the number of rows. Without x, the residual is its own input. A
    `token`'s embedding is one more row, with no norm. One program does it all, ROWS rows at a time.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    start = tl.load(state) + 1
    tl.debug_barrier()  # every warp has read the position before one thread changes it
    tl.store(state, start + (COUNT - 1 if token is None else COUNT))
    columns = tl.arange(0, PADDED)[None, :]
    for first in range(0, COUNT, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        inside, here = (rows < COUNT) & (columns < WIDTH), rows * WIDTH + columns
        fed = tl.load((residual if x is None else x) + here, mask=inside, other=0.0).to(tl.float32)
        if gain is not None:
            gains = tl.load(gain + columns, mask=columns < WIDTH, other=0.0)
            shifts = None if shift is None else tl.load(shift + columns, mask=columns < WIDTH, other=0.0)
            fed = round_to(normalize_rows(fed, inside, gains, shifts, EPS, WIDTH), gain.dtype.element_ty).to(tl.float32)
        if position_table is not None:
            fed += tl.load(position_table + start * WIDTH + here, mask=inside).to(tl.float32)
        if x is None:
            tl.debug_barrier()  # warps may hold copies of a row, and each must have read its own
        tl.store(residual + here, fed, mask=inside)
    if token is not None:
        last = tl.load(token + columns, mask=columns < WIDTH).to(tl.float32)
        if position_table is not None:
            last += tl.load(position_table + (start + COUNT) * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
        tl.store(residual + COUNT * WIDTH + columns, last, mask=columns < WIDTH)


def feed(
    x: Tensor,
    norm: Norm | None,
    token: Tensor | None,
    position_table: Tensor | None,
    residual: Tensor,
    position: Tensor,
    *,
    pdl: bool,
) -> Launch:
    """x is [rows, width], and may be the residual itself. Normed rows are rounded to the norm's dtype."""
    count, width = x.shape
    if residual.shape != (count + (token is not None), width) or not x.is_contiguous():
        raise ValueError(f"rows of {list(x.shape)} do not fit a residual stream of {list(residual.shape)}")
    padded = triton.next_power_of_2(width)
    rows = min(triton.next_power_of_2(count), max(1, _TILE_VALUES // padded))
    arguments = {
        "x": None if x is residual else x,
        "token": token,
        "position_table": position_table,
        "residual": residual,
        "state": position,
        **norm_arguments(norm),
        "COUNT": count,
        "WIDTH": width,
        "PADDED": padded,
        "ROWS": rows,
    }
    return Launch(feed_kernel, (1,), arguments, min(16, max(1, rows * padded // 256)), pdl)


def feed_reference(
    x: Tensor, norm: Norm | None, token: Tensor | None, position_table: Tensor | None, position: int
) -> Tensor:
    """The residual stream, where `position` is that of the row before it."""
    rows = x.float() if norm is None else normalize(x.float(), norm).to(norm.gain.dtype).float()
    rows = rows if token is None else torch.cat([rows, token.float()])
    return rows if position_table is None else rows + position_table[position + 1 :][: len(rows)].float()
