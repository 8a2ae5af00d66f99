"""Each kernel's compiled code against its torch reference, with the GPU's tiles on a few programs.

On a card these are the real kernels. Without one the emulator runs them, and fails on a bad address or a race too.
"""

import importlib

import pytest
import torch

pytest.importorskip("triton")

from icot_kernels import (
    add_norm,
    advance,
    attend,
    attend_prompt,
    attend_split,
    embed,
    feed,
    library_product,
    matmul,
    matvec,
    protocol,
)
from icot_kernels.attend_split import SplitTile
from icot_kernels.operands import Linear
from icot_kernels.tiles import ROW_BUCKETS, SHORT_SPANS
from tests.kernels.checks import (
    TILES,
    check_add_norm,
    check_attend,
    check_attend_prompt,
    check_attend_split,
    check_embed,
    check_feed,
    check_library_product,
    check_matmul,
    check_matvec,
    check_pick,
    integers,
    make_attention,
    make_linear,
    poisoned,
)
from tests.kernels.planting import planted

pytestmark = pytest.mark.usefixtures("compiled_kernels")
FLOAT, BFLOAT, HALF = torch.float32, torch.bfloat16, torch.float16
every_dtype = pytest.mark.parametrize(
    "dtype",
    [pytest.param(FLOAT, marks=pytest.mark.oldest), BFLOAT, pytest.param(HALF, marks=pytest.mark.oldest)],
    ids=str,
)

LINEARS = {
    "layernorm": {"inputs": 768, "outputs": 9, "norm": "layer"},
    "odd-width": {"inputs": 300, "outputs": 5, "norm": "layer", "activation": "gelu_tanh"},
    "wide": {"inputs": 3072, "outputs": 3, "activation": "relu"},
    "swiglu": {"inputs": 1104, "outputs": 37, "norm": "rms", "bias": False, "activation": "silu", "gated": True},
    "gated-bias": {"inputs": 40, "outputs": 19, "activation": "gelu", "gated": True},
}


@every_dtype
@pytest.mark.parametrize("case", LINEARS)
def test_matvec(case, dtype):
    linear = make_linear(dtype=dtype, **LINEARS[case])
    check_matvec(matvec, linear)
    check_matvec(matvec, linear, TILES.matvec(linear)._replace(stack=2 if dtype == HALF else 4), accumulate=True)


@every_dtype
@pytest.mark.parametrize(
    ("case", "rows", "length"),
    [("layernorm", 2, 2), ("odd-width", 32, 19), ("swiglu", 48, 41), ("gated-bias", 16, 11), ("wide", 128, 70)],
)
def test_matmul(case, rows, length, dtype):
    check_matmul(matmul, make_linear(dtype=dtype, **LINEARS[case]), rows, length)


@every_dtype
@pytest.mark.parametrize(("inputs", "rows", "length"), [(1000, 2, 2), (3072, 64, 58), (1101, 32, 17)])
def test_matmul_in_parts(inputs, rows, length, dtype):
    linear = make_linear(inputs, 40, dtype, bias=False)
    tile = TILES.matmul(linear, rows)
    assert tile.parts(linear) > 1
    check_matmul(matmul, linear, rows, length, tile)


@pytest.mark.parametrize("rows", ROW_BUCKETS[:-1])
def test_matmul_with_the_gated_tile_of_a_large_model(rows):
    large = Linear(torch.empty(28672, 4096, dtype=BFLOAT, device="meta"), gated=True)
    linear = make_linear(4096, 64, BFLOAT, bias=False, activation="silu", gated=True)
    check_matmul(matmul, linear, rows, rows - 5, TILES.matmul(large, rows)._replace(library=False))


@every_dtype
@pytest.mark.parametrize("case", ["layernorm", "odd-width", "swiglu", "gated-bias"])
def test_library_product(case, dtype):
    linear = make_linear(dtype=dtype, **LINEARS[case] | {"outputs": 1030})
    check_library_product(library_product, linear, rows=5, length=3)


