"""Where a tensor's storage is said to lie, and pointers to it that do not keep it alive."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

CARD, PINNED = "is_on_the_card", "is_pinned_for_the_card"
POOLED = "is_in_a_graphs_pool"  # it was allocated in a capture


@contextmanager
def really():
    """Inside it, torch is itself again."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def has_mark(tensor, name):
    with torch._C.DisableTorchFunction():
        return not tensor.is_meta and getattr(tensor.untyped_storage(), name, False)


def mark(tensor, *names):
    with torch._C.DisableTorchFunction():
        for name in () if tensor.is_meta else names:
            setattr(tensor.untyped_storage(), name, True)
    return tensor


def is_on_card(value):
    return isinstance(value, torch.Tensor) and has_mark(value, CARD)


class Pointer:
    """A tensor as a graph knows it. A graph owns what its capture allocated, and the value of a scalar of the host."""

    def __init__(self, tensor):
        is_scalar = tensor.dim() == 0 and not is_on_card(tensor)
        with really():
            tensor = tensor.clone() if is_scalar else tensor
            storage = tensor.untyped_storage()
            self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._owned = storage if is_scalar or has_mark(tensor, POOLED) else None
        self._storage = weakref.ref(storage)

    def tensor(self):
        if (storage := self._storage()) is None:
            raise RuntimeError(f"CUDA error: a graph points at a freed tensor of {list(self._view[1])}")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)
