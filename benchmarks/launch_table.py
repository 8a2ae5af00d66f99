"""Compile the triton engine's real launches for a card, without one, and tabulate what the machine code shows.

    python benchmarks/launch_table.py > docs/launches.md

Exits 1 if a launch spills, loads weights late or in less than 128 bits, or touches dependent memory before its wait.
"""

import sys
from pathlib import Path

if __name__ == "__main__":  # or this folder's kernels.py would shadow a package that transformers imports
    sys.path[0] = str(Path(__file__).parents[1])

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tabulate
import torch
import triton

from icot_kernels.launch import Launch
from icot_kernels.machine_code import REGISTERS_PER_SM, MachineCode, compile_for, faults, program_registers
from icot_kernels.matmul import MatmulTile
from icot_kernels.operands import Linear
from icot_kernels.tiles import GpuTiles
from icot_perf.engines.launches import Launches, list_launches
from icot_perf.engines.triton_prompt import Work
from icot_perf.models.layouts import open_checkpoint
from icot_perf.models.packing import pack

_TABLED = ("gpt2", "mistral-7b")  # the others are like these, and get a table only if they are named
SHAPES = ("gpt2", "gpt2-medium", "phi-3-mini", "mistral-7b")
_BLOCK = ("qkv", "attention", "output", "up", "down")
_PROMPT_BLOCK = ("first norm", "qkv", "attention", "output", "second norm", "up", "down")
_HEADER = ("Launch", "Calls", "Grid", "Warps", "Registers", "Shared bytes", "128-bit loads", "Narrower", "Barriers")
_FLOAT_BYTES = 4


class OwnProducts(GpuTiles):
    """The default tiles, with no product left to cuBLAS."""

    def matmul(self, linear: Linear, rows: int) -> MatmulTile:
        return super().matmul(linear, rows)._replace(library=False)


class Line(NamedTuple):
    name: str
    calls: int
    launch: Launch
    code: MachineCode


def prefill_blocks(launches: Launches) -> list[Work]:
    """The prefill without its embedding, the head and `advance`."""
    return launches.prefill[1:-2]


