"""Between a prompt's products: add one's partial sums to the residual stream, and normalise that for the next."""

import triton
import triton.language as tl
from torch import Tensor

from icot_kernels.arguments import norm_arguments
from icot_kernels.launch import Launch
from icot_kernels.operands import Norm, normalize
from icot_kernels.pieces import normalize_rows, round_to


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    last_row: tl.tensor,
    edited: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    EPS: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """residual[row, WIDTH] += bias + the sum of parts[PARTS, row], in that order; out[row] = norm(residual[row]).

    A program owns ROWS of the `count` rows. Row `length` − 1 of the residual is replaced by `edited`, or stored in
    `last_row` too, if there is such an argument.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    # Four columns to a thread in every dtype, so that no value has to move between threads.
    columns = tl.max_contiguous(tl.arange(0, PADDED), 4)[None, :] + rows * 0
    inside = (rows < count) & (columns < WIDTH)
    if bias is not None:
        offset = tl.load(bias + columns, mask=inside, other=0.0, eviction_policy="evict_last")
    if gain is not None:
        gains = tl.load(gain + columns, mask=inside, other=0.0, eviction_policy="evict_last")
    shifts = None if shift is None else tl.load(shift + columns, mask=inside, other=0.0, eviction_policy="evict_last")
    if PDL:
        tl.extra.cuda.gdc_wait()

    here = rows * WIDTH + columns
    x = tl.load(residual + here, mask=inside, other=0.0)
    if bias is not None:
        x += offset.to(tl.float32)
    for part in tl.static_range(PARTS):
        x += tl.load(parts + part * count * WIDTH + here, mask=inside, other=0.0)
    if PARTS > 0:
        tl.store(residual + here, x, mask=inside)
    if length is not None:
        is_last = inside & (rows == tl.load(length) - 1)
    if edited is not None:
        x = tl.where(is_last, tl.load(edited + columns, mask=is_last).to(tl.float32), x)
        tl.store(residual + here, x, mask=is_last)
    if last_row is not None:
        tl.store(last_row + columns, round_to(x, last_row.dtype.element_ty), mask=is_last)
    if gain is not None:
        x = normalize_rows(x, inside, gains, shifts, EPS, WIDTH)
        tl.store(out + here, round_to(x, out.dtype.element_ty), mask=inside)


def add_norm(
    residual: Tensor,
    parts: Tensor | None,
    bias: Tensor | None,
    norm: Norm | None,
    out: Tensor,
    rows: int,
    *,
    pdl: bool,
    length: Tensor | None = None,
    edited: Tensor | None = None,
) -> Launch:
    """With a norm, `out` gets every row, normalised. Without one, it gets the last of `length` rows alone."""
    count, width = residual.shape
    padded = triton.next_power_of_2(width)
    arguments = {
        "residual": residual,
        "parts": parts,
        "bias": bias,
        "out": out if norm else None,
        "last_row": None if norm or length is None else out,
        "edited": edited,
        "length": length,
        "count": count,
        **norm_arguments(norm),
        "PARTS": 0 if parts is None else len(parts),
        "WIDTH": width,
        "PADDED": padded,
        "ROWS": rows,
    }
    return Launch(add_norm_kernel, (triton.cdiv(count, rows),), arguments, min(16, max(1, padded // 256)), pdl)


def add_norm_reference(residual: Tensor, parts: Tensor, bias: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    added = residual + bias.float() + parts.sum(dim=0)
    return added, normalize(added, norm)
