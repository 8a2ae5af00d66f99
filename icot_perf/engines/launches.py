"""The launches that the triton engine makes for a model, listed and not run."""

from typing import NamedTuple

import torch

from icot_kernels.protocol import DONE, LIMITS_SIZE, POSITION
from icot_kernels.tiles import GpuTiles
from icot_perf.engines.runner import Workload
from icot_perf.engines.triton_decoder import TritonDecoder
from icot_perf.engines.triton_prompt import Work
from icot_perf.methods.method import Prompt
from icot_perf.models.weights import Weights


class Launches(NamedTuple):
    prefill: list[Work]  # up to the first token
    step: list[Work]
    shared_pass: list[Work]  # two positions appended at once, as Coconut and CODI do


def list_launches(weights: Weights, tiles: GpuTiles, pdl: bool, prompt_length: int = 11) -> Launches:
    """For weights on the meta device, they can be compiled. Otherwise they can be run too, again and again.

    The state says that the call is done, so every run of the step is at the position after the prompt.
    """
    device = weights.token_table.device
    workload = Workload(lambda model, prompt: None, None, frozenset({prompt_length}), 2, 1, prompt_length + 3)
    listed: list[Work] = []
    decoder = TritonDecoder(weights, workload, tiles, pdl, listed.append)
    ids = torch.arange(decoder.padded(prompt_length), dtype=torch.int32, device=device) % len(weights.token_table)
    limits, outbox = ids.new_ones(LIMITS_SIZE), ids.new_zeros(1)

    decoder.prefill(Prompt(ids, ids.new_full((1,), prompt_length)))
    decoder.pick(limits, outbox)
    decoder.state[POSITION], decoder.state[DONE] = prompt_length, 1
    first_step = len(listed)
    decoder.step(decoder.span(prompt_length + 1), limits, outbox)
    first_shared = len(listed)
    if weights.token_table.is_meta:  # appending also moves the position, which the step must find as it was
        decoder.append(decoder.embed(ids[:2]))
    return Launches(listed[:first_step], listed[first_step:first_shared], listed[first_shared:])