def named_launches(launches: Launches) -> list[tuple[str, int, Launch]]:
    """Ours, each with its name and number of calls. One block stands for all: in a prefill the last."""
    blocks = (len(launches.step) - 2) // len(_BLOCK)
    *whole_blocks, last_row = prefill_blocks(launches)
    named = [
        *((name, blocks, work) for name, work in zip(_BLOCK, launches.step, strict=False)),
        ("head", 1, launches.step[-2]),
        ("advance", 1, launches.step[-1]),
        ("prefill embed", 1, launches.prefill[0]),
    ]
    names = iter(_PROMPT_BLOCK)
    for work in whole_blocks[-(len(whole_blocks) // blocks) :]:
        finishes = isinstance(work, Launch) and "product" in work.arguments
        named.append((f"{named[-1][0]}, after cuBLAS" if finishes else f"prefill {next(names)}", blocks, work))
    named.append(("prefill last row", 1, last_row))
    return [(name, calls, work) for name, calls, work in named if isinstance(work, Launch)]


def find_faults(lines: list[Line], capability: int) -> list[str]:
    found = [f"{line.name} {fault}" for line in lines for fault in faults(line.launch, line.code, capability)]
    step = [line for line in lines if not line.name.startswith("prefill")]
    for first, second in [*itertools.pairwise(step), (step[len(_BLOCK) - 1], step[0])]:
        if (
            second.launch.pdl
            and sum(program_registers(line.launch, line.code) for line in (first, second)) > REGISTERS_PER_SM
        ):
            found.append(f"{first.name} and {second.name} do not fit in an SM together")
    return found


def weight_bytes(work: Work) -> int:
    return _bytes(work, "weight", "bias", "gain", "shift") if isinstance(work, Launch) else work.weight.nbytes


def requested_bytes(work: Work, positions: int) -> int:
    """The sum, over a launch's programs, of the distinct bytes that each loads from global memory.

    `positions` is the prompt's length in a prefill. In a step it counts the cached positions and the new one.
    """
    if not isinstance(work, Launch):
        raise ValueError("What cuBLAS requests is not known. List the launches with OwnProducts.")
    return _REQUESTS[work.kernel.__name__](work, positions)


def _bytes(launch: Launch, *names: str) -> int:
    return sum(launch.arguments[name].nbytes for name in names if launch.arguments.get(name) is not None)


def _row_bytes(launch: Launch, *names: str) -> int:
    return sum(launch.arguments[name][0].nbytes for name in names if launch.arguments[name] is not None)


def _matvec_requests(launch: Launch, positions: int) -> int:
    once = _bytes(launch, "weight", "bias") + launch.arguments["ACCUMULATE"] * _bytes(launch, "out")
    return int(once + launch.grid[0] * _bytes(launch, "x", "gain", "shift"))


def _matmul_requests(launch: Launch, positions: int) -> int:
    row_tiles, output_tiles, _ = launch.grid
    return row_tiles * _bytes(launch, "weight", "bias") + output_tiles * _bytes(launch, "x")


def _finish_product_requests(launch: Launch, positions: int) -> int:
    return _bytes(launch, "product") + launch.grid[0] * _bytes(launch, "bias")


def _add_norm_requests(launch: Launch, positions: int) -> int:
    return _bytes(launch, "residual", "parts") + launch.grid[0] * _bytes(launch, "bias", "gain", "shift", "length")


def _embed_requests(launch: Launch, positions: int) -> int:
    row = _row_bytes(launch, "ids", "token_table", "position_table")
    return positions * row + launch.grid[0] * _bytes(launch, "length")


def _advance_requests(launch: Launch, positions: int) -> int:
    whole = _bytes(launch, "best", "state", "limits", "other_eos_ids")
    return whole + _row_bytes(launch, "token_table", "position_table")


def _attend_requests(launch: Launch, positions: int) -> int:
    """Each program of a head reads all of its keys, and a part of its values."""
    arguments = launch.arguments
    new_row = arguments["SIZE"] * _FLOAT_BYTES
    old_rows = (min(positions, arguments["WINDOW"] or positions) - 1) * arguments["keys"][0, 0].nbytes
    small = _bytes(launch, "position", "query_gain", "key_gain") + _row_bytes(launch, "cos", "sin")
    return int(math.prod(launch.grid) * (old_rows + 2 * new_row + small) + launch.grid[0] * (old_rows + new_row))


def _attend_prompt_requests(launch: Launch, positions: int) -> int:
    """A program reads its own queries, and the keys and values of every tile that they can see."""
    (heads, tiles), tile, window = launch.grid, launch.arguments["POSITIONS"], launch.arguments["WINDOW"]
    row, seen = launch.arguments["SIZE"] * _FLOAT_BYTES, 0
    for own in range(0, tiles * tile, tile):
        first = max(own - window + 1, 0) // tile * tile if window else 0
        seen += max(min(own + tile, positions) - first, 0)
    small = tiles * _bytes(launch, "length", "query_gain", "key_gain")
    return int(heads * (positions * row + seen * (2 * row + _row_bytes(launch, "cos", "sin")) + small))


_REQUESTS: dict[str, Callable[[Launch, int], int]] = {
    "matvec_kernel": _matvec_requests,
    "matmul_kernel": _matmul_requests,
    "finish_product_kernel": _finish_product_requests,
    "add_norm_kernel": _add_norm_requests,
    "embed_kernel": _embed_requests,
    "advance_kernel": _advance_requests,
    "attend_kernel": _attend_requests,
    "attend_prompt_kernel": _attend_prompt_requests,
}


def summary(own: Launches, default: Launches, length: int) -> str:
    token_mb = sum(map(weight_bytes, own.step)) / 1e6
    weights_mb = sum(map(weight_bytes, prefill_blocks(own))) / 1e6
    requested_mb = sum(requested_bytes(work, length) for work in prefill_blocks(own)) / 1e6
    text = (
        f"A token takes {len(own.step)} launches and {token_mb:,.0f} MB of weights.\n"
        f"A prefill takes {len(own.prefill)} launches. Its blocks request {requested_mb:,.0f} MB for {weights_mb:,.0f} "
        f"MB of weights, {requested_mb / weights_mb:.2f} times as much."
    )
    if not all(isinstance(work, Launch) for work in default.prefill):
        text += "\nThat is with our own products. By default this model leaves them to cuBLAS."
    return text


def table(lines: list[Line], length: int) -> str:
    rows = [
        (
            *(name, calls, " × ".join(map(str, launch.grid)), launch.warps, code.registers, code.shared_bytes),
            *(code.wide_loads, code.narrow_loads, code.barriers, f"{weight_bytes(launch):,}"),
            f"{requested_bytes(launch, length if name.startswith('prefill') else length + 1):,}",
        )
        for name, calls, launch, code in lines
    ]
    header = (*_HEADER, "Weight bytes", "Bytes requested")
    return tabulate.tabulate(rows, header, tablefmt="github", disable_numparse=True)


def introduction(options: argparse.Namespace) -> str:
    return (
        "# Launches of the triton engine\n\n"
        f"Generated by `python benchmarks/launch_table.py` with Triton {triton.__version__}: the default tiles, "
        f"compiled for sm_{options.capability} in {options.dtype} with PDL {'on' if options.pdl else 'off'}, for a "
        f"prompt of {options.prompt_length} tokens and the step after it.\n"
        "Nothing here was run. Loads and barriers are instructions in the machine code.\n\n"
        "The bytes requested are the distinct bytes that each program of one call loads from global memory, summed "
        "over its programs.\nThe L2 cache can serve what several programs request, so this is not the traffic to the "
        "card's memory.\n"
    )


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help="as after random:")
    parser.add_argument("--capability", type=int, choices=(80, 89, 90), default=90)
    parser.add_argument("--no-pdl", dest="pdl", action="store_false", help="it is on for 90 alone")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--prompt-length", type=int, default=58)
    options = parser.parse_args(arguments)
    options.pdl &= options.capability == 90
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    length, capability = options.prompt_length, options.capability
    print(introduction(options))
    found = []
    for shape in options.shapes:
        weights = pack(open_checkpoint(f"random:{shape}").network, getattr(torch, options.dtype))
        own, default = (list_launches(weights, tiles, options.pdl, length) for tiles in (OwnProducts(), GpuTiles()))
        named = named_launches(own) + [entry for entry in named_launches(default) if "cuBLAS" in entry[0]]
        lines = [Line(name, calls, launch, compile_for(launch, capability)) for name, calls, launch in named]
        print(f"## {shape}\n\n{summary(own, default, length)}\n")
        if options.shapes is not SHAPES or shape in _TABLED:
            print(f"{table(lines, length)}\n")
        found += [f"{shape}: {fault}" for fault in find_faults(lines, capability)]
    sys.stderr.writelines(f"{fault}\n" for fault in found)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
