"""Plain transformers, eager, with its own KV cache: the reference, and the engine that runs the user's own code."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from icot_perf.engines.hf_decoder import HfDecoder, cache_argument
from icot_perf.engines.own_loop import OwnLoopRunner
from icot_perf.engines.runner import Engine, Request, Runner, Workload, not_a_number, seed_generators
from icot_perf.engines.thoughts import Thought, repeat
from icot_perf.methods.method import Model, Prompt
from icot_perf.models.lending import make_ready
from icot_perf.models.looping import in_order
from icot_perf.models.network import Network, load_module, stock_class
from icot_perf.models.tensors import main_dtype

FOLLOWED_TOKENS = 512  # in one pass of `follow`: the logits of a whole long output would not fit in memory


class HfEngine(Engine):
    is_reference = shows_phases = shows_logits = runs_modules = True

    def obstacle(self, networks: Sequence[Network], dtype: torch.dtype) -> str | None:
        for network in (network for network in networks if not (network.own_code or network.model_class)):
            if not cache_argument(inspect.signature(stock_class(network.config).forward).parameters):
                return f"transformers keeps no cache for {network.config.model_type}, so its speed would not compare"
        return None

    def load(self, network: Network, dtype: torch.dtype) -> Any:
        if network.module is None:
            return in_order(load_module(network, dtype, self.device), network.block_order)
        return in_order(
            make_ready(network.module, main_dtype(network.tensors), dtype, self.device), network.block_order
        )

    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], workload: Workload) -> Runner:
        if workload.own_loop:
            return OwnLoopRunner(workload.own_loop, loaded[-1], self.device)
        return HfRunner(loaded, extras, workload, self.device)


class HfRunner(Runner):
    def __init__(
        self, modules: Sequence[Any], extras: Mapping[str, Tensor], workload: Workload, device: torch.device
    ) -> None:
        super().__init__()
        self._decoders = [HfDecoder(module, device, workload) for module in modules]
        self._model, self._decoder = Model(tuple(self._decoders), extras), self._decoders[-1]
        self._workload = workload
        self._device = device
        # A tensor that the user's module kept from inference mode would break its next training step.
        self._without_gradients = torch.no_grad if workload.is_lent else torch.inference_mode

    @property
    def keeps_cache(self) -> bool:
        return self._decoder.keeps_cache

    def generate(self, request: Request) -> list[int]:
        ends = (request.eos_id, *self._workload.other_eos_ids)
        before = sum(decoder.passes for decoder in self._decoders)
        with self._without_gradients():
            with self.observer("opening"):
                self._think(request)
                self.cap = self._workload.cap(request, self._decoder.filled)
                token = self._pick(0)
            tokens, eos_seen = [token], int(token in ends)
            while not (len(tokens) >= self.cap or 0 < request.eos_count == eos_seen or self._workload.stops(tokens)):
                with self.observer("step"):
                    self._decoder.feed(torch.tensor([token], device=self._device))
                    token = self._pick(len(tokens))
                tokens.append(token)
                eos_seen += token in ends
        self.passes = sum(decoder.passes for decoder in self._decoders) - before
        return tokens

    @torch.inference_mode()
    def follow(self, request: Request, tokens: Sequence[int], thoughts: Sequence[Thought] = ()) -> Iterator[Tensor]:
        """The logits before each of `tokens`, had they been the ones picked, as pieces of [token, vocabulary].

        The first piece ends with the logits before the first token. With `thoughts`, those take the place of the
        method's own hidden passes, and that piece starts with the logits after each of them.
        """
        rows = repeat(thoughts, self._model)
        if not thoughts:
            self._think(request)
        yield torch.cat([*rows, self._decoder.logits()])
        fed = torch.tensor(tokens[:-1], dtype=torch.long, device=self._device)
        for first in range(0, len(fed), FOLLOWED_TOKENS):
            ids = fed[first : first + FOLLOWED_TOKENS]
            yield self._decoder.feed(ids, len(ids)).float()

    def settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def logits(self) -> Tensor:
        return self._decoder.logits_to_read()

    def _think(self, request: Request) -> None:
        seed_generators(request, self._device)
        self._decoder.filled = 0
        ids = torch.tensor(request.prompt_ids, device=self._device)
        self._workload.think(self.watched(self._model), Prompt(ids, torch.tensor([len(ids)])))

    def _pick(self, index: int) -> int:
        logits = self.logits()
        if self._workload.banned_id is not None:
            logits = logits.clone()
            logits[self._workload.banned_id] = -torch.inf
        top, best = logits.max(dim=0)
        if (token := int(torch.where(top.isnan(), -1, best))) < 0:  # one transfer for both
            raise not_a_number(index)
        return token
