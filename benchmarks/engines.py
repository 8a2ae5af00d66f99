"""The engines beside their peers: interleaved on the same prompts, at the same thread count, with tokens checked.

    python benchmarks/engines.py --model openai-community/gpt2

Each contender lives in a process of its own, so that its peak memory and its thread pool are its own. Figures are
medians. Exits 1 if a contender fails, or gives a token that rounding cannot explain.
"""

import sys
from pathlib import Path

if __name__ == "__main__":  # or this folder's kernels.py would shadow a package that transformers imports
    sys.path[0] = str(Path(__file__).parents[1])

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import tabulate
import torch

from benchmarks import peers
from benchmarks.workloads import WORKLOADS, model_parser, peak_host_bytes, ready_workloads
from icot_perf.analysis.schedule import round_order
from icot_perf.engines import ENGINES
from icot_perf.engines.runner import Runner
from icot_perf.errors import ParityError
from icot_perf.machine.bandwidth import read_bandwidth
from icot_perf.machine.environment import describe_environment
from icot_perf.measuring.clock import Call, time_calls
from icot_perf.measuring.parity import Output, check_parity
from icot_perf.models.architectures import ARCHITECTURES
from icot_perf.models.network import Network
from icot_perf.models.weights import Copier
from icot_perf.planning.rows import PreparedRow

CONTENDERS = ("generate", "generate-static", "ctranslate2", "hf", "compiled", "triton", "triton-pdl")
_COLUMNS = {
    "workload": ("Workload", ""),
    "contender": ("Contender", ""),
    "examples_per_s": ("Examples/s", ".4g"),
    "us_per_token": ("µs a token", ",.0f"),
    "prefill_ms": ("Prefill ms", ".2f"),
    "share_of_limit": ("Of the limit", ".0%"),
    "over_generate": ("× generate", ".2f"),
    "peak_memory_mb": ("Peak MB", ",.0f"),
    "tokens": ("Tokens", ""),
}
_worker: list[tuple[PreparedRow, Runner]] = []  # in a contender's process: one pair for each workload


def _entrants(options: argparse.Namespace) -> list[PreparedRow]:
    lengths = [WORKLOADS.get(name) or tuple(map(int, name.split(":"))) for name in options.workload]
    groups = ready_workloads(options.model, options.dtype, lengths, options.examples)  # type: ignore[arg-type]
    return [group.rows[0] for group in groups]


def _engine(name: str, device: torch.device) -> Any:
    return ENGINES[name.removesuffix("-pdl")](device, pdl=name.endswith("-pdl"))


def _obstacle(name: str, network: Network, dtype: torch.dtype, device: torch.device) -> str | None:
    if name == "ctranslate2":
        if find_spec("ctranslate2") is None:
            return "missing (pip install ctranslate2)"
        return None if device.type == "cpu" and dtype == torch.float32 else "compared only on a CPU in float32"
    return None if name.startswith("generate") else _engine(name, device).obstacle([network], dtype)


def _start(name: str, options: argparse.Namespace, scratch: Path) -> None:
    """In the contender's process: load, then run every workload until nothing is left to compile."""
    torch.set_num_threads(options.threads)
    device, dtype, entrants = torch.device(options.device), getattr(torch, options.dtype), _entrants(options)
    network = entrants[0].checkpoint.network
    runners: list[Runner]
    if name == "ctranslate2":
        runners = [peers.CTranslate2(scratch / "model")] * len(entrants)
    elif name.startswith("generate"):
        runners = [peers.Generate(network, dtype, device, static=name.endswith("static"))] * len(entrants)
    else:
        engine = _engine(name, device)
        weights = engine.load(network, dtype)
        runners = [engine.runner([weights], {}, entrant.workload()) for entrant in entrants]
    _worker[:] = zip(entrants, runners, strict=True)
    for entrant, runner in sorted(_worker, key=lambda pair: -pair[0].workload().positions):
        request = entrant.requests[0]
        # A static cache takes its size from the request, and its graphs are recorded on the third call.
        tokens = request.max_new_tokens if name == "generate-static" else min(4, request.max_new_tokens)
        for count in [tokens] * (3 if device.type == "cuda" else 1) + [1]:
            runner.generate(request._replace(max_new_tokens=count))


def _call(workload: int, example: int) -> list[Call]:
    """A whole example, then its first token alone. An uncounted call first wakes the threads and the clocks."""
    entrant, runner = _worker[workload]
    request = entrant.requests[example]
    first_token = request._replace(max_new_tokens=1)
    return time_calls(runner, [first_token, request, first_token])[1:]


def _peak_bytes(device: str) -> int:
    return peak_host_bytes() if device == "cpu" else torch.cuda.max_memory_allocated(device)


class _Measured(NamedTuple):
    calls: list[dict[str, list[list[Call]]]]  # by workload, contender and example
    bandwidths: list[float]  # by workload: read between its examples, since a shared host's varies
    peak_bytes: dict[str, int]
    failures: list[str]


