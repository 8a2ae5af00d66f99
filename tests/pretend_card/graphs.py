"""CUDA graphs, streams and events. Work is done at once, so the card is always idle."""

import time
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from tests.pretend_card.memory import CARD, POOLED, Pointer, mark, really

_captures = []  # the graph that is being captured, if one is
_workspaces = {}  # cuBLAS's, by stream


def capturing():
    return _captures[-1] if _captures else None


def forbid_in_capture(what):
    if capturing():
        raise RuntimeError(f"CUDA error: {what} is not permitted when a stream is capturing")


def allocated(tensor):
    """A new tensor, now on the card."""
    return mark(tensor, CARD, POOLED) if capturing() else mark(tensor, CARD)


class Graph:
    def __init__(self):
        self.stream = self.workspace = None  # it owns cuBLAS's workspace only if its capture allocated that
        self.kernels, self.torch_operations = [], []  # the names of what it holds
        self.replays = 0
        self._work = []

    def record(self, function, *arguments, **options):
        pointers = tree_map_only(torch.Tensor, Pointer, (arguments, options))
        self._work.append((function, pointers))

    def replay(self):
        forbid_in_capture("a replay")
        self.replays += 1
        with really(), torch.no_grad():
            for function, pointers in self._work:
                arguments, options = tree_map_only(Pointer, Pointer.tensor, pointers)
                function(*arguments, **options)

    def reset(self):
        _workspaces.pop(self.stream, None)  # as some releases of torch do
        self.stream = self.workspace = None

    __del__ = reset


@contextmanager
def capture(graph, pool=None, stream=None):
    forbid_in_capture("a second capture")
    graph.stream = stream.number
    _captures.append(graph)
    try:
        yield
    finally:
        _captures.pop()


def use_workspace():
    """A matrix product needs one for its stream. The first on a stream allocates it, and torch keeps it."""
    graph = capturing()
    stream = graph.stream if graph else Stream.current
    if stream not in _workspaces:
        with really():
            _workspaces[stream] = mark(torch.empty(1), CARD)
        if graph:
            graph.workspace = _workspaces[stream]
    if graph:
        graph.record(lambda workspace: None, _workspaces[stream])


class Stream:
    """torch hands out 32 in turn."""

    current = None
    _made = 0

    def __init__(self, device=None):
        self.device = device
        self.number, Stream._made = Stream._made % 32, Stream._made + 1

    def query(self):
        return True


@contextmanager
def on_stream(stream):
    before, Stream.current = Stream.current, stream.number
    try:
        yield
    finally:
        Stream.current = before


class Event:
    def __init__(self, enable_timing=False):
        self._seconds = None

    def record(self):
        self._seconds = time.perf_counter()

    def synchronize(self):
        forbid_in_capture("waiting for an event")

    def elapsed_time(self, end):
        return 1e3 * (end._seconds - self._seconds)