ADD_NORMS = {
    "first-block": {"width": 768, "norm": "layer"},
    "layernorm": {"width": 300, "parts": 3, "bias": True, "norm": "layer"},
    "rmsnorm": {"width": 3072, "parts": 1, "norm": "rms"},
    "before-an-edit": {"width": 73, "parts": 8, "bias": True},
    "after-an-edit": {"width": 300, "norm": "layer", "edited": True},
    "last-row": {"width": 1600, "parts": 2, "bias": True},
}


@every_dtype
@pytest.mark.parametrize("case", ADD_NORMS)
def test_add_norm(case, dtype):
    check_add_norm(add_norm, dtype, **ADD_NORMS[case])


FEEDS = {
    "coconut": {"width": 768, "norm": "layer", "in_place": True},
    "narrow-in-place": {"width": 24, "norm": "rms", "in_place": True, "learnt_positions": False},
    "with-a-token": {"width": 300, "norm": "rms", "token": True},
    "many-rows": {"width": 1600, "rows": 11},
}


@every_dtype
@pytest.mark.parametrize("case", FEEDS)
def test_feed(case, dtype):
    check_feed(feed, dtype, **FEEDS[case])


ATTENTIONS = {
    "gpt2": {"heads": 1, "kv_heads": 1, "size": 64},
    "head-48": {"heads": 2, "kv_heads": 2, "size": 48},
    "head-192": {"heads": 1, "kv_heads": 1, "size": 192},
    "grouped-window": {"heads": 4, "kv_heads": 2, "size": 16, "window": 9, "rotated": 16},
    "normed-partial-rope": {"heads": 2, "kv_heads": 1, "size": 24, "rotated": 12, "normed": True, "window": 280},
}


@every_dtype
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attend(case, dtype):
    for position in {FLOAT: (500,), BFLOAT: (0, 20, 300), HALF: (100,)}[dtype]:
        check_attend(attend, make_attention(dtype=dtype, **ATTENTIONS[case]), dtype, position)


@pytest.mark.parametrize("span", SHORT_SPANS)
@pytest.mark.parametrize(
    ("positions", "window", "loops"),
    [
        pytest.param(None, 0, None, id="default"),
        pytest.param(16, 0, True, id="looping", marks=pytest.mark.oldest),
        pytest.param(16, 27, True, id="looping-in-a-window", marks=pytest.mark.oldest),
        pytest.param(16, 16, False, id="one-tile-holds-the-window", marks=pytest.mark.oldest),
    ],
)
def test_attend_at_both_ends_of_every_span(span, positions, window, loops):
    attention = make_attention(2, 1, 64, BFLOAT, window, rotated=64)
    tile = TILES.attend(attention, BFLOAT.itemsize, span)
    tile = tile._replace(positions=positions or tile.positions)
    first = max((narrower for narrower in SHORT_SPANS if narrower < span), default=0)
    for position in (first, span - 1):
        launch = check_attend(attend, attention, BFLOAT, position, tile)
        assert launch.arguments["LOOPS"] == (span > tile.positions if loops is None else loops)


@every_dtype
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attend_split(case, dtype):
    """At the first position, with some splits empty, and with several tiles to each."""
    attention = make_attention(dtype=dtype, **ATTENTIONS[case])
    tile = TILES.attend_split(attention, dtype.itemsize, 2**31 - 1)._replace(splits=4)
    for position in (0, tile.positions, 1100):
        check_attend_split(attend_split, attention, dtype, position, tile)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [
        pytest.param(12, 2, 128, 0, id="qwen2.5-1.5b"),
        pytest.param(32, 8, 128, 700, id="mistral-7b", marks=pytest.mark.oldest),
        pytest.param(32, 8, 64, 0, id="llama-3.2-1b", marks=pytest.mark.oldest),
        pytest.param(32, 32, 96, 1000, id="phi-3-mini", marks=pytest.mark.oldest),
        pytest.param(40, 1, 16, 0, id="a-group-of-40", marks=pytest.mark.oldest),
    ],
)
def test_attend_split_at_full_width(heads, kv_heads, size, window):
    check_attend_split(attend_split, make_attention(heads, kv_heads, size, BFLOAT, window, size), BFLOAT, 1199)


