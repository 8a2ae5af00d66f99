"""A method's own `generate`, on the user's module."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from icot_perf.engines.runner import Request, Runner, seed_generators
from icot_perf.errors import InputError
from icot_perf.models.in_memory import transformer_in


class OwnLoopRunner(Runner):
    """The loop decides where an output ends, so a request's limits do not reach it."""

    def __init__(self, loop: Callable[[Any, list[int]], Any], module: Any, device: torch.device) -> None:
        super().__init__()
        self._loop, self._module, self._device = loop, module, device
        # A loop may call the model, or only the stack of blocks under its head.
        inner = transformer_in(module)
        self._counted = {module, inner, getattr(inner, "base_model", inner)}

    @torch.no_grad()
    def generate(self, request: Request) -> list[int]:
        seed_generators(request, self._device)
        with self._counting():
            ids = self._loop(self._module, list(request.prompt_ids))
        tokens = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(tokens, list | tuple) or not all(type(token) is int and token >= 0 for token in tokens):
            raise InputError(f"generate() returned {ids!r:.60}. It must return the new ids, as a flat list of int.")
        if tuple(tokens[: len(request.prompt_ids)]) == request.prompt_ids and len(request.prompt_ids) > 3:
            raise InputError("generate() returned the prompt too. It must return the new ids: ids[len(prompt_ids):].")
        return list(tokens)

    def settle(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    @contextmanager
    def _counting(self) -> Iterator[None]:
        calls = dict.fromkeys(self._counted, 0)

        def count(module: Any, arguments: object) -> None:
            calls[module] += 1

        with ExitStack() as hooks:
            for module in calls:
                hooks.enter_context(module.register_forward_pre_hook(count))
            yield
        self.passes = max(calls.values()) or None
