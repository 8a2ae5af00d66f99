"""The clock. It covers prompt ids on the host to generated ids on the host, with the device idle at its start."""

from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import NamedTuple

import torch

from icot_perf.engines.runner import Request, Runner, collector_paused


class Call(NamedTuple):
    tokens: list[int]
    latency_ns: int
    passes: int | None = None


def time_calls(
    runner: Runner, requests: Iterable[Request], after_each: Callable[[], None] = lambda: None
) -> list[Call]:
    """A compile inside the clock is an error, and the garbage collector waits until the last call is over."""
    calls = []
    with collector_paused(), torch.compiler.set_stance("fail_on_recompile"):
        runner.settle()
        for request in requests:
            start = perf_counter_ns()
            tokens = runner.generate(request)
            calls.append(Call(tokens, perf_counter_ns() - start, runner.passes))
            runner.settle()
            after_each()
    return calls