@every_dtype
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attend_prompt(case, dtype):
    for length in (1, 16, 37):
        check_attend_prompt(attend_prompt, make_attention(dtype=dtype, **ATTENTIONS[case]), dtype, length)


@pytest.mark.parametrize("dtype", [pytest.param(FLOAT, marks=pytest.mark.oldest), BFLOAT], ids=str)
@pytest.mark.parametrize("case", ["head-48", "grouped-window", "normed-partial-rope"])
def test_attend_prompt_on_appended_rows_and_on_a_long_prompt(case, dtype):
    attention = make_attention(dtype=dtype, **ATTENTIONS[case])
    for length, start in ((2, 1), (37, 70), (16, 300)):
        check_attend_prompt(attend_prompt, attention, dtype, length, start)
    for length in (33, 90):
        check_attend_prompt(attend_prompt, attention, dtype, length, long=True)


@every_dtype
def test_embed(dtype):
    check_embed(embed, dtype)
    check_embed(embed, dtype, learnt_positions=False)


RUNNING, LIMITS = [3, 2, 0, 0], [6, 8, 2]
EOS_WINS = [0.0] * 8 + [1.0]


@every_dtype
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
def test_pick(logits, state, limits, word, dtype):
    assert check_pick(advance, logits, state, limits, dtype=dtype) == word


def test_a_banned_id_is_never_picked():
    assert check_pick(advance, [1.0, 2.0, 0.0, 0.0, 0.0, 9.0], RUNNING, LIMITS, banned_id=5) == 2


def test_advance_reads_every_key_of_a_long_head():
    best = torch.zeros(9000, dtype=torch.int64)
    best[-1] = (1 << 32) | (0x7FFFFFFF - 3)
    outbox = integers(protocol.EMPTY)
    table = torch.randn(4, 8)
    advance.advance(best, integers(0, 0, 0, 0), integers(9, 0, 1), outbox, table, None, poisoned(8), pdl=False).run()
    assert outbox.tolist() == [6]


def gated():
    return make_linear(dtype=BFLOAT, **LINEARS["gated-bias"])


def windowed():
    return make_attention(dtype=BFLOAT, **ATTENTIONS["grouped-window"])


# The text to replace, what replaces it, and a check that the kernel passes as it is.
FAULTS = {
    "matvec": ("xs[index] - mean", "xs[index]", lambda m: check_matvec(m, make_linear(768, 9, BFLOAT, "layer"))),
    "matmul": ("bias + N + ", "bias + ", lambda m: check_matmul(m, gated(), 16, 11)),
    "library_product": ("product + N + ", "product + ", lambda m: check_library_product(m, gated(), 5, 3)),
    "add_norm": ("part * count * WIDTH + ", "", lambda m: check_add_norm(m, BFLOAT, **ADD_NORMS["layernorm"])),
    "attend": ("WINDOW + 1", "WINDOW", lambda m: check_attend(m, windowed(), BFLOAT, 20)),
    "attend_prompt": ("+ 1 - count", "- count", lambda m: check_attend_prompt(m, windowed(), BFLOAT, 2, start=70)),
    "attend_split": (
        "tl.exp(top - tl.max(top, axis=0, keep_dims=True))",
        "top * 0 + 1",
        lambda m: check_attend_split(m, make_attention(4, 2, 16, BFLOAT), BFLOAT, 600, SplitTile(32, 4, 4)),
    ),
    "feed": ("(start + COUNT) * WIDTH", "start * WIDTH", lambda m: check_feed(m, BFLOAT, **FEEDS["with-a-token"])),
    "embed": ("count - 1", "count", lambda m: check_embed(m, BFLOAT)),
    "advance": ("generated + 1 >= tl", "generated + 1 > tl", lambda m: check_pick(m, [1.0, 2.0], [3, 5, 0, 0], LIMITS)),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_planted_wrong_value_is_caught(kernel, tmp_path):
    old, new, check = FAULTS[kernel]
    check(importlib.import_module(f"icot_kernels.{kernel}"))
    faulty = planted(tmp_path, kernel, old, new)
    with pytest.raises(AssertionError):
        check(faulty)
