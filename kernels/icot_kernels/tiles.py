"""How each operation is cut into programs.

`GpuTiles` follows rules that keep a kernel's weights in registers without spilling and leave room in an SM for its
neighbour. They have not been tuned on a card. `InterpreterTiles` uses as few programs as it can, since the
interpreter's time follows their number.
"""

import triton

from icot_kernels.arguments import padded_head_size
from icot_kernels.attend import AttendTile
from icot_kernels.attend_prompt import AttendPromptTile
from icot_kernels.matmul import MatmulTile
from icot_kernels.matvec import MatvecTile
from icot_kernels.operands import Attention, Linear

_SMS = 132  # an H100's
_WIDE_LOAD_BYTES = 16
_MAX_INTERPRETED_TILE = 2**20  # Triton's limit on the elements of one tensor


class GpuTiles:
    embed_rows = 1

    def matvec(self, linear: Linear) -> MatvecTile:
        """A thread takes one wide load from each chunk of each tile."""
        width, halves = linear.weight.shape[1], 2 if linear.gated else 1
        per_warp = 32 * _WIDE_LOAD_BYTES // linear.weight.element_size()
        # A normed input brings its gain and bias into registers too, so its rows are spread over more warps.
        most_chunks = 4 if linear.norm else 7
        row_warps = min(16, _power_of_two(triton.cdiv(width, per_warp * most_chunks)))
        chunks = triton.cdiv(width, per_warp * row_warps)
        warps = max(4, row_warps)
        rows = warps // row_warps
        # More tiles to a program mean fewer reads of x, as long as there are programs to fill the card twice.
        most = min(12 // (chunks * halves), linear.outputs // (rows * 2 * _SMS))
        return MatvecTile(rows, 4 if most >= 4 else 2 if most >= 2 else 1, per_warp * row_warps, warps)

    def matmul(self, linear: Linear, positions: int) -> MatmulTile:
        outputs = 64 if linear.outputs >= 64 * _SMS else 32 if linear.outputs >= 24 * _SMS else 16
        if linear.weight.element_size() == 4:  # no tensor cores: the operands pass through registers
            return MatmulTile(16, min(outputs, 32), 32, warps=4, stages=3)
        if linear.weight.numel() < 2**23 or positions <= 16:
            return MatmulTile(16, outputs, 128, warps=4, stages=4)
        # 64 rows would make the product a wgmma, which `machine_code.faults` refuses.
        return MatmulTile(32, 32 if linear.gated else max(outputs, 32), 64, warps=4, stages=4)

    def attend(self, attention: Attention, element_size: int) -> AttendTile:
        size = padded_head_size(attention)
        return AttendTile(min(256, 2**15 // (size * element_size)), max(16, size // 4), warps=8)

    def attend_prompt(self, attention: Attention, element_size: int) -> AttendPromptTile:
        return AttendPromptTile(16, warps=8 if padded_head_size(attention) * element_size > 256 else 4)


class InterpreterTiles(GpuTiles):
    embed_rows = 64

    def matvec(self, linear: Linear) -> MatvecTile:
        chunk = _power_of_two(linear.weight.shape[1])
        return MatvecTile(min(_power_of_two(linear.outputs), _MAX_INTERPRETED_TILE // chunk), 1, chunk, warps=1)

    def matmul(self, linear: Linear, positions: int) -> MatmulTile:
        outputs, depth = (min(1024, max(16, _power_of_two(size))) for size in (linear.outputs, linear.weight.shape[1]))
        return MatmulTile(64, outputs, depth, warps=1, stages=1)

    def attend(self, attention: Attention, element_size: int) -> AttendTile:
        return AttendTile(256, padded_head_size(attention), warps=1)

    def attend_prompt(self, attention: Attention, element_size: int) -> AttendPromptTile:
        return AttendPromptTile(64, warps=1)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
