"""What the harness asks of an engine. Engines never tokenize, score, time or write."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from icot_perf.errors import RunError
from icot_perf.methods.method import Model, Prompt
from icot_perf.models.network import Network

Phase = Literal["opening", "step"]  # the opening is the prefill, the hidden passes and the first token
Observer = Callable[[Phase], AbstractContextManager[object]]

_UNOBSERVED = nullcontext()


class Request(NamedTuple):
    prompt_ids: tuple[int, ...]
    max_new_tokens: int
    eos_id: int
    eos_count: int  # stop at this many generated EOS; 0 runs to `max_new_tokens`


class Job(NamedTuple):
    """All that a runner must be ready for, so that nothing is compiled, captured or allocated in a call."""

    think: Callable[[Model, Prompt], None]
    banned_id: int | None
    prompt_lengths: frozenset[int]
    extra_positions: int  # that `think` fills beyond the prompt's ids
    max_new_tokens: int
    positions: int  # the most that any request takes in all


class Runner(ABC):
    """Greedy decoding of one method at batch 1."""

    def __init__(self) -> None:
        self.observer: Observer = _unobserved

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Enter the observer around the launch of each phase. For probes: no timed call has one."""
        self.observer = observer
        try:
            yield
        finally:
            self.observer = _unobserved

    @abstractmethod
    def generate(self, request: Request) -> list[int]:
        """Ids on the host to ids on the host: exactly what the clock covers."""

    @abstractmethod
    def settle(self) -> None:
        """Wait until the device is idle."""

    @abstractmethod
    def logits(self) -> Tensor:
        """Those from which the latest phase picks, as [vocabulary]. The next phase may overwrite them."""


class Engine(ABC):
    def __init__(self, device: torch.device, pdl: bool = False) -> None:
        self.device = device
        self.pdl = pdl

    @property
    def interpreted(self) -> bool:
        return False

    def obstacle(self, networks: Sequence[Network], dtype: torch.dtype) -> str | None:
        """Why it cannot run these here, if it cannot."""
        return None

    def notices(self) -> tuple[str, ...]:
        """What every table must say of it."""
        return ()

    def settings(self, networks: Sequence[Network], dtype: torch.dtype) -> dict[str, str]:
        """What a run records of how it executes these."""
        return {}

    @abstractmethod
    def load(self, network: Network, dtype: torch.dtype) -> Any:
        """The weights on the device. Several runners may share them."""

    @abstractmethod
    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], job: Job) -> Runner:
        """Compiled and captured for every shape of the job."""


def _unobserved(phase: Phase) -> AbstractContextManager[object]:
    return _UNOBSERVED


@contextmanager
def collector_paused() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def not_a_number(index: int) -> RunError:
    return RunError(
        f"The logits of generated token {index} are NaN. The weights hold a NaN, or float16 overflowed: "
        "check the checkpoint, or use --dtype bfloat16 or float32."
    )
