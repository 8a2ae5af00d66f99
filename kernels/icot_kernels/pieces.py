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


@triton.jit
def normalize_rows(
    x: tl.tensor, inside: tl.tensor, gains: tl.tensor, shifts: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """LayerNorm of each row, or RMSNorm if there are no shifts. x is zero where it is not `inside`."""
    if shifts is not None:
        x = tl.where(inside, x - tl.sum(x, axis=1, keep_dims=True) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / WIDTH + EPS) * gains.to(tl.float32)
    if shifts is not None:
        x += shifts.to(tl.float32)
    return x


@triton.jit
def load_cache(
    cache: tl.tensor, rows: tl.tensor, wanted: tl.tensor, dims: tl.tensor, SIZE: tl.constexpr, HINT: tl.constexpr
) -> tl.tensor:
    """[row, dimension] of one head's keys or values, with zeros for the rows that are not wanted."""
    return tl.load(cache + rows * SIZE + dims, mask=wanted & (dims < SIZE), other=0.0, eviction_policy=HINT)


@triton.jit
def nothing_attended(QUERIES: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What `attend_to` starts from. The top is finite, since a tile can hold no key that a query may see."""
    top = tl.full((QUERIES, 1), -1e30, tl.float32)
    return top, tl.zeros((QUERIES, 1), tl.float32), tl.zeros((QUERIES, PADDED), tl.float32)


@triton.jit
def attend_to(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a tile of keys to a running softmax: each query's top score, Σ exp(score − top), and that sum of values."""
    scores = SCALE * dot(queries, tl.trans(keys), tl.zeros((queries.shape[0], keys.shape[0]), tl.float32))
    scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, axis=1, keep_dims=True))
    weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
    total = total * decay + tl.sum(weights, axis=1, keep_dims=True)
    return new_top, total, dot(round_to(weights, values.dtype), values, mixed * decay)
