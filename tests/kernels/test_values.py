"""Each kernel against its torch reference, with the GPU's tiles on a few programs. Outputs start as NaN."""

import pytest
import torch

pytest.importorskip("triton")

from icot_kernels import advance, attend, attend_prompt, embed, matmul, matvec, protocol
from icot_kernels.operands import Attention, Linear, Norm
from icot_kernels.tiles import GpuTiles
from tests.kernels.planting import planted

TILES = GpuTiles()
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Where a kernel rounds operands to 16 bits, a value on a boundary may round the other way than in the reference.
ROUNDED = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


@pytest.fixture(autouse=True)
def on_device(device):
    torch.manual_seed(0)
    with device:
        yield


def close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def make_linear(inputs, outputs, dtype, norm=None, bias=True, activation="none", gated=False):
    rows = outputs * (1 + gated)
    gain, shift = (1 + 0.3 * torch.randn(inputs)).to(dtype), torch.randn(inputs).to(dtype)
    norms = {None: None, "layer": Norm(gain, shift, 1e-2), "rms": Norm(gain, None, 1e-2)}
    weight = (torch.randn(rows, inputs) / inputs**0.5).to(dtype)
    return Linear(weight, torch.randn(rows).to(dtype) if bias else None, norms[norm], activation, gated)


LINEARS = {
    "layernorm": {"inputs": 768, "outputs": 9, "norm": "layer"},
    "odd-width": {"inputs": 300, "outputs": 5, "norm": "layer", "activation": "gelu_tanh"},
    "wide": {"inputs": 3072, "outputs": 3, "activation": "relu"},
    "swiglu": {"inputs": 1100, "outputs": 5, "norm": "rms", "bias": False, "activation": "silu", "gated": True},
    "gated-bias": {"inputs": 40, "outputs": 19, "activation": "gelu", "gated": True},
}


