"""A transformer's blocks and its head on a CPU, through cpu_blocks.cpp. Importing this needs no Triton."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_void_p
from typing import Any, get_args

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast  # names a call in a trace, at next to no cost outside one

from icot_kernels.operands import Activation, Attention, Linear, Norm, finish, normalize, split_heads

Parts = tuple[Linear, Attention, Linear, Linear, Linear]  # a block's qkv, attention, output, up and down
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_POSITIONS, _SPARE_ROWS, _BUFFERS = 64, 16, 6  # as the C++ has them


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Norm = _structure(gain=c_void_p, shift=c_void_p, eps=c_float)
_Linear = _structure(
    weight=c_void_p,
    bias=c_void_p,
    norm=_Norm,
    **dict.fromkeys(("rows", "inputs", "dtype", "activation", "gated"), c_int32),
)
_Block = _structure(
    **dict.fromkeys(("qkv", "output", "up", "down"), _Linear),
    **dict.fromkeys(("query_norm", "key_norm"), _Norm),
    **dict.fromkeys(("cos", "sin", "keys", "values"), c_void_p),
    **dict.fromkeys(("heads", "kv_heads", "size", "rotated", "window", "capacity"), c_int32),
    scale=c_float,
)


class CpuBlocks:
    """It owns the KV cache, which is float32 like everything else but the weight matrices."""

    def __init__(
        self, library: ctypes.CDLL, blocks: Sequence[Parts], head: Linear, capacity: int, threads: int
    ) -> None:
        self._library, self._capacity, self._threads = library, capacity, threads
        self._kept: list[Tensor] = []  # all that the C++ has a pointer to
        self.cache_bytes = 0
        self._blocks = (_Block * len(blocks))(*map(self._block, blocks))
        self._head, self._head_shape = self._linear(head), head.weight.shape
        widest = max(size for part in blocks[0] if isinstance(part, Linear) for size in part.weight.shape)
        buffers = torch.zeros(_BUFFERS, (widest + _SPARE_ROWS) * _MOST_POSITIONS)
        self._scratch = (c_void_p * _BUFFERS)(*map(self._floats, buffers))

    def run(self, x: Tensor, position: int, blocks: range | None = None) -> None:
        """Updates x, [rows, width] from `position` on. Through all blocks, only its last row is kept up to date."""
        if not 0 <= position <= self._capacity - len(x) or not len(x):
            raise ValueError(f"{len(x)} rows from position {position} do not fit a cache of {self._capacity}")
        first, count = (0, len(self._blocks)) if blocks is None else (blocks.start, len(blocks))
        arguments = self._input(x), len(x), position, blocks is None, self._scratch, self._threads
        with _RecordFunctionFast("icot::blocks"):
            self._library.run_blocks(ctypes.byref(self._blocks[first]), count, *arguments)

    def head(self, x: Tensor, logits: Tensor) -> None:
        """For the one row of x."""
        outputs = self._input(logits, self._head_shape[0])
        with _RecordFunctionFast("icot::head"):
            self._library.run_head(ctypes.byref(self._head), self._input(x), outputs, self._scratch, self._threads)

    def _input(self, tensor: Tensor, width: int | None = None) -> c_void_p:
        is_usable = tensor.dtype == torch.float32 and tensor.is_cpu and tensor.is_contiguous()
        if not is_usable or tensor.shape[-1] != (width or self._head_shape[1]):
            raise ValueError(f"a tensor of {list(tensor.shape)} in {tensor.dtype} is not what the kernels take")
        return c_void_p(tensor.data_ptr())

    def _block(self, parts: Parts) -> Any:
        qkv, attention, *rest = parts
        if attention.cos is not None and len(attention.cos) < self._capacity:
            raise ValueError(f"RoPE's tables of {len(attention.cos)} positions do not fit a cache of {self._capacity}")
        keys, values = torch.empty(2, attention.kv_heads, self._capacity, attention.head_size)
        self.cache_bytes += keys.nbytes + values.nbytes
        rotated = 0 if attention.cos is None else attention.cos.shape[1]
        return _Block(
            *map(self._linear, (qkv, *rest)),
            *map(self._norm, (attention.query_norm, attention.key_norm)),
            *map(self._floats, (attention.cos, attention.sin, keys, values)),
            *(attention.heads, attention.kv_heads, attention.head_size, rotated, attention.window, self._capacity),
            attention.scale,
        )

    def _linear(self, linear: Any) -> Any:
        self._kept.append(weight := linear.weight.contiguous())
        kinds = _DTYPES.index(weight.dtype), get_args(Activation).index(linear.activation), linear.gated
        return _Linear(weight.data_ptr(), self._floats(linear.bias), self._norm(linear.norm), *weight.shape, *kinds)

    def _norm(self, norm: Norm | None) -> Any:
        return _Norm() if norm is None else _Norm(self._floats(norm.gain), self._floats(norm.bias), norm.eps)

    def _floats(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept.append(tensor.float().contiguous())
        return self._kept[-1].data_ptr()


def product(library: ctypes.CDLL, weight: Tensor, x: Tensor) -> Tensor:
    """weight @ x in float32, read as a decode step reads its weights."""
    weight, x, y = weight.float().contiguous(), x.float().contiguous().view(weight.shape[1]), torch.empty(len(weight))
    library.run_product(*(c_void_p(each.data_ptr()) for each in (weight, x, y)), *weight.shape, torch.get_num_threads())
    return y


def blocks_reference(x: Tensor, blocks: Sequence[Parts]) -> Tensor:
    """A whole text from position 0, with no cache."""
    positions = torch.arange(len(x))
    age = positions[:, None] - positions

    def project(x: Tensor, linear: Linear) -> Tensor:
        return finish(normalize(x, linear.norm) @ linear.weight.float().T, linear)

    for qkv, attention, output, up, down in blocks:
        seen = (age >= 0) & (age < (attention.window or len(x)))
        heads = split_heads(project(x, qkv), positions, attention)
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, seen, scale=attention.scale, enable_gqa=True)
        x = x + project(mixed.transpose(0, 1).flatten(1), output)
        x = x + project(project(x, up), down)
    return x
