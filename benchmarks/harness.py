"""What the harness itself does to a measurement.

    python benchmarks/harness.py overhead    time inside the clock that is not the model's
    python benchmarks/harness.py scale       time and memory of whole runs from 1,000 to 100,000 examples
    python benchmarks/harness.py intervals   how often a checkpoint's interval against itself holds 1

Each exits 1 if it misses its bound.
"""

import sys
from pathlib import Path

if __name__ == "__main__":  # or this folder's kernels.py would shadow a package that transformers imports
    sys.path[0] = str(Path(__file__).parents[1])

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median, quantiles
from typing import Any

import torch
from torch import Tensor

from icot_perf.engines import ENGINES
from icot_perf.engines.runner import Engine, Request, Runner, Workload
from icot_perf.machine.memory import peak_resident_bytes
from icot_perf.measuring.clock import time_calls
from icot_perf.models.network import Network
from icot_perf.profile import profile
from icot_perf.studies.options import DEMO


class _InstantRunner(Runner):
    def generate(self, request: Request) -> list[int]:
        return [0] * request.max_new_tokens


class _InstantEngine(Engine):
    """Takes no time, so that all that is measured is the harness's."""

    is_reference = True  # its tokens would not pass the gate

    def load(self, network: Network, dtype: torch.dtype) -> None:
        pass

    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], workload: Workload) -> Runner:
        return _InstantRunner()


def overhead(options: argparse.Namespace) -> bool:
    latencies = [
        call.latency_ns / 1e3 for call in time_calls(_InstantRunner(), [Request((0,) * 11, 13, 0, 0)] * 100_000)
    ]
    p99 = quantiles(latencies, n=100)[-1]
    print(f"Inside the clock, over 100,000 calls that do nothing: median {median(latencies):.2f} µs, p99 {p99:.2f} µs")
    return p99 < 20


def _instant_run(examples: int) -> tuple[float, float]:
    """Seconds and megabytes of a whole two-row run and its summary, beyond a first tiny one's."""
    ENGINES["instant"] = _InstantEngine
    pair: dict[str, Any] = {"model": "random:tiny", "baseline": "random:tiny", "task": "mult:4", "engines": "instant"}
    costs = []
    for limit in (10, 10, examples):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            profile(limit=limit, device="cpu", out=folder, **pair)
            costs.append((time.perf_counter() - started, peak_resident_bytes() / 1e6))
    return costs[2][0], costs[2][1] - costs[1][1]


def scale(options: argparse.Namespace) -> bool:
    sizes = (1000, 10_000, 100_000)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        costs = list(pool.map(_instant_run, sizes))
    for size, (seconds, megabytes) in zip(sizes, costs, strict=True):
        print(f"{size:>7,} examples × 2 rows: {seconds:6.2f} s, peak memory {megabytes:+5.0f} MB")
    # A fifth is allowed for noise, and 5 MB for what the allocator already held.
    (seconds, megabytes), (more_seconds, more_megabytes) = costs[1:]
    return more_seconds <= 12 * seconds and more_megabytes <= 12 * (megabytes + 5)


def _self_interval(engine: str) -> tuple[float, float] | None:
    checkpoint, task = DEMO.parent / "icot-si", DEMO.parent / "mult_3x3_test.txt"
    with tempfile.TemporaryDirectory() as folder:
        report = profile(model=checkpoint, baseline=checkpoint, task=task, limit=100, engines=engine, out=folder)
    return report.rows[1].speed_interval


def intervals(options: argparse.Namespace) -> bool:
    found = [_self_interval(options.engine) for _ in range(20)]
    print(*(f"{interval[0]:.3f} to {interval[1]:.3f}" if interval else "none" for interval in found), sep="\n")
    holding = sum(interval is not None and interval[0] <= 1 <= interval[1] for interval in found)
    print(f"{holding} of 20 intervals hold 1")
    return holding >= 17


def main() -> int:
    checks = {"overhead": overhead, "scale": scale, "intervals": intervals}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--engine", default="auto", help="for intervals")
    options = parser.parse_args()
    return int(not checks[options.check](options))


if __name__ == "__main__":
    sys.exit(main())
