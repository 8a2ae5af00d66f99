"""The stages of gpu_check.py.

A stage raises if it finds a fault. Its figures go to its folder as they come. In a rehearsal the same code runs on a
tiny model, PDL stays off, and no time is reported.
"""

import itertools
import json
import math
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import msgspec
import torch

from benchmarks.workloads import plan_workload
from icot_perf.check import check as check_engines
from icot_perf.checking.trial import require_repeats
from icot_perf.engines.graphs import Capturer
from icot_perf.errors import RunError
from icot_perf.machine.bandwidth import read_bandwidth
from icot_perf.measuring.loaded_row import LoadedRow
from icot_perf.measuring.parity import record_output
from icot_perf.models.layouts import open_checkpoint
from icot_perf.models.packing import pack
from icot_perf.planning.engines import Subject
from icot_perf.profile import profile
from icot_perf.records.engines import Candidate
from icot_perf.records.runs import RowRecord
from icot_perf.store import read_manifest
from icot_perf.tune import tune as tune_tiles

RESULT = "result.json"
Figures = Iterator[tuple[str, Any]]

# What a decode step must reach on an H100 in bfloat16, in µs.
TARGETS = {"gpt2": 200, "gpt2-medium": 450, "phi-3-mini": 2900, "mistral-7b": 5300}
_DTYPES = ("bfloat16", "float32")
_METHODS: dict[str, dict[str, Any]] = {
    "icot-si": {},
    "no-cot": {},
    "explicit-cot": {},
    "icot-kd": {},
    "coconut": {"latents": 6},
    "codi": {"latents": 6},
    "pause": {"latents": 6},
}


class Setting(NamedTuple):
    device: torch.device
    folder: Path

    @property
    def on_card(self) -> bool:
        return self.device.type == "cuda"

    @property
    def pdl_modes(self) -> list[bool]:
        return [False, True] if self.on_card and torch.cuda.get_device_capability(self.device) >= (9, 0) else [False]

    def pick(self, on_card: Any, in_rehearsal: Any) -> Any:
        return on_card if self.on_card else in_rehearsal

    def model(self, shape: str = "gpt2") -> str:
        return f"random:{self.pick(shape, 'tiny')}"

    def load(self, dtype: str, lengths: tuple[int, int], examples: int, pdl: bool, tuned: bool = True) -> LoadedRow:
        checkpoint = open_checkpoint(self.model())
        subject = Subject(checkpoint.networks, getattr(torch, dtype), self.device)
        planned = plan_workload(checkpoint, subject, Candidate("triton", pdl), lengths, examples)
        if not tuned:
            planned.choice.tuned_tiles.clear()
        return LoadedRow(planned, self.device, {})

    def profile(self, name: str, limit: int, shape: str = "gpt2", **options: Any) -> tuple[dict[str, Any], RowRecord]:
        """4 × 4 through `profile`, gate and NVML included. The run folder stays in the archive."""
        task, limit = self.pick(("mult:4", limit), ("synthetic:3:2", 1))
        out, device = self.folder / name, str(self.device)
        (row,) = profile(model=self.model(shape), task=task, limit=limit, device=device, out=out, **options).rows
        if row.failure:
            raise RunError(f"{name}: {row.failure}")
        record = read_manifest(out).turns[0].rows[0]
        step_us = record.phases and record.phases.decode_step_ns and record.phases.decode_step_ns / 1e3
        figures = {"engine": str(record.choice.taken), "examples_per_s": row.examples_per_s, "us_per_token": step_us}
        return figures, record


class Stage(NamedTuple):
    run: Callable[[Setting], Figures]
    limit_s: float
    timed: bool  # it has the card to itself; stages that only check values run side by side
    default: bool = True


def record_stage(stage: Stage, setting: Setting) -> None:
    figures = {"device": torch.cuda.get_device_name(setting.device) if setting.on_card else "cpu"}
    for key, value in stage.run(setting):
        figures[key] = value
        (setting.folder / RESULT).write_bytes(msgspec.json.encode(figures))


def _python(*arguments: object, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, sys.executable, *map(str, arguments)], check=True)


def tests(setting: Setting) -> Figures:
    """The kernels against their references, and the triton engine's contract, in real CUDA graphs."""
    selection = setting.pick(
        ["-n", "6", "-k", "not compiled and not every_engine"], ["-k", "test_a_banned_id and triton"]
    )
    files = ("tests/kernels/test_values.py", "tests/engines/test_contract.py", "tests/methods/test_adaptive.py")
    _python("-m", "pytest", "-q", "-p", "no:cacheprovider", *selection, *files)
    yield "files", files


