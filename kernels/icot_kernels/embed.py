"""The start of a call: embed the prompt and reset the decoder's state."""

import triton
import triton.language as tl
from torch import Tensor

from icot_kernels import protocol
from icot_kernels.launch import Launch

POSITION, STATE_SIZE = tl.constexpr(protocol.POSITION), tl.constexpr(protocol.STATE_SIZE)


@triton.jit
def embed_kernel(
    ids: tl.tensor,
    length: tl.tensor,
    token_table: tl.tensor,
    position_table: tl.tensor,
    residual: tl.tensor,
    state: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """residual[row, WIDTH] = token_table[ids[row]] + position_table[row], for rows below `length`.

    A program owns ROWS rows. The first also sets the position to the prompt's last, and the rest of the state to 0.
    """
    count = tl.load(length)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    mask = (rows < count) & (columns < WIDTH)
    tokens = tl.load(ids + rows, mask=rows < count, other=0)
    x = tl.load(token_table + tokens.to(tl.int64) * WIDTH + columns, mask=mask).to(tl.float32)
    if position_table is not None:
        x += tl.load(position_table + rows * WIDTH + columns, mask=mask).to(tl.float32)
    tl.store(residual + rows * WIDTH + columns, x, mask=mask)
    if tl.program_id(0) == 0:
        fields = tl.arange(0, STATE_SIZE)
        tl.store(state + fields, tl.where(fields == POSITION, count - 1, 0))


def embed(
    ids: Tensor,
    length: Tensor,
    token_table: Tensor,
    position_table: Tensor | None,
    residual: Tensor,
    state: Tensor,
    rows: int,
) -> Launch:
    """Never launched under PDL: what comes before it is a copy from the host, which it must not overlap."""
    width = token_table.shape[1]
    arguments = {
        "ids": ids,
        "length": length,
        "token_table": token_table,
        "position_table": position_table,
        "residual": residual,
        "state": state,
        "WIDTH": width,
        "PADDED": triton.next_power_of_2(width),
        "ROWS": rows,
    }
    return Launch(embed_kernel, (triton.cdiv(len(ids), rows),), arguments, warps=4, pdl=False)


def embed_reference(ids: Tensor, token_table: Tensor, position_table: Tensor | None) -> Tensor:
    x = token_table[ids].float()
    return x if position_table is None else x + position_table[: len(ids)].float()
