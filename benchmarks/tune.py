"""Find the fastest decode tiles for one model on this card, and write them into the table that ships with the kernels.

    python benchmarks/tune.py --model random:gpt2 --budget 240

It varies tiles, warps, trigger placement and eviction hints, with PDL on and off, and times whole steps. A candidate
is first compiled, and dropped if it spills or does not fit in an SM beside its neighbour. It wins only if it is faster
twice and its logits pass the parity gate. Without a card, --prune-only shows which first candidates survive on sm_90.
"""

import sys
from pathlib import Path

if __name__ == "__main__":  # or this folder's kernels.py would shadow a package that transformers imports
    sys.path[0] = str(Path(__file__).parents[1])

import time
from collections.abc import Callable
from functools import cached_property
from statistics import median

import torch

from benchmarks.launch_table import Line, find_faults, named_launches
from benchmarks.tile_search import neighbours, search
from benchmarks.workloads import model_parser, ready_workloads
from icot_kernels.launch import Launch
from icot_kernels.machine_code import MachineCode, compile_for, disassemble
from icot_kernels.tuned import TABLE, Entries, Tile, TunedTiles, read_table
from icot_perf.engines.graphs import Capturer, GraphRunner
from icot_perf.engines.launches import list_launches
from icot_perf.engines.triton import TritonEngine
from icot_perf.engines.triton_decoder import TritonDecoder
from icot_perf.errors import RunError
from icot_perf.measuring.clock import time_calls
from icot_perf.measuring.parity import check_parity, record_output
from icot_perf.models.weights import Weights
from icot_perf.planning.rows import PreparedRow

_CALLS = 7


class CardTrials:
    def __init__(self, entrant: PreparedRow, dtype: torch.dtype, device: torch.device, pdl: bool) -> None:
        self._entrant, self._dtype, self._device, self._pdl = entrant, dtype, device, pdl
        self._network = entrant.checkpoint.network
        self._codes: dict[object, MachineCode] = {}

    def tiles(self, entries: Entries) -> dict[str, Tile]:
        tiles = TunedTiles(entries)
        list_launches(self._network, self._dtype, tiles, self._pdl)
        return tiles.used

    def objection(self, entries: Entries) -> str | None:
        on_card = self._device.type == "cuda"
        major, minor = torch.cuda.get_device_capability(self._device) if on_card else (9, 0)
        capability = 10 * major + minor

        def build(launch: Launch) -> MachineCode:
            key = launch.kernel, launch.warps, *(value for name, value in launch.arguments.items() if name.isupper())
            if key not in self._codes:
                self._codes[key] = disassemble(launch.compile()) if on_card else compile_for(launch, capability)
            return self._codes[key]

        named = named_launches(list_launches(self._network, self._dtype, TunedTiles(entries), self._pdl))
        try:
            lines = [Line(name, calls, launch, build(launch)) for name, calls, launch in named if "prefill" not in name]
        except Exception as error:  # Triton and ptxas refuse in many ways
            return f"does not compile ({type(error).__name__})"
        return "; ".join(find_faults(lines, capability)) or None

    def step_us(self, entries: Entries) -> float:
        runner, request = self._runner(entries), self._entrant.requests[0]
        whole, first = (
            median(call.latency_ns for call in time_calls(runner, [request._replace(max_new_tokens=tokens)] * _CALLS))
            for tokens in (request.max_new_tokens, 1)
        )
        return (whole - first) / (request.max_new_tokens - 1) / 1e3

    def passes_parity(self, entries: Entries) -> bool:
        try:
            output = record_output(self._runner(entries), 0, self._entrant.requests[0])
            check_parity(self._entrant, [output], self._dtype, self._device, "The candidate")
        except RunError:
            return False
        return True

    @cached_property
    def _weights(self) -> Weights:
        return TritonEngine(self._device).load(self._network, self._dtype)

    def _runner(self, entries: Entries) -> GraphRunner:
        workload = self._entrant.workload()
        decoder = TritonDecoder(self._weights, workload, TunedTiles(entries), self._pdl)
        return GraphRunner([decoder], {}, workload, Capturer(self._device))


def _for_seconds(seconds: float) -> Callable[[], bool]:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() < deadline


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("--budget", type=float, default=240, help="seconds, shared between PDL on and off")
    parser.add_argument("--table", type=Path, default=TABLE, help="where to write; it is extended if it exists")
    parser.add_argument("--prune-only", action="store_true")
    options = parser.parse_args()
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    if device.type != "cuda" and not options.prune_only:
        parser.error("tuning needs a CUDA device; without one, use --prune-only")
    entrant = ready_workloads(options.model, options.dtype, [(21, 23)], 1)[0].rows[0]
    if options.prune_only:
        trials, in_time = CardTrials(entrant, dtype, device, pdl=True), _for_seconds(options.budget)
        for key, tile in trials.tiles({}).items():
            for other in filter(lambda _: in_time(), neighbours(tile, pdl=True)):
                print(f"{key}: {other}: {trials.objection({key: other._asdict()}) or 'kept'}")
        return
    card, table = torch.cuda.get_device_name(device), read_table(options.table if options.table.exists() else TABLE)
    modes = [True, False] if torch.cuda.get_device_capability(device) >= (9, 0) else [False]
    for pdl in modes:
        trials, start = CardTrials(entrant, dtype, device, pdl), table.entries(card, pdl)
        if not trials.passes_parity(start):
            sys.exit(f"The present tiles fail the parity gate with PDL {pdl}. Run benchmarks/gpu_check.py.")
        outcome = search(trials, start, pdl, _for_seconds(options.budget / len(modes)), print)
        table = table.updated(card, pdl, outcome.entries)
        table.write(options.table)
        ending = "converged" if outcome.converged else "out of time"
        print(f"PDL {'on' if pdl else 'off'}: {outcome.first_us:.1f} -> {outcome.best_us:.1f} µs a token ({ending})")


if __name__ == "__main__":
    main()
