"""Each kernel held against its torch reference. Outputs start as NaN, and so do inputs that must not be used.

A check takes the kernel's module, so that it can be given one with a planted fault.
"""

import torch

from icot_kernels import add_norm, advance, attend, attend_split, embed, feed, library_product, matmul, matvec, protocol
from icot_kernels.operands import Attention, Linear, Norm
from icot_kernels.tiles import GpuTiles, span_of

TILES = GpuTiles()
EXACT = 2e-5  # all sums are float32
# Where a kernel rounds to 16 bits, a value on a boundary may round the other way than in the reference.
ROUNDED = {torch.float32: EXACT, torch.bfloat16: 2**-7, torch.float16: 2**-10}
CAPACITY = 1200


def has_pdl():
    return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (9, 0)


def pdl_for(dtype):
    """The code differs with PDL, so one of the three dtypes has it."""
    return dtype == torch.bfloat16 and has_pdl()


def close(found, expected, tolerance=EXACT):
    torch.testing.assert_close(found.float(), expected.float(), atol=tolerance, rtol=tolerance)


def poisoned(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def make_norm(kind, width, dtype):
    gain, shift = (1 + 0.3 * torch.randn(width)).to(dtype), torch.randn(width).to(dtype)
    return {None: None, "layer": Norm(gain, shift, 1e-2), "rms": Norm(gain, None, 1e-2)}[kind]


def make_linear(inputs, outputs, dtype, norm=None, bias=True, activation="none", gated=False):
    rows = outputs * (1 + gated)
    weight, offsets = (torch.randn(rows, inputs) / inputs**0.5).to(dtype), torch.randn(rows).to(dtype)
    return Linear(weight, offsets if bias else None, make_norm(norm, inputs, dtype), activation, gated)


def make_attention(heads, kv_heads, size, dtype, window=0, rotated=0, normed=False):
    norms = [make_norm("rms" if normed else None, size, dtype) for _ in range(2)]
    angles = torch.randn(CAPACITY, rotated // 2).repeat(1, 2)
    tables = (angles.cos(), angles.sin()) if rotated else (None, None)
    return Attention(heads, kv_heads, size, size**-0.5, window, *norms, *tables)


def padded_rows(rows, length, width, dtype=torch.float32):
    values = torch.randn(rows, width).to(dtype)
    values[length:] = torch.nan
    return values


def check_matvec(module, linear, tile=None, accumulate=False, pdl=None):
    x = 2 * torch.randn(linear.weight.shape[1]) + 1
    start = torch.randn(linear.outputs) if accumulate else poisoned(linear.outputs)
    out, pdl = torch.cat([start, torch.ones(40)]), pdl_for(linear.weight.dtype) if pdl is None else pdl
    module.matvec(x, linear, out, tile or TILES.matvec(linear), pdl=pdl, accumulate=accumulate).run()
    expected = matvec.matvec_reference(x, linear) + (start if accumulate else 0)
    close(out, torch.cat([expected, torch.ones(40)]))


def check_matmul(module, linear, rows, length, tile=None, pdl=None):
    """Rows from `length` on are padding. As in the engine, an activated product is stored in the weights' dtype."""
    dtype = linear.weight.dtype
    tile, pdl = tile or TILES.matmul(linear, rows)._replace(splits=1), pdl_for(dtype) if pdl is None else pdl
    x = padded_rows(rows, length, linear.weight.shape[1], dtype)
    out_dtype = torch.float32 if linear.activation == "none" else dtype
    parts = poisoned(tile.parts(linear) + 1, rows, linear.outputs, dtype=out_dtype)
    module.matmul(x, linear, parts[:-1], tile, pdl=pdl).run()
    # A tensor core's own sum is a little less exact than float32's.
    tolerance = max(ROUNDED[out_dtype], EXACT if dtype == torch.float32 else 1e-4)
    close(parts[:-1, :length].sum(dim=0), matmul.matmul_reference(x[:length], linear), tolerance)
    assert parts[-1].isnan().all()


def check_library_product(module, linear, rows, length):
    dtype = linear.weight.dtype
    x, product = padded_rows(rows, length, linear.weight.shape[1], dtype), poisoned(rows, len(linear.weight))
    out = poisoned(rows + 1, linear.outputs, dtype=dtype)
    library_product.LibraryProduct(x, linear.weight, product).run()
    module.finish_product(product, linear, out[:-1], pdl=pdl_for(dtype)).run()
    close(out[:length], matmul.matmul_reference(x[:length], linear), ROUNDED[dtype])
    assert out[-1].isnan().all()


def check_add_norm(module, dtype, width, parts=0, bias=False, norm=None, edited=False):
    """On five rows, of which the last two are padding. Without a norm, the last of the others is given out."""
    rows, length, norm = 5, 3, make_norm(norm, width, dtype)
    residual, sums = 2 * padded_rows(rows, length, width) + 1, torch.randn(parts, rows, width)
    sums[:, length:] = torch.nan
    offsets = (torch.randn(width) * bias).to(dtype)
    before, edited = residual[:length].clone(), torch.randn(1, width).to(dtype) if edited else None
    if edited is not None:
        before[-1] = edited
    added, normed = add_norm.add_norm_reference(before, sums[:, :length], offsets, norm)
    out = poisoned(rows if norm else 1, width, dtype=dtype)
    owed = sums if parts else None, offsets if bias else None
    options = {"pdl": pdl_for(dtype), "length": None if norm and edited is None else integers(length), "edited": edited}
    module.add_norm(residual, *owed, norm, out, TILES.rows, **options).run()
    close(residual[:length], added)
    if norm:
        close(out[:length], normed, ROUNDED[dtype])
    else:
        assert torch.equal(out[0], residual[length - 1].to(dtype))


def check_feed(module, dtype, width, rows=1, norm=None, token=False, in_place=False, learnt_positions=True):
    x, norm = (2 * torch.randn(rows, width) + 1).to(torch.float32 if norm else dtype), make_norm(norm, width, dtype)
    token = torch.randn(1, width).to(dtype) if token else None
    table = torch.randn(8 + rows + (token is not None), width).to(dtype) if learnt_positions else None
    expected, position = feed.feed_reference(x, norm, token, table, 7), integers(7)
    residual = x if in_place else poisoned(len(expected), width)
    module.feed(x, norm, token, table, residual, position, pdl=pdl_for(dtype)).run()
    close(residual, expected, 2 * ROUNDED[dtype] if norm else EXACT)
    assert position.tolist() == [7 + len(expected)]


def qkv_rows(attention, rows, length):
    return padded_rows(rows, length, (attention.heads + 2 * attention.kv_heads) * attention.head_size)


def check_caches(found, expected):
    tolerance = ROUNDED[found.dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def caches_before(attention, dtype, position):
    """Keys and values that are poisoned from `position` on, and before the window of that position."""
    caches = torch.randn(2, attention.kv_heads, CAPACITY, attention.head_size).to(dtype)
    caches[:, :, position:] = torch.nan
    if attention.window:
        caches[:, :, : max(0, position - attention.window + 1)] = 1e4  # the reference would spread a NaN
    return caches


def rounded_attention(dtype):
    """The tolerance where the queries and the softmax's weights are rounded too."""
    return EXACT if dtype == torch.float32 else 3 * ROUNDED[dtype]


def check_attend(module, attention, dtype, position, tile=None, pdl=None):
    """With the narrowest span that holds the position. Returns the launch."""
    span, caches = span_of(position + 1), caches_before(attention, dtype, position)
    expected_caches, qkv = caches.clone(), qkv_rows(attention, 1, 1)
    out = poisoned(attention.heads * attention.head_size)
    tile, pdl = tile or TILES.attend(attention, dtype.itemsize, span), pdl_for(dtype) if pdl is None else pdl
    launch = module.attend(qkv[0], attention, *caches, out, integers(position), tile, span=span, pdl=pdl)
    launch.run()
    close(out, attend.attend_reference(qkv, attention, *expected_caches, position)[0], ROUNDED[dtype])
    check_caches(caches, expected_caches)
    return launch


def check_attend_split(module, attention, dtype, position, tile=None, pdl=None):
    caches, qkv = caches_before(attention, dtype, position), qkv_rows(attention, 1, 1)
    qkv[:, : attention.heads * attention.head_size] *= 2  # so that few keys have most of the weight, and each matters
    expected_caches, out = caches.clone(), poisoned(attention.heads * attention.head_size)
    tile = tile or TILES.attend_split(attention, dtype.itemsize, span_of(position + 1))
    options = {"scratch": poisoned(attend_split.scratch_size(attention)), "pdl": pdl_for(dtype) if pdl is None else pdl}
    for launch in module.attend_split(qkv[0], attention, *caches, out, integers(position), tile, **options):
        launch.run()
    close(out, attend.attend_reference(qkv, attention, *expected_caches, position)[0], rounded_attention(dtype))
    check_caches(caches, expected_caches)


def check_attend_prompt(module, attention, dtype, length, start=None, long=False):
    """With a `start`, the rows are appended there. `long` takes the tile of a long prompt."""
    rows, caches = 96 if long else 48, caches_before(attention, dtype, start or 0)
    expected_caches, qkv = caches.clone(), qkv_rows(attention, rows, length)
    out = poisoned(rows, attention.heads * attention.head_size, dtype=dtype)
    tile = TILES.attend_prompt(attention, dtype.itemsize, 4000 if long else rows)
    options = {"pdl": pdl_for(dtype), "position": None if start is None else integers(start + length - 1)}
    launches = module.attend_prompt(qkv, attention, *caches, out, integers(length), tile, **options)
    assert len(launches) == 1 + (long and start is None)
    for launch in launches:
        launch.run()
    expected = attend.attend_reference(qkv[:length], attention, *expected_caches, start or 0)
    close(out[:length], expected, rounded_attention(dtype))
    assert out[length:].isnan().all()
    check_caches(caches, expected_caches)


def check_embed(module, dtype, learnt_positions=True):
    tokens, positions = torch.randn(50, 24).to(dtype), torch.randn(5, 24).to(dtype) if learnt_positions else None
    ids, state, out = integers(49, 0, 7, 7, 3, 10**6, 10**6), integers(9, 9, 9, 9), poisoned(7, 24)
    module.embed(ids, integers(5), tokens, positions, out, state, TILES.rows).run()
    close(out[:5], embed.embed_reference(ids[:5], tokens, positions))
    assert out[5:].isnan().all()
    assert state.tolist() == [4, 0, 0, 0]


def check_pick(module, logits, state, limits, banned_id=None, dtype=torch.float32):
    """The head's partial argmax and `advance` together. A head of one column with x = 1 gives these very logits."""
    logits = logits + [-torch.inf] * (9 - len(logits))  # one size, so that the kernels are compiled once
    head, tile = Linear(torch.tensor(logits)[:, None]), matvec.MatvecTile(rows=2, stack=2, chunk=16, warps=1)
    best = torch.zeros(tile.programs(head), dtype=torch.int64)
    matvec.matvec(torch.ones(1), head, poisoned(len(logits)), tile, pdl=False, best=best, banned_id=banned_id).run()
    tokens, positions, residual = torch.randn(9, 200).to(dtype), torch.randn(9, 200).to(dtype), poisoned(200)
    found, outbox = integers(*state), integers(*[protocol.EMPTY] * 6)
    module.advance(best, found, integers(*limits), outbox, tokens, positions, residual, pdl=pdl_for(dtype)).run()

    allowed = torch.tensor([-torch.inf if index == banned_id else logit for index, logit in enumerate(logits)])
    word, expected = advance.advance_reference(allowed, state, limits)
    assert outbox.tolist() == [word if word is not None and slot == state[1] else protocol.EMPTY for slot in range(6)]
    assert found.tolist() == expected
    if expected[protocol.DONE]:
        assert residual.isnan().all()
    else:
        close(residual, tokens[word >> 1].float() + positions[expected[protocol.POSITION]].float())
    return word