def compiled_tests(setting: Setting) -> Figures:
    """The compiled engine's contract, which Inductor's tuning makes slow."""
    selection = setting.pick(["-n", "8", "-k", "compiled"], ["-k", "test_a_banned_id and compiled"])
    _python("-m", "pytest", "-q", "-p", "no:cacheprovider", *selection, "tests/engines/test_contract.py")
    yield "passed", True


def parity(setting: Setting, dtype: str) -> Figures:
    """Every logit of whole outputs against transformers' at a real shape, across every span of attention."""
    for lengths, pdl in itertools.product(setting.pick([(11, 130), (184, 120)], [(3, 2)]), setting.pdl_modes):
        row = setting.load(dtype, lengths, 1, pdl)
        yield f"{lengths}, pdl {pdl}", row.parity_of([record_output(row.runner, 0, row.prepared.requests[0])])


def methods(setting: Setting, dtype: str) -> Figures:
    """Every method through `profile`, whose gate compares it with transformers."""
    for (method, options), pdl in itertools.product(_METHODS.items(), setting.pdl_modes):
        options = setting.pick(options, dict.fromkeys(options, 1)) | {"method": method, "dtype": dtype, "pdl": pdl}
        name = f"{method}-pdl-{'on' if pdl else 'off'}"
        # Other stages share the card, so no time and no energy would mean anything.
        with patch.multiple("icot_perf.measuring.probes", ENERGY_SECONDS=0.01, PHASE_CALLS=1):
            _, record = setting.profile(name, 2, engines="triton", rounds=1, retries=0, **options)
        shutil.rmtree(setting.folder / name)
        yield name, record.parity_before


def pdl(setting: Setting) -> Figures:
    """With PDL on, every logit of hundreds of calls equals, bit for bit, what the same tiles give with PDL off."""
    for dtype in _DTYPES:
        lengths, examples = setting.pick(((21, 23), 20), ((3, 2), 1))
        off, on = (setting.load(dtype, lengths, examples, mode, tuned=False) for mode in (False, setting.pdl_modes[-1]))
        expected = [record_output(off.runner, *pair) for pair in enumerate(off.prepared.requests)]
        yield f"identical_calls, {dtype}", require_repeats(on.runner, on.prepared.requests, expected, examples)
    yield "pdl_was_on", setting.pdl_modes[-1]


def sanitizer(setting: Setting) -> Figures:
    """compute-sanitizer's memcheck over the kernels' tests, with an allocation to each tensor."""
    if setting.on_card and shutil.which("compute-sanitizer") is None:
        raise RunError("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    prefix = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode", "1")
    selection = setting.pick("bfloat16 or test_pick", "test_embed")
    arguments = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, "tests/kernels/test_values.py")
    _python(*arguments, prefix=setting.pick(prefix, ()))
    yield "sanitized", setting.on_card


def floors(setting: Setting) -> Figures:
    """The two floors under a step: memory bandwidth, and GPT-2's launches with their real grids but next to no data."""
    from icot_kernels.launch import Launch
    from icot_kernels.matvec import MatvecTile, matvec
    from icot_kernels.operands import Linear
    from icot_kernels.tiles import GpuTiles
    from icot_perf.engines.launches import list_launches
    from icot_perf.tuning.trials import replay_us

    yield "gb_per_s", read_bandwidth(setting.device) / 1e9
    step = list_launches(pack(open_checkpoint(setting.model()).network, torch.bfloat16), GpuTiles(), False).step
    grids = [(math.prod(one.grid), one.warps) for one in step[: setting.pick(None, 2)] if isinstance(one, Launch)]
    most = max(programs for programs, _ in grids)
    x, out, weight = (torch.ones(shape, device=setting.device) for shape in ((16,), (most,), (most, 16)))
    for mode in setting.pdl_modes:
        launches = [
            matvec(x, Linear(weight[:count]), out, MatvecTile(1, 1, 16, warps), pdl=mode) for count, warps in grids
        ]
        replay = Capturer(setting.device).capture(partial(_run_all, launches))
        yield f"{len(grids)}_launches_us, pdl {mode}", replay_us(replay) if setting.on_card else None


def _run_all(launches: list[Any]) -> None:
    for launch in launches:
        launch.run()


