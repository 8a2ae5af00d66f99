"""Under PDL no kernel may, before its wait, read what a kernel still in flight writes, or write anything.

The interpreter's loads and stores are hooked while the engine's real launches run. The hook also checks bounds.
"""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.runtime.interpreter import interpreter_builder

from icot_kernels.tiles import GpuTiles, InterpreterTiles
from icot_perf.engines import triton_decoder
from icot_perf.engines.graphs import Capturer, GraphRunner
from icot_perf.engines.runner import Request
from icot_perf.engines.triton import TritonEngine
from tests.engines.building import network_of, think_in_latents, workload_for
from tests.kernels.planting import planted

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


class Watcher:
    """Follows which launches may still be running, on the worst schedule that PDL allows."""

    def __init__(self, monkeypatch):
        self.faults, self.early_reads = set(), 0
        self._in_flight = set()  # the addresses that they write
        for name, hook in (("create_masked_load", self._load), ("create_masked_store", self._store)):
            monkeypatch.setattr(interpreter_builder, name, hook(getattr(interpreter_builder, name)))
        monkeypatch.setattr(triton.language.extra.cuda, "gdc_wait", self._wait)
        monkeypatch.setattr(triton.language.extra.cuda, "gdc_launch_dependents", self._trigger)

    def launch(self, launch):
        tensors = [value for value in launch.arguments.values() if isinstance(value, torch.Tensor)]
        self._bounds = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        self._name, self._pdl = launch.kernel.__name__, launch.pdl
        self._waited, self._written, self._triggers_early = set(), set(), False
        launch.run()
        if launch.pdl and len(self._waited) != np.prod(launch.grid):
            self.faults.add(f"{self._name} has a path without a wait")
        # A launch that triggers before its wait lets the next one start beside all that came before it.
        self._in_flight = self._written | (self._in_flight if self._triggers_early else set())

    def _wait(self):
        self._waited.add(interpreter_builder.grid_idx)

    def _trigger(self):
        self._triggers_early |= self._is_early()

    def _is_early(self):
        return self._pdl and interpreter_builder.grid_idx not in self._waited

    def _addresses(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        inside = np.any([(low <= addresses) & (addresses < high) for low, high in self._bounds], axis=0)
        if not inside.all():
            raise IndexError(f"{self._name} goes out of bounds")
        return addresses.tolist()

    def _load(self, original):
        def load(pointers, mask, *rest, **options):
            addresses = self._addresses(pointers, mask)
            if self._is_early():
                self.early_reads += len(addresses)
                if not self._in_flight.isdisjoint(addresses):
                    self.faults.add(f"{self._name} reads early")
            return original(pointers, mask, *rest, **options)

        return load

    def _store(self, original):
        def store(pointers, value, mask, *rest, **options):
            self._written.update(self._addresses(pointers, mask))
            if self._is_early():
                self.faults.add(f"{self._name} writes early")
            return original(pointers, value, mask, *rest, **options)

        return store


def watch(monkeypatch, tmp_path, architecture, tiles, **workload):
    """Steps follow one another with nothing between them, which is harsher than separate graphs."""
    watcher, device = Watcher(monkeypatch), torch.device("cpu")
    weights = TritonEngine(device).load(network_of(architecture, tmp_path)[0], torch.float32)
    workload = workload_for([(5, 6, 7)], 3, **workload)
    decoder = triton_decoder.TritonDecoder(weights, workload, tiles, pdl=True, launch=watcher.launch)
    GraphRunner([decoder], {}, workload, Capturer(device)).generate(Request((5, 6, 7), 3, 0, 0))
    return watcher


class SeveralPrograms(InterpreterTiles):
    def matvec(self, linear):
        return super().matvec(linear)._replace(rows=64, stack=2, chunk=64)

    attend = GpuTiles.attend


@pytest.mark.parametrize("architecture", ["gpt2", "mistral"])
def test_no_launch_touches_dependent_memory_before_its_wait(monkeypatch, tmp_path, architecture):
    watcher = watch(monkeypatch, tmp_path, architecture, SeveralPrograms(), think=think_in_latents, extra_positions=3)
    assert watcher.faults == set()
    assert watcher.early_reads > 100_000  # the weights: the overlap is real


HEADER = "    if PDL:\n        tl.extra.cuda.gdc_launch_dependents()\n        tl.extra.cuda.gdc_wait()\n"
FAULTS = {
    "matvec-early-load": (
        "matvec",
        "    # Vectors are",
        "    tl.load(x)\n    # Vectors are",
        "matvec_kernel reads early",
    ),
    "qkv-early-trigger": ("matvec", "if PDL and not LATE_TRIGGER:", "if PDL:", "attend_kernel reads early"),
    "attend-early-query": (
        "attend",
        "    head, part =",
        "    tl.load(qkv)\n    head, part =",
        "attend_kernel reads early",
    ),
    "advance-no-wait": ("advance", HEADER, "", "advance_kernel writes early"),
    "matmul-no-wait": ("matmul", HEADER, "", "matmul_kernel reads early"),
    "attend-prompt-no-wait": ("attend_prompt", HEADER, "", "attend_prompt_kernel has a path without a wait"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(monkeypatch, tmp_path, fault):
    kernel, old, new, finding = FAULTS[fault]
    monkeypatch.setattr(triton_decoder, kernel, getattr(planted(tmp_path, kernel, old, new), kernel))
    assert finding in watch(monkeypatch, tmp_path, "gpt2", InterpreterTiles()).faults


def test_a_planted_overrun_is_caught(monkeypatch, tmp_path):
    faulty = planted(
        tmp_path, "embed", "mask = (rows < count) & (columns < WIDTH)", "mask = (rows < 64) & (columns < WIDTH)"
    )
    monkeypatch.setattr(triton_decoder, "embed", faulty.embed)
    with pytest.raises(Exception, match="embed_kernel goes out of bounds"):
        watch(monkeypatch, tmp_path, "gpt2", InterpreterTiles())
