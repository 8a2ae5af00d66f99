"""The pretend card catches what a CPU would let pass. Each fault is planted in the product, or in a `think`."""

import gc

import pytest
import torch

from icot_perf.engines import capture, graphs, triton_decoder
from icot_perf.engines.runner import Request
from icot_perf.engines.triton_decoder import TritonDecoder
from tests import tiny
from tests.engines.building import network_of, prompt_of, runner_for, workload_for

PROMPTS = [prompt_of(3), prompt_of(14)]


def make_a_constant(model, prompt):
    model.decoder.prefill(prompt)
    torch.tensor([3, 4], device=model.decoder.device)


def run(tmp_path, device, engine="triton", think=make_a_constant):
    """Two runners, of which the first is dropped before the second is used."""
    network, module = network_of("gpt2", tmp_path)
    runners = [runner_for(engine, network, workload_for(PROMPTS, 25, think), device) for _ in range(2)]
    del runners[0]
    for prompt in PROMPTS:
        assert runners[0].generate(Request(prompt, 25, 0, 0)) == tiny.greedy(module, prompt, 25), "wrong tokens"


def with_decoder(change):
    """A fault that changes a triton decoder before each of its steps."""

    def plant(patch):
        step = TritonDecoder.step
        patch.setattr(TritonDecoder, "step", lambda self, *given, **named: (change(self), step(self, *given, **named)))

    return plant


def pageable_request(patch):
    zeros = torch.zeros
    patch.setattr(torch, "zeros", lambda *given, pin_memory=False, **named: zeros(*given, **named))


def freed_buffer(patch):
    capture_openings = graphs.GraphRunner._capture_openings

    def and_drop_a_buffer(self):
        capture_openings(self)
        self._decoder._many = None

    patch.setattr(graphs.GraphRunner, "_capture_openings", and_drop_a_buffer)


def length_of_the_capture(patch):
    def posted_once(self, ids):
        length = torch.full((1,), int(self._request_words[3]), dtype=torch.int32, device=self._capturer.device)
        return prompt(self, ids)._replace(length=length)

    prompt = graphs.GraphRunner._prompt
    patch.setattr(graphs.GraphRunner, "_prompt", posted_once)


FAULTS = {
    "mixed-devices": (with_decoder(lambda decoder: decoder._residual + torch.zeros(96)), "same device"),
    "host-read": (with_decoder(lambda decoder: int(decoder._position)), "reading a value"),
    "stored-number": (with_decoder(lambda decoder: decoder._inner[0].copy_(torch.tensor(1.0))), "pageable copy"),
    "host-list": (with_decoder(lambda decoder: decoder.state.tolist()), "reading a value"),
    "synchronize": (with_decoder(lambda decoder: torch.cuda.synchronize()), "synchronizing"),
    "host-pointer": (with_decoder(lambda one: setattr(one, "_inner", one._inner.cpu())), "cannot be accessed"),
    "pageable-request": (pageable_request, "cannot be accessed|pageable"),
    "freed-buffer": (freed_buffer, "freed tensor"),
    "baked-in-length": (length_of_the_capture, "wrong tokens|for 32 positions"),
    "narrow-span": (lambda patch: patch.setattr(triton_decoder, "span_of", lambda positions: 32), "for 32 positions"),
    "constant": (lambda patch: patch.setattr(graphs, "under", lambda mode, think: think), "pageable copy"),
}


@pytest.mark.parametrize("engine", ["triton", "compiled"])
def test_without_a_fault_it_runs(engine, device, tmp_path):
    run(tmp_path, device, engine)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault, device, tmp_path, monkeypatch):
    plant, message = FAULTS[fault]
    plant(monkeypatch)
    with pytest.raises((RuntimeError, ValueError, AssertionError), match=message):
        run(tmp_path, device)


def test_a_workspace_that_graphs_share_is_caught(device, monkeypatch):
    monkeypatch.setattr(capture, "_drop_workspace", lambda stream: None)
    x = torch.ones(2, 2, device=device)
    replays = [capture.Capturer(device).capture(lambda: x @ x) for _ in range(2)]
    del replays[0]
    gc.collect()
    with pytest.raises(RuntimeError, match="freed tensor"):
        replays[0]()
