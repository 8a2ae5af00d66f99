"""The one form in which the fast engines take any architecture."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from icot_kernels.operands import Activation, Attention, Linear
from icot_perf.models.tensors import Tensors

# By the names that transformers' configs use.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


class Block(NamedTuple):
    """x += output(attention(qkv(x))); x += down(up(x))."""

    qkv: Linear
    attention: Attention
    output: Linear
    up: Linear
    down: Linear


class Weights(NamedTuple):
    token_table: Tensor
    position_table: Tensor | None  # None where attention has RoPE
    blocks: tuple[Block, ...]
    head: Linear  # with the final norm

    def bytes_per_token(self) -> int:
        """The weight matrices that one decode step reads."""
        linears = [linear for block in self.blocks for linear in (block.qkv, block.output, block.up, block.down)]
        return sum(linear.weight.nbytes for linear in [*linears, self.head])

    def new_cache(self, capacity: int) -> list[tuple[Tensor, Tensor]]:
        """Keys and values for each block, as [kv head, position, dimension]."""
        shapes = [(block.attention.kv_heads, capacity, block.attention.head_size) for block in self.blocks]
        return [(self.token_table.new_zeros(shape), self.token_table.new_zeros(shape)) for shape in shapes]

    def embed(self, ids: Tensor | int) -> Tensor:
        if isinstance(ids, int):
            return self.token_table[ids : ids + 1]
        return self.token_table.index_select(0, ids.reshape(-1))


class Copier(NamedTuple):
    """Copies stored tensors to the device. On the meta device it reads nothing."""

    tensors: Tensors
    dtype: torch.dtype
    device: torch.device

    def __call__(self, *names: str, transposed: bool = False) -> Tensor:
        """The tensors joined along their first dimension, or one matrix transposed."""
        shapes: Sequence[tuple[int, ...]] = [self.tensors[name].shape[:: -1 if transposed else 1] for name in names]
        rows = [shape[0] for shape in shapes]
        joined = torch.empty((sum(rows), *shapes[0][1:]), dtype=self.dtype, device=self.device)
        if self.device.type != "meta":
            for name, part in zip(names, joined.split(rows), strict=True):
                source = self.tensors[name].read()
                part.copy_(source.T if transposed else source)
        return joined

    def optional(self, *names: str) -> Tensor | None:
        return self(*names) if names[0] in self.tensors else None
