"""The trace pass. Code can stay slower after torch.profiler has run, so it waits until the whole run is timed."""

import gc
import gzip
import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch
from msgspec.structs import replace
from torch.profiler import ProfilerActivity, record_function

from icot_perf import store
from icot_perf.analysis import trace_events
from icot_perf.commands import notify
from icot_perf.engines.runner import Request, Runner
from icot_perf.errors import InputError
from icot_perf.machine.bandwidth import read_bandwidth
from icot_perf.machine.device import Device, open_device
from icot_perf.machine.environment import describe_environment
from icot_perf.measuring import probes, resuming
from icot_perf.measuring.loaded_row import LoadedRow
from icot_perf.models.architectures import ARCHITECTURES, unsupported
from icot_perf.models.network import Network
from icot_perf.models.weights import Copier
from icot_perf.planning.rows import PreparedGroup
from icot_perf.planning.turns import PlannedRow, describe_turn
from icot_perf.profile.run import measure, seat_study
from icot_perf.records.runs import Manifest, RowRecord, Trace
from icot_perf.records.study import Settings, Study

__all__ = ["measure_and_trace", "trace_on"]

TRACE_EXAMPLES, TRACE_TOKENS = 4, 16  # an eager step is a thousand events or more
_FOLDER = "traces"
_traced: list[Path] = []  # the runs that this process has traced


def measure_and_trace(study: Study, folder: Path) -> None:
    """The run, then its traces if the study asks for them. Either goes on from where it was interrupted."""
    try:
        stored = store.read_manifest(folder) if (folder / store.MANIFEST).is_file() else None
    except OSError as error:
        raise InputError(f"{folder} cannot be used for a run: {error.strerror}. Give another --out.") from error
    if not (stored and stored.study == study and stored.finished and stored.awaits_trace):
        if _traced:
            notify(f"This process has traced {_traced[-1]}, which can leave it slower. Measure in a fresh one.")
        measure(study, folder)
    if study.settings.trace:
        gc.collect()
        with open_device(study.settings) as bench:
            trace_on(bench, folder)


def trace_on(bench: Device, folder: Path) -> None:
    """Load each row of a finished run again, one at a time, and add its trace."""
    with store.hold(folder):
        manifest = store.read_manifest(folder)
        settings = manifest.study.settings
        plans = resuming.stored_turns(folder, manifest, seat_study(manifest.study, bench))
        environment = describe_environment(bench.device, bench.card.identity() if bench.card else None)
        resuming.check_unchanged(
            folder, manifest, environment, [describe_turn(plan, settings, bench) for plan in plans]
        )
        writer = store.RunWriter(folder, manifest)
        bandwidth = cache(lambda: read_bandwidth(bench.device))
        for index, (plan, turn) in enumerate(zip(plans, manifest.turns, strict=True)):
            for place, (seat, record) in enumerate(zip(plan.seats, turn.rows, strict=True)):
                if record.awaits_trace:
                    notify(f"Tracing {record.label} on {record.engine}")
                    name = re.sub(r"[^A-Za-z0-9]+", "-", f"{index}-{place}-{record.label[:40]}-{record.engine}")
                    path = folder / _FOLDER / f"{name}.json.gz"
                    traced = _with_trace(record, seat, plan.ready, settings, bench, path, bandwidth)
                    writer.commit(_with_contender(writer.manifest, index, place, traced))
                    gc.collect()
    _traced.append(folder)


def _with_contender(manifest: Manifest, index: int, place: int, record: RowRecord) -> Manifest:
    turn = manifest.turns[index]
    turn = replace(turn, rows=(*turn.rows[:place], record, *turn.rows[place + 1 :]))
    return replace(manifest, turns=(*manifest.turns[:index], turn, *manifest.turns[index + 1 :]))


def _with_trace(
    record: RowRecord,
    seat: PlannedRow,
    ready: PreparedGroup,
    settings: Settings,
    bench: Device,
    path: Path,
    bandwidth: Callable[[], float],
) -> RowRecord:
    if record.interpreted:
        return replace(record, trace_unavailable="the kernels ran in Triton's interpreter")
    try:
        measured = bandwidth()  # before the row takes its memory
        contestant = LoadedRow(seat, ready, settings, bench, {})
        contestant.warm_up()
        requests = probes.probe_order(seat.entrant.requests)[:TRACE_EXAMPLES]
        trace = _record(contestant.runner, requests, record.hidden_passes > 0, bench.device, path)
    except (OSError, RuntimeError, MemoryError, ValueError) as error:  # the timed rounds stand without a trace
        return replace(record, trace_unavailable=f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
    if trace is None:
        path.unlink()
        hint = "; CUPTI may be missing, in use by another tool, or not permitted" if bench.device.type == "cuda" else ""
        return replace(record, trace_unavailable=f"the profiler recorded no work on the device{hint}")
    step_ns = record.phases.decode_step_ns if record.phases else None
    step_bytes = _bytes_per_token(seat.entrant.checkpoint.network, getattr(torch, ready.dtype))
    achieved = 1e9 * step_bytes / step_ns if step_bytes and step_ns else None
    return replace(record, trace=replace(trace, achieved_bytes_per_s=achieved, measured_bytes_per_s=measured))


def _record(
    runner: Runner, requests: Sequence[Request], hidden: bool, device: torch.device, path: Path
) -> Trace | None:
    on_gpu = device.type == "cuda"
    names = {"opening": trace_events.PREFILL_AND_HIDDEN if hidden else trace_events.PREFILL, "step": trace_events.STEP}
    requests = [request._replace(max_new_tokens=min(request.max_new_tokens, TRACE_TOKENS)) for request in requests]
    tokens = []
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profiler:
        with record_function("warm-up"):  # the profiler's first records are slow
            runner.generate(requests[0]._replace(max_new_tokens=min(requests[0].max_new_tokens, 2)))
            runner.settle()
        with runner.observed_by(lambda phase: record_function(names[phase])):
            for request in requests:
                with record_function(trace_events.EXAMPLE):
                    tokens.append(len(runner.generate(request)))
                runner.settle()
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
    with gzip.open(path, "rt", encoding="utf-8", errors="replace") as file:
        events = json.load(file, strict=False)["traceEvents"]
    return trace_events.summarize_events(events, tokens, on_gpu, f"{_FOLDER}/{path.name}")


def _bytes_per_token(network: Network, dtype: torch.dtype) -> int | None:
    """None for an architecture whose operations we do not know."""
    if unsupported(network.config):
        return None
    copier = Copier(network.tensors, dtype, torch.device("meta"))
    return ARCHITECTURES[network.config.model_type].pack(network.config, copier, network.context).bytes_per_token()
