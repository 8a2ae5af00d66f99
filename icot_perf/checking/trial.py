"""One candidate's trial, on random weights of a model's shape: the parity gate, repeats under PDL, and its speed."""

import itertools
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch

from icot_perf.engines.runner import Request, Runner
from icot_perf.errors import ParityError
from icot_perf.machine.device import open_device
from icot_perf.measuring.clock import time_calls
from icot_perf.measuring.loaded_row import LoadedRow
from icot_perf.measuring.parity import Output, record_output
from icot_perf.models.shapes import stand_in
from icot_perf.planning.rows import synthetic_row
from icot_perf.planning.turns import PlannedRow
from icot_perf.records.engines import EngineChoice, Trial
from icot_perf.records.study import Dtype

PROMPT_TOKENS, NEW_TOKENS = 21, 23  # those of 9 × 9 multiplication
EXAMPLES, REPEATS = 3, 70
_TIMED_SECONDS, _FEWEST_CALLS = 0.5, 3


def run_trial(shape: dict[str, Any], dtype: Dtype, device: torch.device, choice: EngineChoice) -> Trial:
    """Raises whatever goes wrong."""
    checkpoint = stand_in(shape)
    half = checkpoint.network.context // 2
    prepared = synthetic_row(checkpoint, min(PROMPT_TOKENS, half), min(NEW_TOKENS, half), EXAMPLES)
    with open_device(device):
        row = LoadedRow(PlannedRow(prepared, dtype, choice), device, {})
        outputs = row.gate_outputs()
        parity = row.parity_of(outputs)
        identical = require_repeats(row.runner, prepared.requests, outputs, REPEATS) if choice.taken.pdl else None
        row.warm_up()
        request = prepared.requests[0]
        whole_ns, first_ns = (_median_ns(row.runner, one) for one in (request, request._replace(max_new_tokens=1)))
    return Trial(
        choice.taken.engine,
        choice.taken.pdl,
        ok=True,
        examples_per_s=1e9 / whole_ns,
        us_per_token=(whole_ns - first_ns) / max(1, request.max_new_tokens - 1) / 1e3,
        logit_error=parity.logit_error,
        allowed_logit_error=parity.allowed_logit_error,
        identical_calls=identical,
    )


def require_repeats(runner: Runner, requests: Sequence[Request], expected: Sequence[Output], repeats: int) -> int:
    """Every logit must be the same again, bit for bit. Gives the number of calls that were compared."""
    for _, output in itertools.product(range(repeats), expected):
        request = requests[output.example]._replace(max_new_tokens=len(output.tokens))
        found = record_output(runner, output.example, request)
        assert found.logits is not None and output.logits is not None
        # Keeping logits puts a copy between the steps, so the tokens are also taken without it.
        if not torch.equal(found.logits, output.logits) or runner.generate(request) != output.tokens:
            raise ParityError(f"The logits of example {output.example} differ from call to call: there is a race.")
    runner.settle()
    return repeats * len(expected)


def _median_ns(runner: Runner, request: Request) -> float:
    deadline = time.monotonic() + _TIMED_SECONDS
    counts = itertools.takewhile(lambda count: count < _FEWEST_CALLS or time.monotonic() < deadline, itertools.count())
    return median(call.latency_ns for call in time_calls(runner, (request for _ in counts)))
