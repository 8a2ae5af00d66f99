"""The host's side of both fast engines: captured phases, replayed until the device says that it has stopped."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from icot_kernels.protocol import EMPTY, LIMITS_SIZE, NOT_A_NUMBER
from icot_perf.engines.runner import Request, Runner, Workload, collector_paused, not_a_number
from icot_perf.errors import RunError
from icot_perf.methods.method import Decoder, Model, Prompt

Replay = Callable[[], None]
TOKEN_TIMEOUT_S = 60.0
_VARIANTS = 256  # shapes × dtypes that one process may compile; torch's own limit is 8
_IDS_START = LIMITS_SIZE + 1  # a request is the limits, the prompt's length, and its ids


class DeviceDecoder(Decoder, Protocol):
    """A decoder whose token, position and stop state stay on the device, as `icot_kernels.protocol` lays them out."""

    picked_logits: Tensor
    passes: int  # every prefill and append so far
    cache_bytes: int

    def append(self, embeddings: Tensor, span: int | None = None) -> None:
        """With a `span`, the pass holds for any position within it, and not only for those of this prompt's bucket."""

    def rewind(self) -> None:
        """Go back to the first position."""

    def padded(self, length: int) -> int:
        """The bucket of a prompt's length."""

    def span(self, positions: int) -> int:
        """The bucket of the cached positions that a step looks at."""

    def pick(self, limits: Tensor, outbox: Tensor) -> None:
        """Pick a token from the last position, post it, and unless it is the last, make it the next input."""

    def step(self, span: int, limits: Tensor, outbox: Tensor) -> None:
        """A pass over the next input, then `pick`. Every call has the same two tensors."""


