"""The torch operations that a method's `think` makes itself, between its calls of the decoders."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from icot_perf.methods.method import Decoder, Edit, Model, Prompt

Think = Callable[[Model, Prompt], None]
_PASSES = ("append", "feed_back", "last_hidden", "logits")  # with `prefill`, what an engine does for a method


def under(mode: AbstractContextManager[Any], think: Think) -> Think:
    """`think` with a mode of torch's active in its own code. The decoders, which may be compiled, run without it."""

    def watched(model: Model, prompt: Prompt) -> None:
        with mode:
            think(model._replace(decoders=tuple(_Outside(mode, decoder) for decoder in model.decoders)), prompt)

    return watched


class _Outside:
    """A decoder that leaves the mode for as long as it works."""

    def __init__(self, mode: AbstractContextManager[Any], decoder: Decoder) -> None:
        self._mode, self._decoder = mode, decoder

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._decoder, name)
        return (lambda *arguments, **options: self._call(found, *arguments, **options)) if name in _PASSES else found

    def prefill(self, prompt: Prompt, edit: Edit | None = None) -> None:
        def inside(block: int, stream: Tensor) -> Tensor:
            assert edit is not None
            with self._mode:
                return edit(block, stream)

        self._call(self._decoder.prefill, prompt, edit and inside)

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._mode.__exit__(None, None, None)
        try:
            return function(*arguments, **options)
        finally:
            self._mode.__enter__()


class OperationCounter(TorchDispatchMode):
    """Counts the operations that do work, which views and empty tensors do not."""

    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        self.count += not (operation.is_view or name == "_unsafe_view" or "empty" in name)
        return operation(*arguments, **options or {})


class KeptConstants(TorchFunctionMode):
    """Sends each constant to the card once, in the run before the capture: a graph cannot copy from the host.

    That serves `torch.tensor([3, 4], device=...)` and its kin, a tensor that is moved with `to`, and an index list.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._kept: dict[object, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options, name = options or {}, getattr(function, "__name__", "")
        first = arguments[0] if arguments else None
        on_card = isinstance(first, Tensor) and first.is_cuda
        if name in ("tensor", "as_tensor", "asarray") and not on_card and _is_card(options.get("device")):
            return self._on_card(function(*arguments, **options | {"device": "cpu"})).clone()
        if name == "new_tensor" and on_card and "device" not in options:
            return self._on_card(function(*arguments, **options | {"device": "cpu"})).clone()
        if name in ("to", "cuda", "type_as") and not on_card:
            if name == "cuda" or any(map(_is_card, [*arguments[1:], *options.values()])):
                arguments = (self._on_card(arguments[0]).clone(), *arguments[1:])
        elif name in ("__getitem__", "__setitem__", "copy_") and on_card:
            arguments = (first, *map(self._moved, arguments[1:]))
        return function(*arguments, **options)

    def _moved(self, value: Any) -> Any:
        """An index, or what is stored through it."""
        if isinstance(value, tuple):
            return tuple(map(self._moved, value))
        if isinstance(value, list | range) and value and all(isinstance(one, int) for one in value):
            value = torch.tensor(value, device="cpu")
        return self._on_card(value) if isinstance(value, Tensor) and value.is_cpu and value.dim() else value

    def _on_card(self, constant: Tensor) -> Tensor:
        content = constant.detach().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        if (key := (constant.dtype, constant.shape, content)) not in self._kept:
            self._kept[key] = constant.to(self._device)
        return self._kept[key]


def _is_card(place: object) -> bool:
    if isinstance(place, Tensor):
        return place.is_cuda
    return type(place) in (torch.device, str, int) and torch.device(place).type == "cuda"  # type: ignore[call-overload]
