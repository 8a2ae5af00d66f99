import pytest
import torch


@pytest.fixture
def compiled_kernels(device, monkeypatch):
    """Launches run as compiled code: on the card, or else in the emulator. New tensors are made on `device`."""
    from icot_kernels.launch import Launch
    from tests.emulator.running import emulate

    run = Launch.run

    def run_on_card(launch):
        torch.cuda.synchronize()  # under PDL a kernel reads its weights at once, and a test has only just made them
        run(launch)

    monkeypatch.setattr(Launch, "run", run_on_card if device.type == "cuda" else emulate)
    torch.manual_seed(0)
    with device:
        yield