def check_matvec(module, linear, accumulate=False, stack=1):
    x = 2 * torch.randn(linear.weight.shape[1]) + 1
    start = torch.randn(linear.outputs) if accumulate else poisoned(linear.outputs)
    out = torch.cat([start, torch.ones(40)])
    module.matvec(x, linear, out, TILES.matvec(linear)._replace(stack=stack), pdl=False, accumulate=accumulate).run()
    expected = matvec.matvec_reference(x, linear) + (start if accumulate else 0)
    close(out, torch.cat([expected, torch.ones(40)]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", LINEARS)
def test_matvec(case, dtype):
    check_matvec(matvec, make_linear(dtype=dtype, **LINEARS[case]))
    check_matvec(
        matvec, make_linear(dtype=dtype, **LINEARS[case]), accumulate=True, stack=2 if dtype == torch.float16 else 4
    )


def check_matmul(module, linear, length=19, tile=None):
    rows = length + -length % 16
    x, start = 2 * torch.randn(rows, linear.weight.shape[1]) + 1, torch.randn(rows, linear.outputs)
    x[length:] = torch.nan
    out, last = start.clone(), poisoned(linear.outputs)
    tile = tile or TILES.matmul(linear, rows)
    module.matmul(x, linear, out, integers(length), tile, pdl=False, accumulate=True, last_row=last).run()
    close(out[:length], start[:length] + matmul.matmul_reference(x[:length], linear), ROUNDED[linear.weight.dtype])
    assert torch.equal(out[length:], start[length:])
    assert torch.equal(last, out[length - 1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", ["odd-width", "swiglu", "gated-bias"])
def test_matmul(case, dtype):
    check_matmul(matmul, make_linear(dtype=dtype, **LINEARS[case]))


@pytest.mark.parametrize("gated", [False, True])
def test_matmul_with_the_tile_of_a_large_model(gated):
    tile = TILES.matmul(Linear(torch.empty(28672, 4096, dtype=torch.bfloat16, device="meta"), gated=gated), 48)
    check_matmul(matmul, make_linear(512, 64, torch.bfloat16, "rms", gated=gated), 41, tile)


def make_attention(heads, kv_heads, size, dtype, window=0, rotated=0, normed=False):
    norms = [Norm((1 + 0.3 * torch.randn(size)).to(dtype), None, 1e-2) if normed else None for _ in range(2)]
    angles = torch.randn(640, rotated // 2).repeat(1, 2)
    tables = (angles.cos(), angles.sin()) if rotated else (None, None)
    return Attention(heads, kv_heads, size, size**-0.5, window, *norms, *tables)


ATTENTIONS = {
    "gpt2": {"heads": 1, "kv_heads": 1, "size": 64},
    "head-48": {"heads": 2, "kv_heads": 2, "size": 48},
    "head-192": {"heads": 1, "kv_heads": 1, "size": 192},
    "grouped-window": {"heads": 4, "kv_heads": 2, "size": 16, "window": 9, "rotated": 16},
    "normed-partial-rope": {"heads": 2, "kv_heads": 1, "size": 24, "rotated": 12, "normed": True, "window": 280},
}


def qkv_rows(attention, rows):
    return torch.randn(rows, (attention.heads + 2 * attention.kv_heads) * attention.head_size)


def check_caches(found, expected, dtype):
    torch.testing.assert_close(found, expected, atol=ROUNDED[dtype], rtol=ROUNDED[dtype], equal_nan=True)


def check_attend(module, attention, dtype, position):
    caches = torch.randn(2, attention.kv_heads, 640, attention.head_size).to(dtype)
    caches[:, :, position:] = torch.nan
    expected_caches, qkv = caches.clone(), qkv_rows(attention, 1)
    out, tile = poisoned(attention.heads * attention.head_size), TILES.attend(attention, dtype.itemsize)
    module.attend(qkv[0], attention, *caches, out, integers(position), tile, pdl=False).run()
    close(out, attend.attend_reference(qkv, attention, *expected_caches, position)[0], ROUNDED[dtype] / 4)
    check_caches(caches, expected_caches, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attend(case, dtype):
    for position in (0, 256, 300) if dtype == torch.bfloat16 else (600,):
        check_attend(attend, make_attention(dtype=dtype, **ATTENTIONS[case]), dtype, position)


def check_attend_prompt(module, attention, dtype, length):
    caches = poisoned(2, attention.kv_heads, 48, attention.head_size, dtype=dtype)
    expected_caches, qkv = caches.clone(), qkv_rows(attention, 48)
    qkv[length:] = torch.nan
    out, tile = poisoned(48, attention.heads * attention.head_size), TILES.attend_prompt(attention, dtype.itemsize)
    module.attend_prompt(qkv, attention, *caches, out, integers(length), tile, pdl=False).run()
    close(out[:length], attend.attend_reference(qkv[:length], attention, *expected_caches, 0), ROUNDED[dtype])
    assert out[length:].isnan().all()
    check_caches(caches, expected_caches, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attend_prompt(case, dtype):
    length = {torch.float32: 37, torch.bfloat16: 16, torch.float16: 1}[dtype]
    check_attend_prompt(attend_prompt, make_attention(dtype=dtype, **ATTENTIONS[case]), dtype, length)


def check_embed(module, dtype, learnt_positions=True):
    tokens, positions = torch.randn(50, 24).to(dtype), torch.randn(5, 24).to(dtype) if learnt_positions else None
    ids, state, out = integers(49, 0, 7, 7, 3, 10**6, 10**6), integers(9, 9, 9, 9), poisoned(7, 24)
    module.embed(ids, integers(5), tokens, positions, out, state, TILES.embed_rows).run()
    close(out[:5], embed.embed_reference(ids[:5], tokens, positions))
    assert out[5:].isnan().all()
    assert state.tolist() == [4, 0, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embed(dtype):
    check_embed(embed, dtype)
    check_embed(embed, dtype, learnt_positions=False)


def check_pick(module, logits, state, limits, banned_id=None):
    """The head's partial argmax and `advance` together. A head of one column with x = 1 gives these very logits."""
    head, tile = Linear(torch.tensor(logits)[:, None]), matvec.MatvecTile(rows=2, stack=2, chunk=16, warps=1)
    best = torch.zeros(tile.programs(head), dtype=torch.int64)
    matvec.matvec(torch.ones(1), head, poisoned(len(logits)), tile, pdl=False, best=best, banned_id=banned_id).run()
    tokens, positions, residual = torch.randn(len(logits), 24), torch.randn(9, 24), poisoned(24)
    found, outbox = integers(*state), integers(*[protocol.EMPTY] * 6)
    module.advance(best, found, integers(*limits), outbox, tokens, positions, residual, pdl=False).run()

    allowed = torch.tensor([-torch.inf if index == banned_id else logit for index, logit in enumerate(logits)])
    word, expected = advance.advance_reference(allowed, state, limits)
    assert outbox.tolist() == [word if word is not None and slot == state[1] else protocol.EMPTY for slot in range(6)]
    assert found.tolist() == expected
    if expected[protocol.DONE]:
        assert residual.isnan().all()
    else:
        close(residual, tokens[word >> 1] + positions[expected[protocol.POSITION]])
    return word


RUNNING, LIMITS = [3, 2, 0, 0], [6, 8, 2]
EOS_WINS = [0.0] * 8 + [1.0]


@pytest.mark.parametrize(
    ("logits", "state", "limits", "word"),
    [
        pytest.param([-3.0, -1.5, -2.0, -9.0, -1.5, -1.6], RUNNING, LIMITS, 2, id="negative-tie"),
        pytest.param([-1.0, -0.0, 0.0, 0.0, 0.0], RUNNING, LIMITS, 2, id="signed-zeros"),
        pytest.param([-torch.inf, 1e30, 3.0, 2.0, 1e-40, 1.0], RUNNING, LIMITS, 2, id="extremes"),
        pytest.param([9.0, 1.0, 1.0, 1.0, torch.nan], RUNNING, LIMITS, protocol.NOT_A_NUMBER, id="nan"),
        pytest.param(EOS_WINS, RUNNING, LIMITS, 16, id="first-eos"),
        pytest.param(EOS_WINS, [3, 2, 1, 0], LIMITS, 17, id="second-eos"),
        pytest.param(EOS_WINS, RUNNING, [6, 8, 0], 16, id="eos-ignored"),
        pytest.param([1.0, 2.0], [3, 5, 0, 0], LIMITS, 3, id="cap"),
        pytest.param([1.0, 2.0], [3, 6, 0, 1], LIMITS, None, id="frozen"),
    ],
)
def test_pick(logits, state, limits, word):
    assert check_pick(advance, logits, state, limits) == word


def test_a_banned_id_is_never_picked():
    assert check_pick(advance, [1.0, 2.0, 0.0, 0.0, 0.0, 9.0], RUNNING, LIMITS, banned_id=5) == 2


def test_advance_reads_every_key_of_a_long_head():
    best = torch.zeros(9000, dtype=torch.int64)
    best[-1] = (1 << 32) | (0x7FFFFFFF - 3)
    outbox = integers(protocol.EMPTY)
    table = torch.randn(4, 8)
    advance.advance(best, integers(0, 0, 0, 0), integers(9, 0, 1), outbox, table, None, poisoned(8), pdl=False).run()
    assert outbox.tolist() == [6]


FLOAT = torch.float32
FAULTS = {
    "matvec": ("xs[index] - mean", "xs[index]", lambda m: check_matvec(m, make_linear(300, 5, FLOAT, "layer"))),
    "matmul": (
        "bias + N + clamped",
        "bias + clamped",
        lambda m: check_matmul(m, make_linear(dtype=FLOAT, **LINEARS["gated-bias"])),
    ),
    "attend": (
        "now - WINDOW + 1",
        "now - WINDOW",
        lambda m: check_attend(m, make_attention(1, 1, 16, FLOAT, 9), FLOAT, 20),
    ),
    "attend_prompt": (
        "mixed * decay",
        "mixed",
        lambda m: check_attend_prompt(m, make_attention(1, 1, 16, FLOAT), FLOAT, 37),
    ),
    "embed": ("count - 1", "count", lambda m: check_embed(m, FLOAT)),
    "advance": ("generated + 1 >= tl", "generated + 1 > tl", lambda m: check_pick(m, [1.0, 2.0], [3, 5, 0, 0], LIMITS)),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_planted_fault_is_caught(kernel, tmp_path):
    old, new, check = FAULTS[kernel]
    faulty = planted(tmp_path, kernel, old, new)
    with pytest.raises(AssertionError):
        check(faulty)
