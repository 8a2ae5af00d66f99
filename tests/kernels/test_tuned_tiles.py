"""Every distinct tile of tuned.json gives the right values, at its shape's real width and on a few programs."""

import json
import re

import pytest
import torch

pytest.importorskip("triton")

from icot_kernels import attend, attend_split, matmul, matvec
from icot_kernels.tiles import SPANS
from icot_kernels.tuned import SHIPPED, TunedTiles, heading
from tests.kernels.checks import (
    check_attend,
    check_attend_split,
    check_matmul,
    check_matvec,
    has_pdl,
    make_attention,
    make_linear,
)

pytestmark = [pytest.mark.oldest, pytest.mark.usefixtures("compiled_kernels")]

_BITS, _BUCKET = r"(?P<bits>16|32)-bit", r"(?:, (?:up to (?P<most>\d+)|over \d+) \w+)?"
_PRODUCT = re.compile(rf"\w+ (?P<inputs>\d+)>(?P<rows>\d+) {_BITS}(?: (?P<norm>\w+)norm)?(?P<gated> gated)?{_BUCKET}")
_ATTENTION = re.compile(rf"attend(?:_split)? (?P<heads>\d+)/(?P<kv_heads>\d+)x(?P<size>\d+) {_BITS}{_BUCKET}")
_DTYPES = {"16": torch.bfloat16, "32": torch.float32}

# One key of each form, so that this file is tested whatever is shipped.
EXAMPLES = {
    heading("an example", pdl=True): {
        "matvec 4096>28672 16-bit rmsnorm gated": {"stack": 2, "warps": 8, "chunk": 2048},
        "matvec 3072>768 32-bit": {"eviction": "evict_last"},
        "matmul 768>2304 16-bit layernorm, up to 32 rows": {"depth": 64, "stages": 3},
        "matmul 3072>768 16-bit, up to 128 rows": {"splits": 4, "warps": 8},
        "attend 32/8x128 16-bit, up to 64 positions": {"positions": 32},
        "attend 12/12x64 16-bit, up to 512 positions": {"value_dims": 32},
        "attend_split 12/2x128 16-bit, over 4096 positions": {"splits": 64, "positions": 64},
    }
}


def distinct_entries(*tables):
    entries = {
        (key, json.dumps(fields, sort_keys=True), title.endswith("PDL on")): None
        for table in tables
        for title, tiles in table.items()
        for key, fields in tiles.items()
        if not fields.get("library")
    }
    return list(entries)


def check_product(key, tiles, pdl):
    shape = _PRODUCT.fullmatch(key)
    inputs, dtype, gated = int(shape["inputs"]), _DTYPES[shape["bits"]], bool(shape["gated"])
    # A product with a norm has a bias, and an activation if gated. One without ends in the residual stream.
    options = {"norm": shape["norm"], "bias": bool(shape["norm"]), "activation": "silu" if gated else "none"}
    with torch.device("meta"):
        real = make_linear(inputs, int(shape["rows"]) // (1 + gated), dtype, gated=gated, **options)
    if key.startswith("matvec"):
        tile = tiles.matvec(real)
        linear = make_linear(inputs, 3 * tile.rows * tile.stack, dtype, gated=gated, **options)
        check_matvec(matvec, linear, tile, accumulate=not shape["norm"], pdl=pdl)
    else:
        rows = int(shape["most"])
        tile = tiles.matmul(real, rows)
        linear = make_linear(inputs, 2 * tile.outputs, dtype, gated=gated, **options)
        check_matmul(matmul, linear, rows, rows - 5, tile._replace(splits=1) if shape["norm"] else tile, pdl)


def check_attention(key, tiles, pdl):
    shape = _ATTENTION.fullmatch(key)
    heads, kv_heads, size, dtype = *map(int, shape.group("heads", "kv_heads", "size")), _DTYPES[shape["bits"]]
    span = int(shape["most"] or SPANS[-1])
    real = make_attention(heads, kv_heads, size, dtype), dtype.itemsize, span
    one_group = make_attention(heads // kv_heads, 1, size, dtype, rotated=size if size > 64 else 0)
    if key.startswith("attend_split"):
        check_attend_split(attend_split, one_group, dtype, 1100, tiles.attend_split(*real), pdl=pdl)
    else:
        check_attend(attend, one_group, dtype, span - 1, tiles.attend(*real), pdl=pdl)


@pytest.mark.parametrize(("key", "fields", "pdl"), distinct_entries(EXAMPLES, json.loads(SHIPPED.read_text())))
def test_a_tuned_tile(key, fields, pdl):
    tiles = TunedTiles({key: json.loads(fields)})
    (check_attention if key.startswith("attend") else check_product)(key, tiles, pdl and has_pdl())
    assert list(tiles.used) == [key]
