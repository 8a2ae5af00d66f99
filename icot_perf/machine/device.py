"""Choosing the device, and reading its memory and its conditions."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import psutil
import torch

from icot_perf.errors import InputError
from icot_perf.machine.host import host_state
from icot_perf.machine.nvml import CardReader, open_card
from icot_perf.records.conditions import Snapshot
from icot_perf.records.study import Settings


class Device(NamedTuple):
    """The device that a run measures on."""

    device: torch.device
    card: CardReader | None

    def snapshot(self) -> Snapshot:
        return Snapshot(time.time(), host_state(torch.get_num_threads()), self.card.state() if self.card else None)

    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]
        return psutil.virtual_memory().available


@contextmanager
def open_device(settings: Settings) -> Iterator[Device]:
    """Take the device and the thread count, and give both back afterwards."""
    device = _find_device(settings.device)
    with ExitStack() as stack:
        if settings.threads is not None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)
        card = None
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            torch.zeros(1, device=device)  # so that NVML already counts this process
            card = stack.enter_context(closing(open_card(str(torch.cuda.get_device_properties(device).uuid))))
        yield Device(device, card)


def _find_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name in ("auto", "cuda") and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if name not in cards:
        raise InputError(f"There is no device {name!r} here. Choose from: {', '.join(['auto', 'cpu', *cards])}.")
    return torch.device(name)