def check(setting: Setting) -> Figures:
    """`icot-perf check`, and then `auto`, which must take what that chose."""
    result = check_engines(
        setting.model(), dtype="bfloat16", device=str(setting.device), time_limit=setting.pick(150, None)
    )
    yield "check", [msgspec.structs.replace(trial, log="") if trial.ok else trial for trial in result.engines]
    if failed := [str(trial.candidate) for trial in result.engines if not trial.ok and trial.seconds is not None]:
        raise RunError(f"These failed the check: {', '.join(failed)}.")
    figures, record = setting.profile("auto", 1000, dtype="bfloat16")
    yield "auto", figures
    if record.choice.taken != Candidate(str(result.chosen), result.chosen_pdl):
        raise RunError(f"The check chose {result.chosen}, and auto took {record.choice.taken}.")


def tune(setting: Setting) -> Figures:
    """A short `icot-perf tune` of a shape that ships untuned, and a run that must use and record its tiles."""
    if not setting.on_card:  # the search compiles for a card, which a process that interprets cannot do
        yield "tuned", False
        return
    mode = setting.pdl_modes[-1]
    (tuning,) = tune_tiles("random:tiny", dtype="bfloat16", device=str(setting.device), pdl=mode, budget=15)
    yield "phases_us", tuning.phases_us
    _, record = setting.profile("tuned", 20, "tiny", dtype="bfloat16", engines="triton", pdl=mode)
    if not tuning.tiles or record.choice.tuned_tiles != tuning.tiles:
        raise RunError("The run did not use the tiles that were tuned.")


def end_to_end(setting: Setting, shape: str) -> Figures:
    yield "target_us_in_bfloat16", TARGETS[shape]
    for dtype, mode in itertools.product(_DTYPES if "gpt2" in shape else _DTYPES[:1], reversed(setting.pdl_modes)):
        name, limit = f"{dtype}-pdl-{'on' if mode else 'off'}", 200 if "gpt2" in shape else 30
        yield name, setting.profile(name, limit, shape, engines="triton", dtype=dtype, pdl=mode)[0]


def engines(setting: Setting, shape: str) -> Figures:
    """The engines side by side with their peers. A fifth copy of a 7B model would not fit."""
    path, is_small = setting.folder / "engines.json", "gpt2" in shape
    ours = ["triton", "triton-pdl"][: len(setting.pdl_modes)]
    on_card = ["--workload", "4x4", "--examples", "40" if is_small else "10"]
    on_card += ["--contender", "generate", "generate-static", "vllm", "compiled", *(ours if is_small else ours[-1:])]
    choice = setting.pick(on_card, ["--workload", "3:2", "--examples", "1", "--contender", "generate", "triton"])
    _python("benchmarks/engines.py", "--model", setting.model(shape), "--json", path, *choice)
    yield "engines", json.loads(path.read_text())


def kernels(setting: Setting) -> Figures:
    """Each kernel against cuBLAS or SDPA. The tables are in the log."""
    for shape in setting.pick(list(TARGETS), ["tiny"]):
        print(f"\n{shape}")
        _python("benchmarks/kernels.py", "--model", f"random:{shape}")
        yield shape, "done"


_LARGER = ("gpt2-medium", "phi-3-mini", "mistral-7b")
STAGES = {
    "tests": Stage(tests, 300, timed=False),
    **{f"parity-{one}": Stage(partial(parity, dtype=one), 300, timed=False) for one in (*_DTYPES, "float16")},
    **{f"methods-{one}": Stage(partial(methods, dtype=one), 300, timed=False) for one in _DTYPES},
    "pdl": Stage(pdl, 300, timed=False),
    "compiled-tests": Stage(compiled_tests, 900, timed=False, default=False),
    "sanitizer": Stage(sanitizer, 600, timed=False, default=False),
    "floors": Stage(floors, 60, timed=True),
    "gpt2": Stage(partial(end_to_end, shape="gpt2"), 180, timed=True),
    "check": Stage(check, 700, timed=True),
    "engines": Stage(partial(engines, shape="gpt2"), 300, timed=True),
    "tune": Stage(tune, 180, timed=True),
    "kernels": Stage(kernels, 300, timed=True, default=False),
    **{one: Stage(partial(end_to_end, shape=one), 600, timed=True, default=False) for one in _LARGER},
    **{f"{one}-engines": Stage(partial(engines, shape=one), 600, timed=True, default=False) for one in _LARGER},
}
