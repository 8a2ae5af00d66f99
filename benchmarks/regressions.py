"""Plant faults in real runs on the CPU, and check that `compare` names each. Then count its false alarms.

    python -m benchmarks.regressions --out runs/regressions

Every run is a process of its own, forked once the libraries are imported, and its fault is set or patched in there.
Exits 1 if a top finding misses its fault, or more than 5% of identical pairs are called regressed or improved.
It needs a checkout with the test extra, Linux, a C compiler, and two idle cores.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import tabulate
import torch

from icot_perf.analysis.diagnosis.results import Comparison
from icot_perf.compare import compare
from icot_perf.engines.hf import HfRunner
from icot_perf.engines.hf_decoder import HfDecoder
from icot_perf.machine.environment import describe_environment
from icot_perf.machine.nvml import CardReader, open_card
from icot_perf.models.shapes import SHAPES
from icot_perf.profile.run import measure
from icot_perf.studies.options import Options, resolve_study

FALSE_ALARMS_ALLOWED = 0.05
SMALL: Options = {"model": "random:tiny", "task": "synthetic:11:8", "limit": 30}
# Arithmetic, not Python, sets this one's speed, as threads and dtypes need.
WIDE: Options = {"model": "random:wide", "task": "synthetic:384:2", "limit": 10}
WIDE_SHAPE = {"model_type": "gpt2", "n_layer": 2, "n_embd": 768, "n_head": 12, "vocab_size": 512}
COMMON: Options = {"engines": "hf", "device": "cpu", "threads": 1}

Patch = Callable[[], AbstractContextManager[CardReader | None]]


class Setup(NamedTuple):
    options: Options
    patched: Patch = nullcontext


class Case(NamedTuple):
    name: str
    kind: str  # of the finding that must come first
    old: Setup
    new: Setup
    word: str = ""  # that its title must hold
    verdicts: tuple[str, ...] = ("regressed",)


def spin(seconds: float) -> None:
    """A sleep would let the core idle, and slow what follows it too."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


@contextmanager
def stretched(owner: type, method: str, factor: float, when: Callable[..., bool] = lambda *_: True) -> Iterator[None]:
    """Make a method take `factor` times as long, on a machine of any speed."""
    original = getattr(owner, method)

    def slower(self: object, *arguments: Any) -> Any:
        start = time.perf_counter()
        result = original(self, *arguments)
        if when(*arguments):
            spin((factor - 1) * (time.perf_counter() - start))
        return result

    with patch.object(owner, method, slower):
        yield


@contextmanager
def slow_tanh() -> Iterator[None]:
    """Replaces the CPU kernel of the one operator, which GPT-2's activation calls once in each block."""

    def tanh(x: torch.Tensor) -> torch.Tensor:
        spin(500e-6)
        return torch.from_numpy(np.tanh(x.numpy()))

    library = torch.library.Library("aten", "IMPL")
    library.impl("tanh", tanh, "CPU")
    yield


@contextmanager
def card(*, throttled: bool) -> Iterator[CardReader]:
    """The real NVML binding on the tests' stand-in. No card slows this CPU, so the passes are stretched with it."""
    stand_in = importlib.import_module("tests.machine.nvml_stand_in")
    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in.stand_in(folder) as nvml,
        closing(open_card(stand_in.CUDA_UUID)) as reader,
        stretched(HfDecoder, "feed", 2.0 if throttled else 1.0),
        patch("icot_perf.measuring.probes.ENERGY_SECONDS", 0.2),  # the stand-in's joules are of no interest
    ):
        if throttled:
            nvml.script(clock_event_reasons=stand_in.POWER_CAP, sm_clock_mhz=660)
        yield reader


def small(patched: Patch) -> tuple[Setup, Setup]:
    return Setup(SMALL), Setup(SMALL, patched)


TRACED: Options = {**SMALL, "trace": True}
CASES = (
    Case("longer-outputs", "tokens", Setup({**SMALL, "max_new_tokens": 4}), Setup(SMALL)),
    Case("host-delay", "host", *small(lambda: stretched(HfRunner, "generate", 2.0))),
    Case("slower-decode", "decode", *small(lambda: stretched(HfDecoder, "feed", 2.0, lambda ids: len(ids) == 1))),
    Case("slower-prefill", "prefill", *small(lambda: stretched(HfDecoder, "prefill", 8.0))),
    Case("slow-operator", "kernel", Setup(TRACED), Setup(TRACED, slow_tanh), word="aten::tanh"),
    Case("fewer-threads", "threads", Setup({**WIDE, "threads": 2}), Setup(WIDE)),
    # Which of the two is faster depends on the processor.
    Case("another-dtype", "dtype", Setup({**WIDE, "dtype": "bfloat16"}), Setup(WIDE), "", ("regressed", "improved")),
    Case(
        "throttling",
        "throttling",
        Setup(SMALL, lambda: card(throttled=False)),
        Setup(SMALL, lambda: card(throttled=True)),
    ),
)


