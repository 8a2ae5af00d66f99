"""Plain transformers, eager, with its own KV cache: the reference."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from icot_perf.engines.runner import Engine, Request, Runner, Workload, not_a_number
from icot_perf.methods.method import Edit, Model, Prompt
from icot_perf.models.network import Network, load_module

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # the first replaces the rest in newer releases


class HfEngine(Engine):
    is_reference = shows_phases = shows_logits = True

    def obstacle(self, networks: Sequence[Network], dtype: torch.dtype) -> str | None:
        for network in networks:
            if _cache_argument(MODEL_FOR_CAUSAL_LM_MAPPING[type(network.config)]) is None:
                return f"transformers keeps no cache for {network.config.model_type}, so its speed would not compare"
        return None

    def load(self, network: Network, dtype: torch.dtype) -> Any:
        return load_module(network, dtype, self.device)

    def runner(self, loaded: Sequence[Any], extras: Mapping[str, Tensor], workload: Workload) -> Runner:
        return HfRunner([HfDecoder(module, self.device) for module in loaded], extras, workload, self.device)


class HfDecoder:
    def __init__(self, module: Any, device: torch.device) -> None:
        self._module = module
        self._device = device
        self._cache_argument = str(_cache_argument(type(module)))
        self._can_skip_rows = "logits_to_keep" in inspect.signature(module.forward).parameters
        self._cache: Any = None
        self.passes = 0
        self._hidden = self._logits = torch.empty(0)

    def prefill(self, prompt: Prompt, edit: Edit | None = None) -> None:
        self._cache = None
        with ExitStack() as hooks:
            if edit is not None:
                for index, block in enumerate(self._blocks()):
                    hooks.enter_context(block.register_forward_pre_hook(partial(_edit_last_position, edit, index)))
            self.feed(prompt.ids[: int(prompt.length)])

    def append(self, embeddings: Tensor) -> None:
        self._forward(1, inputs_embeds=embeddings[None])

    def feed(self, ids: Tensor, keep: int = 1) -> Tensor:
        """One pass over token ids. Gives the logits of the last `keep`."""
        self._forward(keep, input_ids=ids[None])
        return self._logits

    def embed(self, ids: Tensor | int) -> Tensor:
        ids = torch.as_tensor(ids, device=self._device)
        embeddings: Tensor = self._module.get_input_embeddings()(ids.reshape(-1))
        return embeddings

    def last_hidden(self) -> Tensor:
        return self._hidden

    def logits(self) -> Tensor:
        return self._logits[-1:].float()

    def _forward(self, keep: int, **inputs: Any) -> None:
        self.passes += 1
        inputs[self._cache_argument] = self._cache
        if self._can_skip_rows:
            inputs["logits_to_keep"] = keep
        with self._keeping_head_input():
            output = self._module(**inputs, use_cache=True, return_dict=True)
        self._cache = next(output[name] for name in _CACHE_NAMES if name in output)
        self._logits = output.logits[0, -keep:]

    @contextmanager
    def _keeping_head_input(self) -> Iterator[None]:
        def keep(head: Any, arguments: tuple[Tensor, ...]) -> None:
            self._hidden = arguments[0][0, -1:]

        with self._module.get_output_embeddings().register_forward_pre_hook(keep):
            yield

    def _blocks(self) -> torch.nn.ModuleList:
        return next(child for child in self._module.modules() if isinstance(child, torch.nn.ModuleList))


class HfRunner(Runner):
    def __init__(
        self, decoders: Sequence[HfDecoder], extras: Mapping[str, Tensor], workload: Workload, device: torch.device
    ) -> None:
        super().__init__()
        self._model, self._decoder = Model(tuple(decoders), extras), decoders[-1]
        self._decoders = decoders
        self._workload = workload
        self._device = device

    @torch.inference_mode()
    def generate(self, request: Request) -> list[int]:
        ends = (request.eos_id, *self._workload.other_eos_ids)
        before = sum(decoder.passes for decoder in self._decoders)
        with self.observer("opening"):
            self._think(request)
            token = self._pick(0)
        tokens, eos_seen = [token], int(token in ends)
        while len(tokens) < request.max_new_tokens and not 0 < request.eos_count == eos_seen:
            with self.observer("step"):
                self._decoder.feed(torch.tensor([token], device=self._device))
                token = self._pick(len(tokens))
            tokens.append(token)
            eos_seen += token in ends
        self.passes = sum(decoder.passes for decoder in self._decoders) - before
        return tokens

    @torch.inference_mode()
    def follow(self, request: Request, tokens: Sequence[int]) -> Tensor:
        """The logits before each of `tokens`, had they been the ones picked: [len(tokens), vocabulary] in float32."""
        self._think(request)
        rows = [self._decoder.logits()]
        if len(tokens) > 1:
            rows.append(self._decoder.feed(torch.tensor(tokens[:-1], device=self._device), len(tokens) - 1).float())
        return torch.cat(rows)

    def settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def logits(self) -> Tensor:
        return self._decoder.logits()[0]

    def _think(self, request: Request) -> None:
        ids = torch.tensor(request.prompt_ids, device=self._device)
        self._workload.think(self._model, Prompt(ids, torch.tensor([len(ids)])))

    def _pick(self, index: int) -> int:
        logits = self.logits()
        if self._workload.banned_id is not None:
            logits = logits.clone()
            logits[self._workload.banned_id] = -torch.inf
        top, best = logits.max(dim=0)
        if (token := int(torch.where(top.isnan(), -1, best))) < 0:  # one transfer for both
            raise not_a_number(index)
        return token


def _cache_argument(model_class: Any) -> str | None:
    parameters = inspect.signature(model_class.forward).parameters
    return next((name for name in _CACHE_NAMES if name in parameters), None)


def _edit_last_position(edit: Edit, index: int, block: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    stream = arguments[0]
    return torch.cat([stream[:, :-1], edit(index, stream[0, -1:])[None]], dim=1), *arguments[1:]
