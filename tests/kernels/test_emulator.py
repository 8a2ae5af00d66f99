"""The emulator's own checks, each on a fault planted in a kernel's source or in its PTX."""

import re

import pytest
import torch

pytest.importorskip("triton")

from icot_kernels import add_norm, advance, matmul, matvec
from icot_kernels.tiles import GpuTiles
from tests.emulator.compiler import compile_ptx
from tests.emulator.errors import BadAccess, Race, Unsupported
from tests.emulator.running import emulate
from tests.kernels.checks import integers, make_linear
from tests.kernels.planting import planted

TILES = GpuTiles()


def projection(module=matvec):
    """Each row is spread over the warps, and its sum is added to `out`."""
    linear = make_linear(3072, 9, torch.bfloat16)
    return module.matvec(torch.randn(3072), linear, torch.randn(9), TILES.matvec(linear), pdl=False, accumulate=True)


def product(module=matmul):
    linear, x = make_linear(2048, 32, torch.bfloat16, bias=False), torch.randn(16, 2048).bfloat16()
    return module.matmul(x, linear, torch.zeros(2, 16, 32), TILES.matmul(linear, 16)._replace(splits=2), pdl=False)


def addition(module=add_norm):
    return module.add_norm(torch.randn(3, 300), torch.randn(2, 3, 300), None, None, torch.zeros(300), 1, pdl=False)


def token(module=advance):
    best, table = torch.full((4,), 0x7FFFFFFF), torch.randn(4, 512)
    state, limits, outbox = integers(0, 0, 0, 0), integers(9, 1, 1), integers(0, 0)
    return module.advance(best, state, limits, outbox, table, table, torch.zeros(512), pdl=False)


def with_ptx(launch, pattern, replacement):
    compiled = compile_ptx(launch)
    ptx, count = re.subn(pattern, replacement, compiled.ptx)
    assert count
    return compiled._replace(ptx=ptx)


STORE = "tl.store(residual + here, x, mask=inside)"
SOURCE_FAULTS = {
    "load-past-the-end": ("add_norm", "(columns < WIDTH)", "(columns < PADDED)", addition, BadAccess, "out of bounds"),
    "store-past-the-end": ("add_norm", STORE, "tl.store(residual + here, x)", addition, BadAccess, "out of bounds"),
    "store-to-an-input": (
        "add_norm",
        STORE,
        STORE.replace("residual", "parts"),
        addition,
        BadAccess,
        "stores to parts",
    ),
    "programs-share-an-output": (
        "matmul",
        "part * count + rows",
        "rows",
        product,
        Race,
        "writes what another program writes",
    ),
    "programs-store-the-same-value": (
        "add_norm",
        STORE,
        "tl.store(residual, 0.0)",
        addition,
        Race,
        "writes what another program writes",
    ),
    "a-program-overwrites-anothers-input": (
        "add_norm",
        STORE,
        "tl.store(residual + (rows + 1) % count * WIDTH + columns, x, mask=inside)",
        addition,
        Race,
        "writes what another program reads",
    ),
    "a-program-reads-anothers-output": (
        "add_norm",
        STORE,
        f"{STORE}; tl.load(residual + (rows + 1) % count * WIDTH, volatile=True)",
        addition,
        Race,
        "reads what another program writes",
    ),
    "no-barrier-around-the-state": ("advance", "tl.debug_barrier()", "pass", token, Race, "state that another warp"),
}


@pytest.mark.parametrize("launch", [projection, product, addition, token])
def test_without_a_fault_a_launch_runs_and_stores(launch):
    launch = launch()
    out = launch.arguments.get("residual", launch.arguments.get("out"))
    before = out.clone()
    emulate(launch)
    assert (out != before).all()


@pytest.mark.parametrize("fault", SOURCE_FAULTS)
def test_a_fault_in_the_source_is_caught(fault, tmp_path):
    kernel, old, new, launch, error, message = SOURCE_FAULTS[fault]
    faulty = launch(planted(tmp_path, kernel, old, new))
    with pytest.raises(error, match=message):
        emulate(faulty)


def test_a_load_that_another_warp_may_overtake_is_a_race_only_if_it_is_used(tmp_path):
    """Every warp loads the first value of its row, which one of them then overwrites."""
    load = "tl.load(residual + rows * WIDTH, volatile=True)"
    emulate(addition(planted(tmp_path, "add_norm", STORE, f"{load}; {STORE}")))
    with pytest.raises(Race, match="uses a value of residual that another warp may overwrite"):
        emulate(addition(planted(tmp_path, "add_norm", STORE, f"x += {load}; {STORE}")))


BARRIER = r"\bbar(rier)?(\.cta)?\.sync[^;]*;"
PTX_FAULTS = {
    "no-barrier-in-a-sum": (projection, BARRIER, "", Race, "reads what another warp writes"),
    "no-barrier-in-a-pipeline": (product, BARRIER, "", Race, "another warp"),
    "no-wait-for-a-copy": (product, r"cp\.async\.wait_group[^;]*;", "", Race, "without waiting"),
    "a-wait-for-too-few-copies": (product, r"(cp\.async\.wait_group\s+)", r"\g<1>1", Race, "without waiting"),
    "warps-share-a-slot": (projection, r"(st\.shared\S*\s+\[) ?%r\d+", r"\1global_smem", Race, "different values"),
    "a-misaligned-load": (projection, r"(ld\.global\S*\.v4\S* [^;]*\+ )0 \]", r"\g<1>4 ]", BadAccess, "multiple of 16"),
    "an-unknown-instruction": (projection, r"\bfma\.rn", "fma.rz", Unsupported, "fma.rz.f32 is an unknown instruction"),
}


@pytest.mark.parametrize("fault", PTX_FAULTS)
def test_a_fault_in_the_ptx_is_caught(fault):
    make, pattern, replacement, error, message = PTX_FAULTS[fault]
    launch = make()
    compiled = with_ptx(launch, pattern, replacement)
    with pytest.raises(error, match=message):
        emulate(launch, compiled)


def test_too_little_shared_memory_is_caught():
    launch = product()
    compiled = compile_ptx(launch)
    with pytest.raises(BadAccess, match="out of bounds of shared memory"):
        emulate(launch, compiled._replace(shared_bytes=compiled.shared_bytes - 16))
