"""One row loaded on one engine, and all that is done to it outside the rounds."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from icot_perf.engines import ENGINES, REFERENCE
from icot_perf.engines.runner import Runner, Workload
from icot_perf.machine.device import Device
from icot_perf.measuring import probes
from icot_perf.measuring.clock import time_calls
from icot_perf.measuring.parity import Output, check_parity, record_output
from icot_perf.planning.rows import PreparedGroup, row_name
from icot_perf.planning.turns import PlannedRow
from icot_perf.records.runs import Parity
from icot_perf.records.study import Settings

WARM_UP_TOKENS, WARM_UP_SECONDS = 16, 0.25
GATE_EXAMPLES, GATE_TOKENS = 3, 24
CLOSING_EXAMPLES = 8

Loaded = dict[tuple[str, str], tuple[list[Any], dict[str, torch.Tensor]]]  # by the weights' hash and the engine


class LoadedRow:
    def __init__(
        self, seat: PlannedRow, ready: PreparedGroup, settings: Settings, bench: Device, loaded: Loaded
    ) -> None:
        """Load, compile and capture. Rows with the same weights share one copy of them, through `loaded`."""
        started = time.monotonic()
        self.entrant, self._bench, self._dtype = seat.entrant, bench, getattr(torch, ready.dtype)
        self.engine = ENGINES[seat.engine](bench.device, settings.pdl)
        self._is_reference = seat.engine == REFERENCE
        self._name = f"{row_name(ready.group.label, ready.group.task, seat.entrant.row.label)} on {seat.engine}"
        checkpoint = seat.entrant.checkpoint
        if (key := (checkpoint.sha256, seat.engine)) not in loaded:
            extras = {
                name: extra.read().to(bench.device, self._dtype, copy=True) for name, extra in checkpoint.extras.items()
            }
            loaded[key] = [self.engine.load(network, self._dtype) for network in checkpoint.networks], extras
        self._loaded = loaded[key]
        self.runner = self._runner(seat.entrant.workload())
        self.setup_s = time.monotonic() - started

    def warm_up(self) -> None:
        if self.engine.interpreted:
            return
        by_length = {len(request.prompt_ids): request for request in self.entrant.requests}
        if self._bench.device.type == "cuda":  # libraries choose their kernels when they first meet a shape
            time_calls(self.runner, [request._replace(max_new_tokens=1) for request in by_length.values()])
        longest = by_length[max(by_length)]
        short = longest._replace(max_new_tokens=min(longest.max_new_tokens, WARM_UP_TOKENS))
        deadline = time.monotonic() + WARM_UP_SECONDS
        while time.monotonic() < deadline:
            time_calls(self.runner, [short])

    def opening_parity(self) -> Parity | None:
        """Logits and tokens of the shortest, a middling and the longest prompt."""
        if self._is_reference:
            return None
        requests = self.entrant.requests
        by_length = sorted(range(len(requests)), key=lambda example: len(requests[example].prompt_ids))
        outputs = []
        for example in _spread(by_length, GATE_EXAMPLES):
            tokens = min(requests[example].max_new_tokens, 4 if self.engine.interpreted else GATE_TOKENS)
            outputs.append(record_output(self.runner, example, requests[example]._replace(max_new_tokens=tokens)))
        return self._check(outputs)

    def closing_parity(self, timed: Sequence[Output]) -> Parity | None:
        """Every token of timed outputs, from the shortest to the longest."""
        if self._is_reference:
            return None
        return self._check(_spread(sorted(timed, key=lambda out: (len(out.tokens), out.example)), CLOSING_EXAMPLES))

    def probe(self) -> dict[str, Any]:
        """The fields of a `RowRecord` that probes fill."""
        if self.engine.interpreted:
            return {}
        requests = probes.probe_order(self.entrant.requests)
        prefill_only = None
        if self.entrant.footprint.hidden_passes:
            plain = self.entrant.workload()._replace(think=lambda model, prompt: model.decoder.prefill(prompt))
            lengths = frozenset(len(request.prompt_ids) for request in requests[: probes.PHASE_CALLS])
            prefill_only = self._runner(plain._replace(prompt_lengths=lengths, extra_positions=0))
        self.warm_up()
        phases = probes.probe_phases(self.runner, prefill_only, requests, self._bench.device)
        joules, reason = probes.probe_energy(self.runner, requests, self._bench.card)
        return {"phases": phases, "joules_per_example": joules, "joules_unavailable": reason}

    def _runner(self, workload: Workload) -> Runner:
        return self.engine.runner(*self._loaded, workload)

    def _check(self, outputs: Sequence[Output]) -> Parity:
        return check_parity(self.entrant, outputs, self._dtype, self._bench.device, self._name)


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """Up to `count` items at even distances, the first and the last among them."""
    return [items[index] for index in sorted({step * (len(items) - 1) // (count - 1) for step in range(count)})]
