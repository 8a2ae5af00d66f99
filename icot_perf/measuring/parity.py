"""The parity gate: a fast engine's outputs against transformers', with a tolerance that only rounding fills.

The truth is transformers in float32 on the same weights, led along the engine's own tokens, so one near-tie does not
spoil the rest of an output. In float32 the engine's logits may be off by `_FLOAT32_SHARE` of the largest logit; in 16
bits, by twice what transformers itself is off in that dtype. A token may differ from the truth's choice only where two
such errors could swap the two.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from icot_perf.engines.hf import HfDecoder, HfRunner
from icot_perf.engines.runner import Phase, Request, Runner, not_a_number
from icot_perf.errors import ParityError
from icot_perf.models.network import load_module
from icot_perf.planning.rows import PreparedRow
from icot_perf.records.runs import Parity

_FLOAT32_SHARE = 1e-4


class Output(NamedTuple):
    example: int
    tokens: Sequence[int]
    logits: Tensor | None = None  # [token, vocabulary]; timed calls keep none


def record_output(runner: Runner, example: int, request: Request) -> Output:
    """Generate through the very graphs that are timed, keeping each token's logits."""
    rows = []

    @contextmanager
    def keep_logits(phase: Phase) -> Iterator[None]:
        yield
        rows.append(runner.logits().clone())

    with runner.observed_by(keep_logits):
        tokens = runner.generate(request)
    runner.settle()
    return Output(example, tokens, torch.stack(rows[: len(tokens)]).cpu())


def check_parity(
    entrant: PreparedRow, outputs: Sequence[Output], dtype: torch.dtype, device: torch.device, name: str
) -> Parity:
    """Raise `ParityError` unless rounding explains every difference."""
    modules = [load_module(network, dtype, torch.device("cpu")) for network in entrant.checkpoint.networks]
    truths = _follow(entrant, modules, outputs, dtype, torch.float32, device)
    allowed = _FLOAT32_SHARE * max(float(truth.abs().max()) for truth in truths)
    if dtype != torch.float32:
        rounded = _follow(entrant, modules, outputs, dtype, dtype, device)
        allowed += 2 * max(float((own - truth).abs().max()) for own, truth in zip(rounded, truths, strict=True))
    near_ties, errors = 0, []
    for output, truth in zip(outputs, truths, strict=True):
        error = torch.zeros(len(truth)) if output.logits is None else (output.logits - truth).abs().amax(dim=1)
        if entrant.method.banned_id is not None:
            truth[:, entrant.method.banned_id] = -torch.inf
        top, best = truth.max(dim=1)
        tokens = torch.tensor(output.tokens)
        margin = top - truth.gather(1, tokens[:, None].clamp(0, truth.shape[1] - 1))[:, 0]
        explained = (margin <= 2 * allowed) & (error <= allowed) & (tokens < truth.shape[1])
        if not explained.all():
            at = int((~explained).nonzero()[0])
            logit_error = "" if output.logits is None else f", and its logits are off by up to {error[at]:.3g}"
            raise ParityError(
                f"{name} diverges from transformers at generated token {at} of example {output.example}: it picked id "
                f"{output.tokens[at]} and the reference id {best[at]}, by a logit margin of {margin[at]:.3g}"
                f"{logit_error}. Rounding explains an error of {allowed:.3g} and twice that margin. "
                "No table is written: use --engine hf, and report this with your run.json."
            )
        near_ties += int((tokens != best).sum())
        errors += [] if output.logits is None else [float(error.max())]
    return Parity(sum(len(output.tokens) for output in outputs), near_ties, max(errors, default=None), allowed)


def _follow(
    entrant: PreparedRow,
    modules: Sequence[Any],
    outputs: Sequence[Output],
    stored: torch.dtype,
    computed: torch.dtype,
    device: torch.device,
) -> list[Tensor]:
    extras = {name: extra.read().to(stored).to(device, computed) for name, extra in entrant.checkpoint.extras.items()}
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(_streamed(module, computed, device))
        runner = HfRunner([HfDecoder(module, device) for module in modules], extras, entrant.workload(), device)
        logits = [runner.follow(entrant.requests[output.example], output.tokens).cpu().clone() for output in outputs]
    for rows in logits:
        if not (finite := rows.isfinite().all(dim=1)).all():
            raise not_a_number(int((~finite).nonzero()[0]))
    return logits


@contextmanager
def _streamed(model: Any, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Each layer's weights visit the device, in `dtype`, only while it runs: the reference needs no room there."""
    at_home = {parameter: parameter.data for parameter in model.parameters()}

    def bring(layer: Any, *_: object) -> None:
        for parameter in layer.parameters(recurse=False):
            parameter.data = at_home[parameter].to(device).to(dtype)  # in one call, the host would convert

    def send_back(layer: Any, *_: object) -> None:
        for parameter in layer.parameters(recurse=False):
            parameter.data = at_home[parameter]

    with ExitStack() as hooks:
        for layer in model.modules():
            for name, buffer in layer.named_buffers(recurse=False):
                setattr(layer, name, buffer.to(device))
            hooks.enter_context(layer.register_forward_pre_hook(bring))
            hooks.enter_context(layer.register_forward_hook(send_back))
        yield