class Capturer:
    """Turns a phase into its replay. On a CPU that is the phase itself."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.asynchronous = device.type == "cuda"
        # One pool will do: whatever outlives a phase is in a buffer that was allocated before it.
        self._pool = torch.cuda.graph_pool_handle() if self.asynchronous else None
        self._stream = torch.cuda.Stream(device) if self.asynchronous else None

    def compile(self, phase: Replay) -> None:
        """Run it for the first time, also in the middle of a timed call, where compiling is otherwise an error."""
        with (
            torch._dynamo.config.patch(recompile_limit=_VARIANTS, accumulated_recompile_limit=_VARIANTS),
            torch.compiler.set_stance("default") if _compiling_is_an_error() else nullcontext(),
        ):
            phase()

    def capture(self, phase: Replay, before: Replay = lambda: None) -> Replay:
        """The phase is run up to twice, each time after `before`."""
        before()
        self.compile(phase)
        if not self.asynchronous:
            return phase
        graph = torch.cuda.CUDAGraph()
        before()
        self.synchronize()
        with torch.cuda.stream(self._stream):
            phase()  # cuBLAS allocates its workspace on a stream's first use
        self.synchronize()
        # Freeing an earlier runner's graph in the middle of a capture would void it.
        with collector_paused(), torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            phase()
        return graph.replay

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _compiling_is_an_error() -> bool:
    return bool(torch._dynamo.eval_frame._stance.stance == "fail_on_recompile")


class Opened(NamedTuple):
    filled: int  # positions
    passes: int
    cap: int  # on tokens


class GraphRunner(Runner):
    @torch.no_grad()
    def __init__(
        self, decoders: Sequence[DeviceDecoder], extras: Mapping[str, Tensor], workload: Workload, capturer: Capturer
    ) -> None:
        super().__init__()
        self._model, self._decoder = Model(tuple(decoders), extras), decoders[-1]
        self._workload = workload
        self._capturer = capturer
        self._decoders = decoders
        self.held_bytes = sum(decoder.cache_bytes for decoder in decoders)
        pinned, longest = capturer.device.type == "cuda", self._decoder.padded(max(workload.prompt_lengths))
        self._host_request = torch.zeros(_IDS_START + longest, dtype=torch.int32, pin_memory=pinned)
        self._request = torch.zeros_like(self._host_request, device=capturer.device)
        self._outbox = torch.zeros(workload.max_new_tokens, dtype=torch.int32, pin_memory=pinned)
        self._request_words, self._outbox_words = self._host_request.numpy(), self._outbox.numpy()

        self._capture_openings()
        # The shortest prompt has just run and stopped, so its position lies within every span and stays there.
        reaches = range(self._first_reach(), workload.positions + 1)
        step = partial(self._decoder.step, limits=self._request[:LIMITS_SIZE], outbox=self._outbox)
        steps = {span: capturer.capture(partial(step, span)) for span in sorted(set(map(self._decoder.span, reaches)))}
        self._steps = {reach: steps[self._decoder.span(reach)] for reach in reaches}
        self._settled = False
        self.settle()

    @torch.no_grad()
    def generate(self, request: Request) -> list[int]:
        if not self._settled:
            self.settle()
        self._settled = False
        self._post(request)
        with self.observer("opening"):
            filled, passes, cap = self._open(request)
        tokens: list[int] = []
        started, lead = 1, 1 + self._capturer.asynchronous  # a step ahead, so that the device never waits for us
        while True:
            while started < min(len(tokens) + lead, cap):
                with self.observer("step"):
                    self._steps[filled + started]()
                started += 1
            word = self._receive(len(tokens))
            tokens.append(word >> 1)
            if word & 1 or self._workload.stops(tokens):
                self.passes, self.cap = passes + len(tokens) - 1, cap
                return tokens

    def settle(self) -> None:
        """This also drains the step that was started ahead of the last token."""
        self._capturer.synchronize()
        self._outbox_words[:] = EMPTY
        self._settled = True

    def logits(self) -> Tensor:
        return self._decoder.picked_logits

    def _post(self, request: Request) -> None:
        words = (request.max_new_tokens, request.eos_id, request.eos_count, len(request.prompt_ids))
        self._request_words[: _IDS_START + len(request.prompt_ids)] = words + request.prompt_ids

    def _capture_openings(self) -> None:
        """One graph for each bucket of prompts, the shortest last."""
        workload = self._workload
        self._padded = {n: self._decoder.padded(n) if workload.may_pad else n for n in sorted(workload.prompt_lengths)}
        self._openings: dict[int, Replay] = {}
        self._opening_passes: dict[int, int] = {}  # a replay makes those that were captured
        for padded, length in reversed({padded: length for length, padded in self._padded.items()}.items()):
            self._capturer.synchronize()
            self._post(Request((0,) * length, max_new_tokens=1, eos_id=0, eos_count=0))
            self._openings[padded] = self._capturer.capture(partial(self._opening, padded))

    def _first_reach(self) -> int:
        return min(self._workload.prompt_lengths) + self._workload.extra_positions + 1

    def _open(self, request: Request) -> Opened:
        padded = self._padded[len(request.prompt_ids)]
        self._openings[padded]()
        filled = len(request.prompt_ids) + self._workload.extra_positions
        return Opened(filled, self._opening_passes[padded], request.max_new_tokens)

    def _opening(self, padded: int) -> None:
        self._request.copy_(self._host_request, non_blocking=True)
        before = sum(decoder.passes for decoder in self._decoders)
        self._workload.think(self._model, self._prompt(padded))
        self._opening_passes[padded] = sum(decoder.passes for decoder in self._decoders) - before
        self._decoder.pick(self._request[:LIMITS_SIZE], self._outbox)

    def _prompt(self, ids: int) -> Prompt:
        return Prompt(self._request[_IDS_START : _IDS_START + ids], self._request[LIMITS_SIZE:_IDS_START])

    def _receive(self, index: int) -> int:
        deadline = time.monotonic() + TOKEN_TIMEOUT_S
        while (word := self._outbox_words.item(index)) == EMPTY:
            if time.monotonic() > deadline:
                raise RunError(f"The device gave no token for {TOKEN_TIMEOUT_S:.0f} s. Check it with nvidia-smi.")
        if word == NOT_A_NUMBER:
            raise not_a_number(index, in_reference=False)
        return int(word)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
