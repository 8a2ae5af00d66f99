"""What a prefill asks of the card's memory and how it fills the SMs, from a formula that the emulator confirms."""

import math

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.launch_table import SHAPES, OwnProducts, prefill_blocks, requested_bytes, weight_bytes
from icot_kernels import protocol
from icot_kernels.launch import Launch
from icot_perf.engines.launches import list_launches
from icot_perf.models.layouts import open_checkpoint
from icot_perf.models.packing import pack
from tests.emulator.running import count_requested_bytes
from tests.engines.building import network_of


def blocks_of(shape, length):
    weights = pack(open_checkpoint(f"random:{shape}").network, torch.bfloat16)
    return prefill_blocks(list_launches(weights, OwnProducts(), True, length))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_prefill_of_58_tokens_requests_at_most_four_times_its_weights(shape):
    launches = blocks_of(shape, 58)
    assert sum(requested_bytes(launch, 58) for launch in launches) <= 4 * sum(map(weight_bytes, launches))


@pytest.mark.parametrize("shape", SHAPES)
def test_every_product_of_11_tokens_has_a_program_for_nearly_each_of_132_sms(shape):
    assert min(math.prod(launch.grid) for launch in blocks_of(shape, 11) if "weight" in launch.arguments) >= 128


class SmallTiles(OwnProducts):
    """They cut a tiny model's launches as the default tiles cut a real one's, and leave a gated product to cuBLAS."""

    def matmul(self, linear, rows):
        return super().matmul(linear, rows)._replace(positions=32, depth=32, splits=2, library=linear.gated)

    def attend(self, attention, element_size, span):
        return super().attend(attention, element_size, span)._replace(positions=32, value_dims=16)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("gpt2", {}), ("qwen3", {}), ("llama", {}), ("mistral", {"sliding_window": 20})],
)
def test_the_formula_gives_what_the_emulator_counts(architecture, changes, tmp_path):
    network, _ = network_of(architecture, tmp_path, num_hidden_layers=1, **changes)
    launches = list_launches(pack(network, torch.bfloat16, torch.device("cpu")), SmallTiles(), True, 58)
    launches.step[-1].arguments["limits"][protocol.MAX_NEW_TOKENS] = 3  # so that both tokens are embedded
    launches.step[-1].arguments["outbox"].resize_(2)
    for phase, positions in ((launches.prefill, 58), (launches.step, 59)):
        for work in phase:
            if isinstance(work, Launch):
                assert count_requested_bytes(work) == requested_bytes(work, positions), work.kernel.__name__
            else:
                work.run()