def one_run(setup: Setup, folder: Path, log: Path) -> None:
    """The body of a child process."""
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    study = resolve_study(None, COMMON | setup.options).study
    with (
        patch.dict(SHAPES, wide=WIDE_SHAPE),
        setup.patched() as reader,
        patch("icot_perf.machine.device.card_reader", lambda _: nullcontext(reader)),
    ):
        measure(study, folder)


def measure_pair(old: Setup, new: Setup, folder: Path, processes: int) -> None:
    """All old runs and then all new ones, as two calls of `profile --processes` would make them."""
    print(f"Measuring {folder}", file=sys.stderr, flush=True)
    folder.mkdir(parents=True)
    for side, setup in (("old", old), ("new", new)):
        for number in range(1, processes + 1):
            arguments = setup, folder / side / f"process-{number:02d}", folder / "log.txt"
            child = multiprocessing.get_context("fork").Process(target=one_run, args=arguments)
            child.start()
            child.join()
            if child.exitcode:
                sys.exit(f"A run failed: see {folder / 'log.txt'}.")


def fault_line(case: Case, found: Comparison) -> tuple[str, ...]:
    top, latency = found.findings[0] if found.findings else None, found.rows[0].latency
    named = top is not None and top.kind == case.kind and case.word in top.title and found.verdict in case.verdicts
    share = f" ({'up to ' * top.at_most}{top.share:.0%})" if top and top.share else ""
    change = f" {latency.change:+.0%}" if latency else ""
    return case.name, found.verdict + change, top.title + share if top else "none", "ok" if named else "MISS"


def alarm_line(name: str, comparisons: Sequence[Comparison]) -> tuple[str, ...]:
    verdicts = Counter(found.verdict for found in comparisons)
    alarms = verdicts["regressed"] + verdicts["improved"]
    return (
        name,
        ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()),
        f"{alarms} false alarms in {len(comparisons)} pairs ({alarms / len(comparisons):.1%})",
        "ok" if alarms <= FALSE_ALARMS_ALLOWED * len(comparisons) else "MISS",
    )


def identical_lines(out: Path, pairs: int, processes: int) -> Iterator[tuple[str, ...]]:
    """The same runs also give pairs with one run a side, and no run is in two of those."""
    folders = [out / f"identical-{number:02d}" for number in range(1, pairs + 1)]
    for folder in folders:
        measure_pair(Setup(SMALL), Setup(SMALL), folder, processes)
    yield alarm_line(f"identical, {processes} a side", [compare(one / "old", one / "new") for one in folders])
    if processes > 1:
        alone = [compare(run, one / "new" / run.name) for one in folders for run in sorted((one / "old").iterdir())]
        yield alarm_line("identical, 1 a side", alone)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new folder, which keeps all runs")
    parser.add_argument("--cases", nargs="*", choices=[case.name for case in CASES], help="default: all")
    parser.add_argument("--pairs", type=int, default=20, help="of identical runs (default: 20)")
    parser.add_argument("--processes", type=int, default=5, help="runs a side (default: 5)")
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists. Give --out a new folder.")
    if arguments.pairs < 0 or arguments.processes < 1:
        parser.error("--pairs must be at least 0, and --processes at least 1.")
    return arguments


def main() -> None:
    arguments, started = parse_arguments(), time.monotonic()
    for module in ("torch._dynamo", "transformers.models.gpt2.modeling_gpt2", "icot_perf.methods"):
        importlib.import_module(module)  # once, not in every child
    environment = describe_environment(torch.device("cpu"), None)
    gc.freeze()  # or each child's collector copies the parent's whole heap
    lines = []
    for case in (case for case in CASES if arguments.cases is None or case.name in arguments.cases):
        folder = arguments.out / case.name
        measure_pair(case.old, case.new, folder, arguments.processes)
        lines.append(fault_line(case, compare(folder / "old", folder / "new")))
    if arguments.pairs:
        lines += identical_lines(arguments.out, arguments.pairs, arguments.processes)
    gc.unfreeze()  # Triton reports what is still frozen at exit as leaked
    print(tabulate.tabulate(lines, ("Case", "Verdict", "Top finding", "Result"), "pipe"))
    versions = ", ".join(f"{name} {environment.versions[name]}" for name in ("torch", "transformers"))
    print(f"\n{environment.cpu}, {os.cpu_count()} cores; {versions}; {time.monotonic() - started:.0f} s.")
    sys.exit(any(line[-1] != "ok" for line in lines))


if __name__ == "__main__":
    main()