def _measure(names: list[str], options: argparse.Namespace, network: Network) -> _Measured:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if "ctranslate2" in names:
            peers.convert_for_ctranslate2(network, scratch)
        spawn = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        starts = {name: pool.submit(_start, name, options, scratch) for name, pool in pools.items()}
        failures = [f"{name} failed: {error!r}" for name, start in starts.items() if (error := start.exception())]
        live = [name for name in names if starts[name].exception() is None]
        measured = _Measured([{name: [] for name in live} for _ in options.workload], [], {}, failures)
        for workload, by_name in enumerate(measured.calls):
            bandwidths = []
            for example in range(options.examples):
                bandwidths.append(read_bandwidth(torch.device(options.device)))
                for name in (live[place] for place in round_order(len(live), example)):
                    time.sleep(0.02)  # until the last process's threads stop spinning
                    by_name[name].append(pools[name].submit(_call, workload, example).result())
            measured.bandwidths.append(median(bandwidths))
        measured.peak_bytes.update({name: pools[name].submit(_peak_bytes, options.device).result() for name in live})
        return measured


def _token_verdict(
    entrant: PreparedRow, calls: dict[str, list[list[Call]]], name: str, options: argparse.Namespace
) -> str:
    """Against the first contender's. Where they differ, the parity gate judges both."""
    first = next(iter(calls))
    outputs = {
        key: [Output(index, whole.tokens) for index, (whole, _) in enumerate(calls[key])] for key in (first, name)
    }
    if any(len(output.tokens) != entrant.requests[0].max_new_tokens for output in outputs[name]):
        return "WRONG: length"
    differing = [out for pair in zip(outputs[first], outputs[name], strict=True) if pair[0] != pair[1] for out in pair]
    if not differing:
        return "same"
    try:
        check_parity(entrant, differing[:6], getattr(torch, options.dtype), torch.device(options.device), name)
    except ParityError as error:
        print(error, file=sys.stderr)
        return "WRONG"
    return f"near-ties in {len(differing) // 2}"


def _figures(calls: list[list[Call]], generate: list[list[Call]] | None, token_floor_ns: float) -> dict[str, Any]:
    whole, first = (median(pair[index].latency_ns for pair in calls) for index in (0, 1))
    tokens = len(calls[0][0].tokens)
    return {
        "examples_per_s": 1e9 / whole,
        "us_per_token": (whole - first) / (tokens - 1) / 1e3 if tokens > 1 else None,
        "prefill_ms": first / 1e6,
        "share_of_limit": tokens * token_floor_ns / whole,
        "over_generate": generate and median(pair[0].latency_ns for pair in generate) / whole,
    }


def compare_contenders(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(options.threads)
    device, dtype, entrants = torch.device(options.device), getattr(torch, options.dtype), _entrants(options)
    network = entrants[0].checkpoint.network
    left_out = {name: why for name in options.contender if (why := _obstacle(name, network, dtype, device))}
    names = [name for name in options.contender if name not in left_out]
    calls, bandwidths, peaks, failures = _measure(names, options, network)
    copier = Copier(network.tensors, dtype, torch.device("meta"))
    token_bytes = ARCHITECTURES[network.config.model_type].pack(network.config, copier, 1).bytes_per_token()
    rows = []
    for workload, entrant, by_name, bandwidth in zip(options.workload, entrants, calls, bandwidths, strict=True):
        for name, own in by_name.items():
            row = {"workload": workload, "contender": name, "peak_memory_mb": peaks[name] / 1e6}
            if not (name.startswith("triton") and device.type == "cpu"):  # the interpreter's time means nothing
                row |= _figures(own, by_name.get("generate"), 1e9 * token_bytes / bandwidth)
            rows.append(row | {"tokens": _token_verdict(entrant, by_name, name, options)})
    failures += [
        f"{row['contender']} gave wrong tokens on {row['workload']}" for row in rows if "WRONG" in str(row["tokens"])
    ]
    environment = describe_environment(device, None)
    setting = {key: getattr(options, key) for key in ("model", "dtype", "threads", "examples")}
    setting |= {"device": environment.device_name, "versions": environment.versions}
    limits = {"gb_per_s": [round(bandwidth / 1e9, 1) for bandwidth in bandwidths], "token_mb": token_bytes / 1e6}
    return setting | limits | {"rows": rows, "left_out": left_out, "failures": failures}


def main() -> int:
    parser = model_parser(__doc__)
    parser.add_argument("--workload", nargs="+", default=list(WORKLOADS), help=f"{', '.join(WORKLOADS)}, or P:G")
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--examples", type=int, default=20 if torch.cuda.is_available() else 4)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    result = compare_contenders(options)
    if options.json:
        options.json.write_text(json.dumps(result, indent=1))
    print("{model} in {dtype} on {device}, {threads} threads, {examples} examples.".format(**result))
    print(
        "The limit: {token_mb:,.0f} MB a token at {gb_per_s} GB/s, as measured during each workload.\n".format(**result)
    )
    cells = [
        ["" if row.get(key) is None else format(row[key], spec) for key, (_, spec) in _COLUMNS.items()]
        for row in result["rows"]
    ]
    print(tabulate.tabulate(cells, [title for title, _ in _COLUMNS.values()], tablefmt="github", disable_numparse=True))
    print("", *(f"{name}: {why}" for name, why in result["left_out"].items()), *result["failures"], sep="\n")
    return int(bool(result["failures"]))


if __name__ == "__main__":
    sys.exit(main())
