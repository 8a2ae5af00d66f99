"""Running the user's module in place, and giving it back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn import Module, Parameter


@contextmanager
def lent(modules: Sequence[Module]) -> Iterator[None]:
    with ExitStack() as stack:
        for part in {part for module in modules for part in module.modules()}:
            stack.callback(setattr, part, "training", part.training)
            stack.callback(part._parameters.update, dict(part._parameters))
            stack.callback(part._buffers.update, dict(part._buffers))
        yield


def make_ready(module: Module, stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> Module:
    """For a `lent` module. Where it has another dtype or device, copies stand in for its tensors.

    `Module.to` would change the parameters themselves, and with them their gradients and an optimizer's view of them.
    In the `stored` dtype nothing is converted, and computed buffers, such as the frequencies of RoPE, never are.
    """
    copies: dict[Tensor, Tensor] = {}

    def stand_in(tensor: Tensor, keeps_dtype: bool) -> Tensor:
        wanted = tensor.dtype if keeps_dtype or stored == dtype or not tensor.is_floating_point() else dtype
        if (tensor.dtype, tensor.device) != (wanted, device) and tensor not in copies:
            copy = tensor.detach().to(device, wanted)
            copies[tensor] = Parameter(copy, requires_grad=False) if isinstance(tensor, Parameter) else copy
        return copies.get(tensor, tensor)

    for part in module.modules():
        part.training = False  # a class's own `eval` may do more, as LoRA layers that merge their weights do
        for tensors in (part._parameters, part._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = stand_in(tensor, name in part._non_persistent_buffers_set)  # type: ignore[assignment]
    return module
