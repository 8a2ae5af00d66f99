"""The stages of gpu_check.py, each run as `python -m benchmarks.gpu_stages NAME DEVICE FOLDER`.

A stage raises if it finds a fault. Its figures go to FOLDER/result.json as they come. In a rehearsal the same code runs
on a tiny model, PDL stays off, and no time is reported.
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import msgspec
import torch

from benchmarks.workloads import ready_workloads
from icot_perf.engines.graphs import Capturer
from icot_perf.engines.triton import TritonEngine
from icot_perf.machine.bandwidth import read_bandwidth
from icot_perf.measuring.parity import check_parity, record_output
from icot_perf.profile import profile
from icot_perf.store import read_manifest

Figures = Iterator[tuple[str, Any]]

# What a decode step must reach on an H100 in bfloat16, in µs.
TARGETS = {"gpt2": 200, "gpt2-medium": 450, "phi-3-mini": 2900, "mistral-7b": 5300}
_METHODS: dict[str, dict[str, Any]] = {
    "icot-si": {},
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


def _python(*arguments: object, prefix: tuple[str, ...] = ()) -> None:
    subprocess.run([*prefix, sys.executable, *map(str, arguments)], check=True)


def tests(setting: Setting) -> Figures:
    """The kernels against their references, and the engines' contract, in real CUDA graphs."""
    selection = setting.pick(["-n", "8"], ["-k", "test_embed or (test_a_banned_id and triton)"])
    files = ("tests/kernels/test_values.py", "tests/engines/test_contract.py")
    _python("-m", "pytest", "-q", "-p", "no:cacheprovider", *selection, *files)
    yield "files", files


def parity(setting: Setting) -> Figures:
    """Logits against transformers' at a real shape, in every dtype, with PDL off, past the first attention tile."""
    for dtype in ("float32", "bfloat16", "float16"):
        for group in ready_workloads(setting.model(), dtype, setting.pick([(11, 13), (184, 120)], [(3, 2)]), 1):
            entrant, engine, kind = group.rows[0], TritonEngine(setting.device), getattr(torch, dtype)
            runner = engine.runner([engine.load(entrant.checkpoint.network, kind)], {}, entrant.workload())
            output = record_output(runner, 0, entrant.requests[0])
            yield f"{dtype} {group.group.task}", check_parity(entrant, [output], kind, setting.device, "triton")


def methods(setting: Setting) -> Figures:
    """Every method through `profile`, whose gate compares it with transformers."""
    for method, options in _METHODS.items():
        (row,) = profile(
            model=setting.model(),
            method=method,
            task=setting.pick("mult:4", "synthetic:3:2"),
            engines="triton",
            device=str(setting.device),
            dtype="float32",
            pdl=setting.pdl_modes[-1],
            limit=setting.pick(10, 1),
            out=setting.folder / method,
            **setting.pick(options, dict.fromkeys(options, 1)),
        ).rows
        if row.failure:
            raise SystemExit(f"{method}: {row.failure}")
        yield method, read_manifest(setting.folder / method).turns[0].rows[0].parity_before


def pdl(setting: Setting) -> Figures:
    """With PDL on, every logit of hundreds of calls equals, bit for bit, what it is with PDL off."""
    (group,) = ready_workloads(setting.model(), "bfloat16", [setting.pick((21, 23), (3, 2))], setting.pick(20, 1))
    entrant = group.rows[0]
    weights = TritonEngine(setting.device).load(entrant.checkpoint.network, torch.bfloat16)
    off, on = (
        TritonEngine(setting.device, mode).runner([weights], {}, entrant.workload())
        for mode in (False, setting.pdl_modes[-1])
    )
    repeats = setting.pick(20, 1)
    for example, request in enumerate(entrant.requests):
        expected = record_output(off, example, request)
        for _ in range(repeats):
            found = record_output(on, example, request)
            if on.generate(request) != expected.tokens or not torch.equal(found.logits, expected.logits):  # type: ignore[arg-type]
                raise SystemExit(f"PDL changes the logits of example {example}: there is a race.")
    yield "identical_calls", repeats * len(entrant.requests)
    yield "pdl_was_on", setting.pdl_modes[-1]


