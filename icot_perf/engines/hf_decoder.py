"""The decoder primitives over a torch module's own `forward`: transformers', or the user's."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from icot_perf.engines.runner import Workload
from icot_perf.errors import InputError
from icot_perf.methods.method import Edit, Prompt
from icot_perf.models.architectures import ARCHITECTURES
from icot_perf.models.in_memory import transformer_in
from icot_perf.models.looping import blocks_of

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # the first replaces the rest in newer releases
_FILL_A_GIVEN_CACHE = ("RecurrentGemmaForCausalLM",)  # they give none back, so `generate` makes one for them


class HfDecoder:
    """A module that gives no cache back reads the whole text again in each pass.

    A method gets and gives only copies, so it may change any tensor. Decode steps go through `feed` and copy nothing.
    """

    def __init__(self, module: Any, device: torch.device, workload: Workload) -> None:
        self._module, self.device, self._workload = module, device, workload
        self._inner = transformer_in(module)
        self._takes = _arguments(module, self._inner)
        self._cache_argument = cache_argument(self._takes)
        self._head: Any = getattr(self._inner, "get_output_embeddings", lambda: None)()
        self._options: dict[str, Any] = {name: True for name in ("use_cache", "return_dict") if name in self._takes}
        mask = self._takes.get("attention_mask")
        self._needs_mask = mask is not None and mask.default is mask.empty
        is_model = module is self._inner or hasattr(module, "peft_config")  # no forward of the user's is around it
        self._needs_positions = is_model and _needs_positions(self._inner)
        self._fills_cache = is_model and type(self._inner).__name__ in _FILL_A_GIVEN_CACHE
        self._cache: Any = None
        self._uncached: list[Tensor] = []  # the inputs that no cache holds
        self.passes = self.filled = self._prompt_length = 0
        self._hidden: Tensor | None = None
        self._logits = torch.empty(0)

    @property
    def keeps_cache(self) -> bool:
        return not self._uncached

    @cached_property
    def _width(self) -> int:
        return self.embed(0).shape[1]

    def prefill(self, prompt: Prompt, edit: Edit | None = None) -> None:
        self._cache = DynamicCache(config=self._inner.config) if self._fills_cache else None
        self._uncached, self.filled, self._prompt_length = [], 0, len(prompt.ids)
        with ExitStack() as hooks:
            if edit is not None:
                for index, block in enumerate(blocks_of(self._inner)):
                    hooks.enter_context(block.register_forward_pre_hook(partial(_edit_last_position, edit, index)))
            self.feed(prompt.ids[: int(prompt.length)].to(torch.long, copy=True))
        if edit is not None and not self.keeps_cache:
            raise InputError("The model gives no cache back, so later passes would lose the edit of its prefill.")

    def append(self, embeddings: Tensor) -> None:
        if self._workload.stepwise:
            self._workload.check_append(embeddings, self._width, self.filled, self._prompt_length)
        # With a recurrent state, as in Mamba, transformers may take a pass over several positions for a new start.
        is_recurrent = self._fills_cache or any(getattr(self._cache, "is_linear", ()))
        for part in embeddings.split(1) if is_recurrent else [embeddings]:
            self._forward(part.clone(), keep=1)

    def feed(self, ids: Tensor, keep: int = 1) -> Tensor:
        """One pass over token ids. Gives the logits of the last `keep`."""
        self._forward(ids, keep)
        return self._logits

    def embed(self, ids: Tensor | int) -> Tensor:
        ids = torch.as_tensor(ids, device=self.device)
        embeddings: Tensor = self._inner.get_input_embeddings()(ids.reshape(-1))
        return embeddings

    def last_hidden(self) -> Tensor:
        if self._hidden is None:
            raise InputError("last_hidden() is the input of get_output_embeddings(), which this model does not call.")
        return self._hidden.clone()

    def logits(self) -> Tensor:
        return self._logits[-1:].to(torch.float32, copy=True)

    def logits_to_read(self) -> Tensor:
        """As [vocabulary] in float32, with no copy."""
        return self._logits[-1].float()

    def _forward(self, new: Tensor, keep: int) -> None:
        self.passes, self.filled = self.passes + 1, self.filled + len(new)
        if self._uncached:
            parts = [*self._uncached, new]
            all_ids = not any(part.is_floating_point() for part in parts)
            new = torch.cat([part if all_ids or part.is_floating_point() else self.embed(part) for part in parts])
        options = dict(self._options)
        if self._cache_argument:
            options[self._cache_argument] = self._cache
        if "logits_to_keep" in self._takes:
            options["logits_to_keep"] = keep
        if self._needs_mask:
            options["attention_mask"] = torch.ones(1, self.filled, dtype=torch.long, device=self.device)
        if self._needs_positions:
            options["position_ids"] = torch.arange(self.filled - len(new), self.filled, device=self.device)[None]
        name = "inputs_embeds" if new.is_floating_point() else "input_ids"
        first = () if name in self._takes or new.is_floating_point() else (new[None],)
        with nullcontext() if self._head is None else self._keeping_head_input():
            output = self._module(*first, **options, **{} if first else {name: new[None]})
        named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        if not self._fills_cache:
            self._cache = next((named[name] for name in _CACHE_NAMES if name in named), None)
        self._uncached = [] if self._cache is not None and self._cache_argument else [new]
        self._logits = _logits_in(output, named, type(self._module).__name__)[0, -keep:]

    @contextmanager
    def _keeping_head_input(self) -> Iterator[None]:
        def keep(head: Any, arguments: tuple[Tensor, ...]) -> None:
            self._hidden = arguments[0][0, -1:]

        with self._head.register_forward_pre_hook(keep):
            yield


def cache_argument(arguments: Mapping[str, object]) -> str | None:
    return next((name for name in _CACHE_NAMES if name in arguments), None)


def _needs_positions(model: Any) -> bool:
    """As `generate` decides. Our own architectures count by their cache, to which a subclass's forward may add."""
    is_other = isinstance(model, PreTrainedModel) and model.config.model_type not in ARCHITECTURES
    return is_other and "position_ids" in inspect.signature(model.forward).parameters


def _arguments(module: Any, inner: Any) -> dict[str, inspect.Parameter]:
    """Those of its `forward`. One of the user's that takes **kwargs is taken to pass them on to transformers'."""
    forwards = [module.forward, *(vars(kind).get("forward") for kind in type(inner).__mro__)]
    found: dict[str, inspect.Parameter] = {}
    for forward in filter(None, forwards):
        own = inspect.signature(forward).parameters
        found = dict(own) | found
        is_stock = getattr(forward, "__module__", "").startswith("transformers.")
        if is_stock or not any(one.kind is one.VAR_KEYWORD for one in own.values()):
            break
    return found


def _logits_in(output: Any, named: Mapping[str, Any], owner: str) -> Tensor:
    """By their name, or else the one tensor of [1, position, vocabulary] that comes first."""
    parts = [named["logits"]] if "logits" in named else output if isinstance(output, tuple | list) else [output]
    for part in parts:
        if isinstance(part, Tensor) and part.dim() == 3:
            return part
    raise InputError(f"{owner}.forward gives no logits of [1, position, vocabulary]. Write Method.generate.")


def _edit_last_position(edit: Edit, index: int, block: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    stream = arguments[0]
    return torch.cat([stream[:, :-1], edit(index, stream[0, -1:].clone())[None]], dim=1), *arguments[1:]
