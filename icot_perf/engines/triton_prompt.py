"""The launches of a pass over several positions: a prompt, or the pass that Coconut and CODI share between two."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from icot_kernels.add_norm import add_norm
from icot_kernels.launch import Launch
from icot_kernels.library_product import LibraryProduct, finish_product
from icot_kernels.matmul import matmul
from icot_kernels.operands import Linear, Norm
from icot_kernels.tiles import GpuTiles
from icot_perf.models.weights import Weights

Work = Launch | LibraryProduct
Attend = Callable[[int, Tensor, Tensor], list[Launch]]  # (block index, qkv, where its output goes)


class ManyRows:
    """Rows of padding go through the products too. No row reads another there, so what they hold does not matter."""

    def __init__(self, weights: Weights, most_rows: int, tiles: GpuTiles, pdl: bool) -> None:
        self._blocks, self._tiles, self._pdl = weights.blocks, tiles, pdl
        block, table = weights.blocks[0], weights.token_table
        width, attended = block.output.weight.shape
        # What a product reads has the model's dtype, as the tensor cores need it.
        self.residual, self._qkv = (
            table.new_zeros(most_rows, size, dtype=torch.float32) for size in (width, block.qkv.outputs)
        )
        self._normed, self._mixed, self._inner = (
            table.new_zeros(most_rows, size) for size in (width, attended, block.up.outputs)
        )
        widest = max(block.qkv.outputs, len(block.up.weight), tiles.most_splits * width)
        self._sums = table.new_zeros(most_rows * widest, dtype=torch.float32)

    def launches(
        self, rows: int, length: Tensor, last_row: Tensor, attend: Attend, edit: Callable[[int], None] | None = None
    ) -> Iterator[Work]:
        """All blocks on the first `rows` of `residual`, whose row `length` − 1 ends in `last_row`.

        Run each before taking the next: `edit` is called in its place, when the stream is whole before a block.
        """
        residual, qkv, normed, mixed, inner = (
            buffer[:rows] for buffer in (self.residual, self._qkv, self._normed, self._mixed, self._inner)
        )
        owed: tuple[Tensor | None, Tensor | None] = None, None  # the parts and the bias of the latest product

        def add(norm: Norm | None, out: Tensor = normed, length: Tensor | None = None) -> Launch:
            return add_norm(residual, *owed, norm, out, self._tiles.rows, pdl=self._pdl, length=length)

        for index, block in enumerate(self._blocks):
            if edit is not None:
                yield from [add(None)] * (index > 0)
                owed = None, None
                edit(index)
            yield add(block.qkv.norm)
            yield from self._whole(normed, block.qkv, qkv)
            yield from attend(index, qkv, mixed)
            product, parts = self._in_parts(mixed, block.output)
            yield product
            owed = parts, block.output.bias
            yield add(block.up.norm)
            yield from self._whole(normed, block.up, inner)
            product, parts = self._in_parts(inner, block.down)
            yield product
            owed = parts, block.down.bias
        yield add(None, last_row, length)

    def _whole(self, x: Tensor, linear: Linear, out: Tensor) -> list[Work]:
        tile = self._tiles.matmul(linear, len(x))
        if not tile.library:
            return [matmul(x, linear, out, tile._replace(splits=1), pdl=self._pdl)]
        if linear.bias is None and linear.activation == "none":
            return [LibraryProduct(x, linear.weight, out)]
        product = self._scratch(len(x), len(linear.weight))
        return [LibraryProduct(x, linear.weight, product), finish_product(product, linear, out, pdl=self._pdl)]

    def _in_parts(self, x: Tensor, linear: Linear) -> tuple[Work, Tensor]:
        """The product without its bias, and the partial sums that it leaves."""
        tile = self._tiles.matmul(linear, len(x))
        parts = self._scratch(tile.parts(linear), len(x), linear.outputs)
        if tile.library:
            return LibraryProduct(x, linear.weight, parts[0]), parts
        return matmul(x, linear._replace(bias=None), parts, tile, pdl=self._pdl), parts

    def _scratch(self, *shape: int) -> Tensor:
        return self._sums[: math.prod(shape)].view(shape)
