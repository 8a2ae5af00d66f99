"""The weights that an operation takes, grouped as it uses them. Importing this needs no Triton."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Activation = Literal["none", "gelu", "gelu_tanh", "relu", "silu"]


class Norm(NamedTuple):
    """LayerNorm if it has a bias, else RMSNorm."""

    gain: Tensor
    bias: Tensor | None
    eps: float


class Linear(NamedTuple):
    """activation(weight · norm(x) + bias). Gated, the first half of that multiplies the second, left unactivated."""

    weight: Tensor  # [out, in], row-major
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation = "none"
    gated: bool = False

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // (2 if self.gated else 1)


class Attention(NamedTuple):
    """Causal attention over rows of [queries, keys, values], with heads / kv_heads queries to a key."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # a key is visible when key > query − window; 0 for no window
    query_norm: Norm | None = None  # RMSNorm over each head
    key_norm: Norm | None = None
    cos: Tensor | None = None  # RoPE's tables: [position, rotated dimensions], float32
    sin: Tensor | None = None


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """In float32, over the last dimension."""
    if norm is None:
        return x
    if norm.bias is None:
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + norm.eps) * norm.gain.float()
    return functional.layer_norm(x, norm.gain.shape, norm.gain.float(), norm.bias.float(), norm.eps)


def finish(product: Tensor, linear: Linear) -> Tensor:
    """All of a `Linear` that follows the matrix product."""
    y = product if linear.bias is None else product + linear.bias.float()
    if not linear.gated:
        return _activate(y, linear.activation)
    gate, up = y.chunk(2, dim=-1)
    return _activate(gate, linear.activation) * up


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "none":
        return x
    if activation == "silu":
        return functional.silu(x)
    if activation == "relu":
        return functional.relu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def split_heads(qkv: Tensor, positions: Tensor, attention: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [head, row, dimension], normed and rotated."""
    heads = qkv.unflatten(-1, (-1, attention.head_size)).transpose(0, 1)
    queries, keys, values = heads.split([attention.heads, attention.kv_heads, attention.kv_heads])
    queries, keys = normalize(queries, attention.query_norm), normalize(keys, attention.key_norm)
    if attention.cos is None or attention.sin is None:
        return queries, keys, values
    cos, sin = attention.cos[positions], attention.sin[positions]
    return _rotate(queries, cos, sin), _rotate(keys, cos, sin), values


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated = cos.shape[-1]
    first, second = x[..., :rotated].chunk(2, dim=-1)
    return torch.cat([x[..., :rotated] * cos + torch.cat([-second, first], dim=-1) * sin, x[..., rotated:]], dim=-1)