def sanitizer(setting: Setting) -> Figures:
    """compute-sanitizer's memcheck over the kernels' tests, with an allocation to each tensor."""
    if setting.on_card and shutil.which("compute-sanitizer") is None:
        raise SystemExit("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    prefix = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode", "1")
    selection = setting.pick("bfloat16 or test_pick", "test_embed")
    arguments = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, "tests/kernels/test_values.py")
    _python(*arguments, prefix=setting.pick(prefix, ()))
    yield "sanitized", setting.on_card


def bandwidth(setting: Setting) -> Figures:
    """The two floors under a step: memory bandwidth, and a graph of 62 launches that read next to nothing."""
    from icot_kernels.matvec import MatvecTile, matvec
    from icot_kernels.operands import Linear

    yield "gb_per_s", read_bandwidth(setting.device) / 1e9
    x, out, weight = (torch.ones(shape, device=setting.device) for shape in ((16,), (1,), (1, 16)))
    for mode in setting.pdl_modes:
        launch = matvec(x, Linear(weight), out, MatvecTile(1, 1, 16, warps=1), pdl=mode)
        replay = Capturer(setting.device).capture(partial(_repeat, launch.run, 62))
        yield f"62_launches_us, pdl {mode}", _replay_us(replay) if setting.on_card else None


def _repeat(work: Callable[[], None], times: int) -> None:
    for _ in range(times):
        work()


def _replay_us(replay: Callable[[], None]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(200)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return float(1e3 * median(before.elapsed_time(after) for before, after in zip(events, events[1:], strict=False)))  # noqa: RUF007


def end_to_end(setting: Setting, shape: str) -> Figures:
    """A shape on 4 × 4 through `profile`, gate and NVML included."""
    for mode in setting.pdl_modes:
        out = setting.folder / f"pdl-{'on' if mode else 'off'}"
        task, limit = setting.pick(("mult:4", 1000 if shape == "gpt2" else 100), ("synthetic:3:2", 1))
        options: dict[str, Any] = {"engines": "triton", "dtype": "bfloat16", "device": str(setting.device), "pdl": mode}
        (row,) = profile(model=setting.model(shape), task=task, limit=limit, out=out, **options).rows
        if row.failure:
            raise SystemExit(row.failure)
        phases = read_manifest(out).turns[0].rows[0].phases
        step_us = phases and phases.decode_step_ns and phases.decode_step_ns / 1e3
        yield out.name, {"examples_per_s": row.examples_per_s, "us_per_token": step_us, "target_us": TARGETS[shape]}


def engines(setting: Setting, shape: str = "gpt2") -> Figures:
    """The engines side by side with their peers."""
    path = setting.folder / "engines.json"
    on_card = ["--workload", "4x4", "--contender", "generate", "generate-static", "compiled", "triton"]
    on_card += ["triton-pdl"] * (shape == "gpt2")  # a fifth copy of a 7B model would not fit
    choice = setting.pick(on_card, ["--workload", "3:2", "--examples", "1", "--contender", "generate", "triton"])
    _python("benchmarks/engines.py", "--model", setting.model(shape), "--json", path, *choice)
    yield "engines", json.loads(path.read_text())


def kernels(setting: Setting) -> Figures:
    """Each kernel against cuBLAS or SDPA. The tables are in the log."""
    for shape in setting.pick(list(TARGETS), ["tiny"]):
        print(f"\n{shape}")
        _python("benchmarks/kernels.py", "--model", f"random:{shape}")
        yield shape, "done"


def main(name: str, device: str, folder: str) -> None:
    setting = Setting(torch.device("cuda", 0) if device == "cuda" else torch.device(device), Path(folder))
    shape = name.removesuffix("-engines")
    stage = partial(end_to_end if name == shape else engines, shape=shape) if shape in TARGETS else globals()[name]
    figures = {"device": torch.cuda.get_device_name(setting.device) if setting.on_card else "cpu"}
    for key, value in stage(setting):
        figures[key] = value
        (setting.folder / "result.json").write_bytes(msgspec.json.encode(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
