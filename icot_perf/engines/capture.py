"""Capturing a phase of work as a CUDA graph."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any

import torch

from icot_perf.engines.runner import collector_paused

Replay = Callable[[], None]
PausingPhase = Callable[[Callable[[], object]], None]  # it calls its argument wherever the host may step in
_VARIANTS = 256  # shapes × dtypes that one process may compile; torch's own limit is 8


def _nothing() -> None:
    pass


class Capturer:
    """Turns a phase into its replay. On a CPU that is the phase itself."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.asynchronous = device.type == "cuda"
        # One pool will do: whatever outlives a phase is in a buffer that was allocated before it.
        self._pool = torch.cuda.graph_pool_handle() if self.asynchronous else None

    def capture(self, phase: Replay, before: Replay = _nothing) -> Replay:
        """The phase is run up to twice, each time after `before`."""
        before()
        _compile(phase)
        if not self.asynchronous:
            return phase
        (graph,) = self._record(lambda pause: phase(), self._pool)
        before()
        graph.replay()  # the first launch of a graph uploads it, which must not happen inside the clock
        self.synchronize()
        return graph.replay

    def capture_in_pieces(self, phase: PausingPhase) -> PausingPhase:
        """One graph from each pause to the next. The replay calls its argument between them."""
        _compile(lambda: phase(_nothing))
        if not self.asynchronous:
            return phase
        # Tensors pass from one piece to the next, so no other graph may use their pool in between.
        *pieces, last = self._record(phase, torch.cuda.graph_pool_handle())

        def replay(pause: Callable[[], object]) -> None:
            for piece in pieces:
                piece.replay()
                pause()
            last.replay()

        replay(_nothing)
        self.synchronize()
        return replay

    def synchronize(self) -> None:
        if self.asynchronous:
            torch.cuda.synchronize(self.device)

    def is_idle(self) -> bool:
        """If a replay has failed on the card, this raises CUDA's own error."""
        return not self.asynchronous or torch.cuda.current_stream(self.device).query()

    def _record(self, phase: PausingPhase, pool: Any) -> list[torch.cuda.CUDAGraph]:
        graphs, stream = [], _capture_stream(self.device)
        # Freeing an earlier runner's graph in the middle of a capture would void it.
        with collector_paused(), ExitStack() as recording:

            def next_graph() -> None:
                recording.close()
                graphs.append(torch.cuda.CUDAGraph())
                recording.enter_context(torch.cuda.graph(graphs[-1], pool=pool, stream=stream))

            _drop_workspace(stream)
            next_graph()
            phase(next_graph)
        return graphs


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: torch hands out the same 32 streams in turn, to the caller's code too."""
    return torch.cuda.Stream(device)


def _drop_workspace(stream: torch.cuda.Stream) -> None:
    """So that cuBLAS takes a new one from the pool of the graph that is captured next, which then keeps it alive.

    All graphs of a stream would share one, and some releases of torch free it when any of them is destroyed
    (pytorch#193402). There, destroying a graph does this, and leaves the workspaces of a caller's streams alone.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        torch.zeros(1, device=stream.device)
    graph.reset()


def _compile(phase: Replay) -> None:
    """Run it for the first time, also in the middle of a timed call, where compiling is otherwise an error."""
    is_timed = torch._dynamo.eval_frame._stance.stance == "fail_on_recompile"
    with (
        torch._dynamo.config.patch(recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS),
        torch.compiler.set_stance("default") if is_timed else nullcontext(),
    ):
        phase()
