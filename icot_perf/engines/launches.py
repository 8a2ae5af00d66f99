"""The launches that the triton engine makes for a model, listed on tensors without memory and never run."""

from typing import NamedTuple

import torch

from icot_kernels.launch import Launch
from icot_kernels.protocol import LIMITS_SIZE
from icot_kernels.tiles import GpuTiles
from icot_perf.engines.runner import Job
from icot_perf.engines.triton_decoder import TritonDecoder
from icot_perf.methods.method import Prompt
from icot_perf.models.architectures import ARCHITECTURES
from icot_perf.models.network import Network
from icot_perf.models.weights import Copier


class Launches(NamedTuple):
    prefill: list[Launch]  # up to the first token
    step: list[Launch]
    shared_pass: list[Launch]  # two positions appended at once, as Coconut and CODI do


def list_launches(
    network: Network, dtype: torch.dtype, tiles: GpuTiles, pdl: bool, prompt_length: int = 11
) -> Launches:
    meta = torch.device("meta")
    pack = ARCHITECTURES[network.config.model_type].pack
    weights = pack(network.config, Copier(network.tensors, dtype, meta), network.context)
    job = Job(lambda model, prompt: None, None, frozenset({prompt_length}), 0, 1, network.context)
    listed: list[Launch] = []
    decoder = TritonDecoder(weights, job, tiles, pdl, listed.append)

    def integers(count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int32, device=meta)

    decoder.prefill(Prompt(integers(decoder.padded(prompt_length)), integers(1)))
    decoder.pick(integers(LIMITS_SIZE), integers(1))
    first_step = len(listed)
    decoder.step(decoder.span(prompt_length + 1), integers(LIMITS_SIZE), integers(1))
    first_shared = len(listed)
    decoder.append(decoder.embed(integers(2)))
    return Launches(listed[:first_step], listed[first_step:first_shared], listed[first_shared:])
