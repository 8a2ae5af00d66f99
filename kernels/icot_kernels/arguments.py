"""Grouped operands spelled out as the keyword arguments that the decode and prefill kernels have in common."""

from typing import Any

import triton
from torch import Tensor

from icot_kernels.operands import Attention, Linear, Norm


def linear_arguments(linear: Linear) -> dict[str, Any]:
    return {
        "weight": linear.weight,
        "bias": linear.bias,
        "N": linear.outputs,
        "K": linear.weight.shape[1],
        "ACTIVATION": linear.activation,
        "GATED": linear.gated,
    }


def norm_arguments(norm: Norm | None) -> dict[str, Any]:
    return {"gain": norm and norm.gain, "shift": norm and norm.bias, "EPS": norm.eps if norm else 0.0}


def attention_arguments(attention: Attention, keys: Tensor, values: Tensor) -> dict[str, Any]:
    return {
        "keys": keys,
        "values": values,
        "capacity": keys.shape[1],
        "query_gain": attention.query_norm.gain if attention.query_norm else None,
        "key_gain": attention.key_norm.gain if attention.key_norm else None,
        "cos": attention.cos,
        "sin": attention.sin,
        "EPS": attention.query_norm.eps if attention.query_norm else 0.0,
        "ROTATED": 0 if attention.cos is None else attention.cos.shape[1],
        "HEADS": attention.heads,
        "KV_HEADS": attention.kv_heads,
        "SIZE": attention.head_size,
        "PADDED": padded_head_size(attention),
        "SCALE": attention.scale,
        "WINDOW": attention.window,
    }


def padded_head_size(attention: Attention) -> int:
    """A power of two, and no less than the 16 that tl.dot needs."""
    return max(16, int(triton.next_power_of_2(attention.head_size)))
