"""The clock. It covers prompt ids on the host to generated ids on the host, with the device idle at its start."""

from collections.abc import Iterable
from time import perf_counter_ns
from typing import NamedTuple

import torch

from icot_perf.engines.runner import Request, Runner, collector_paused
from icot_perf.switches import seed_python_and_numpy


class Call(NamedTuple):
    tokens: list[int]
    latency_ns: int
    passes: int | None = None
    cap: int | None = None


def time_calls(runner: Runner, requests: Iterable[Request]) -> list[Call]:
    """A compile inside the clock is an error, and the garbage collector waits until the last call is over."""
    calls = []
    with collector_paused(), torch.compiler.set_stance("fail_on_recompile"):
        runner.settle()
        for request in requests:
            call = _time_call(runner, request)
            calls.append(_time_call(runner, request) if runner.compiled_in_call else call)
    return calls


def _time_call(runner: Runner, request: Request) -> Call:
    seed_python_and_numpy(request.seed)
    start = perf_counter_ns()
    tokens = runner.generate(request)
    latency_ns = perf_counter_ns() - start
    runner.settle()
    return Call(tokens, latency_ns, runner.passes, runner.cap)
