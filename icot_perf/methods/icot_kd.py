"""ICoT-KD (Deng et al., arXiv 2311.01460): an emulator's pass gives a state per block, which the student reads."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from icot_perf.methods.icot import OneEos
from icot_perf.methods.method import Model, Prompt
from icot_perf.models.checkpoint import Checkpoint
from icot_perf.records.study import Row


class IcotKd(OneEos):
    layout = "icot-kd"
    max_new_tokens = 128

    def __init__(self, row: Row, checkpoint: Checkpoint) -> None:
        super().__init__(row, checkpoint)
        self._temperature = checkpoint.options["softmax_temperature"]

    def think(self, model: Model, prompt: Prompt) -> None:
        emulator, student = model.decoders
        emulation = _Emulation(model.extras, self._temperature)
        emulator.prefill(prompt, emulation.edit)
        student.prefill(prompt, lambda block, _: _mlp(model.extras, f"student.mlps.{block}", emulation.states[block]))


class _Emulation:
    """The recurrence that runs down the emulator's blocks at the prompt's last position."""

    def __init__(self, weights: Mapping[str, Tensor], temperature: float) -> None:
        self._weights = weights
        self._temperature = temperature
        self._keys: list[Tensor] = []
        self._output = self._cell = self._context = torch.zeros_like(weights["emulator.key_proj.bias"])[None]
        self.states: list[Tensor] = []

    def edit(self, block: int, stream: Tensor) -> Tensor:
        weights = self._weights
        mixture = weights["emulator.mixture_components.weight"]
        if len(mixture) > 1:
            mixture = torch.softmax(stream @ mixture.T / self._temperature, dim=-1) @ mixture
        self.states.append(_mlp(weights, f"emulator.mlps.{block}", torch.cat([stream, mixture], dim=-1)))
        self._lstm_step(self.states[-1] + self._context)
        if self._keys:
            keys = torch.cat(self._keys)
            self._context = torch.softmax(_linear(weights, "emulator.query_proj", self._output) @ keys.T, dim=-1) @ keys
        self._keys.append(_linear(weights, "emulator.key_proj", self._output))
        return _linear(weights, "emulator.out_proj", torch.cat([self._output, self._context], dim=-1))

    def _lstm_step(self, x: Tensor) -> None:
        def project(value: Tensor, side: str) -> Tensor:
            weight, bias = (self._weights[f"emulator.rnn.{part}_{side}_l0"] for part in ("weight", "bias"))
            return functional.linear(value, weight, bias)

        admit, keep, candidate, emit = (project(x, "ih") + project(self._output, "hh")).chunk(4, dim=-1)
        self._cell = keep.sigmoid() * self._cell + admit.sigmoid() * candidate.tanh()
        self._output = emit.sigmoid() * self._cell.tanh()


def _linear(weights: Mapping[str, Tensor], name: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def _mlp(weights: Mapping[str, Tensor], name: str, x: Tensor) -> Tensor:
    return _linear(weights, f"{name}.2", _linear(weights, f"{name}.0", x).relu())
