"""Device functions that several kernels use."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Float32 to DTYPE, to nearest even. The interpreter would truncate to bfloat16, so there it is done by hand."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        rounded = (nearest >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(DTYPE)
    return rounded


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a · b, summed in float32. Float32 operands keep their precision: no TF32."""
    if INTERPRETED:  # its bfloat16 product is garbage
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh u) / 2 = sigmoid(2u)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(0.7071067811865476 * x))
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)  # keeps a NaN, which tl.maximum would drop
    return x


@triton.jit
def load_head(
    rows: tl.tensor,
    positions: tl.tensor,
    valid: tl.tensor,
    gain: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    EPS: tl.constexpr,
    ROTATED: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """One head's queries or keys as [row, PADDED], normed and rotated. The first three arguments are [row, 1]."""
    dims = tl.arange(0, PADDED)[None, :]
    x = tl.load(rows + dims, mask=valid & (dims < SIZE), other=0.0)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / SIZE + EPS)
        x = x * scale * tl.load(gain + dims, mask=dims < SIZE, other=0.0).to(tl.float32)
    if cos is not None:
        turns = valid & (dims < ROTATED)
        partners = (dims + ROTATED // 2) % ROTATED
        partner = tl.load(rows + partners, mask=turns, other=0.0)
        if gain is not None:
            partner = partner * scale * tl.load(gain + partners).to(tl.float32)
        cosine = tl.load(cos + positions * ROTATED + dims, mask=turns, other=1.0)
        sine = tl.load(sin + positions * ROTATED + dims, mask=turns, other=0.0)
        x = x * cosine + tl.where(dims < ROTATED // 2, -partner, partner) * sine
    return x
