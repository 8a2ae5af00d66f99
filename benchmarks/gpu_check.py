"""Everything that needs a card, in one go, with no network and no model files.

    python benchmarks/gpu_check.py --out DIR [--stage NAME ...]

Each stage runs in its own process under a time limit, and one that fails does not stop the others. After each, DIR
holds gpu_check.tar.gz with all results so far, and summary.json. The default stages' limits add up to under 8 minutes.
With --device cpu the stages are rehearsed on a tiny model in Triton's interpreter, which proves nothing of a card.
"""

import sys
from pathlib import Path

if __name__ == "__main__":  # or this folder's kernels.py would shadow a package that transformers imports
    sys.path[0] = str(Path(__file__).parents[1])

import argparse
import contextlib
import json
import os
import signal
import subprocess
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
ARCHIVE, SUMMARY = "gpu_check.tar.gz", "summary.json"


class Stage(NamedTuple):
    limit_s: float
    timed: bool  # it has the card to itself; stages that only check values run side by side
    default: bool = True


STAGES = {  # each is the function of that name in gpu_stages.py, or else is named for its shape
    "tests": Stage(190, timed=False),
    "parity": Stage(190, timed=False),
    "methods": Stage(190, timed=False),
    "pdl": Stage(190, timed=False),
    "sanitizer": Stage(400, timed=False, default=False),
    "bandwidth": Stage(30, timed=True),
    "gpt2": Stage(90, timed=True),
    "engines": Stage(160, timed=True),
    "kernels": Stage(180, timed=True, default=False),
    **{
        shape + part: Stage(580, timed=True, default=False)
        for shape in ("gpt2-medium", "phi-3-mini", "mistral-7b")
        for part in ("", "-engines")
    },
}


def run_stage(
    name: str, command: list[str], limit_s: float, folder: Path, environment: dict[str, str]
) -> dict[str, Any]:
    folder.mkdir()
    started = time.monotonic()
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            status = "passed" if process.wait(limit_s) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any workers that it started
            process.wait()
    figures = json.loads((folder / "result.json").read_text()) if (folder / "result.json").exists() else {}
    return {"stage": name, "status": status, "seconds": round(time.monotonic() - started, 1), "figures": figures}


def stage_command(name: str, device: str, folder: Path) -> list[str]:
    return [sys.executable, "-m", "benchmarks.gpu_stages", name, device, str(folder)]


def check(names: list[str], device: str, out: Path, time_scale: float) -> bool:
    rehearsal = device == "cpu"
    paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"TRITON_INTERPRET": str(int(rehearsal))} | ({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})
    results: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:

        def run(name: str) -> dict[str, Any]:
            folder = Path(scratch, name)
            return run_stage(
                name, stage_command(name, device, folder), STAGES[name].limit_s * time_scale, folder, environment
            )

        for timed in (False, True):
            with ThreadPoolExecutor(1 if timed or rehearsal else len(STAGES)) as pool:
                for future in as_completed([pool.submit(run, name) for name in names if STAGES[name].timed == timed]):
                    results.append(future.result())
                    _publish(results, names, rehearsal, Path(scratch), out)
    return all(result["status"] == "passed" for result in results)


def _publish(results: list[dict[str, Any]], names: list[str], rehearsal: bool, scratch: Path, out: Path) -> None:
    latest = results[-1]
    print(f"{latest['stage']}: {latest['status']} in {latest['seconds']} s", flush=True)
    if latest["status"] != "passed":
        print((scratch / latest["stage"] / "log.txt").read_text(errors="replace")[-1500:], file=sys.stderr)
    passed = [result["status"] for result in results] == ["passed"] * len(names)
    summary = {"rehearsal": rehearsal, "passed": passed, "selected": names, "stages": results}
    (out / SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")
    with tarfile.open(out / f".{ARCHIVE}", "w:gz") as archive:
        archive.add(out / SUMMARY, SUMMARY)
        for result in results:
            archive.add(scratch / result["stage"], result["stage"])
    (out / f".{ARCHIVE}").replace(out / ARCHIVE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--stage", choices=STAGES, nargs="+", action="extend", metavar="NAME", help=", ".join(STAGES))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    if options.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            parser.error("there is no CUDA device here; --device cpu rehearses the stages")
    if (options.out / ARCHIVE).exists():
        parser.error(f"{options.out / ARCHIVE} exists, and is never overwritten; give another --out")
    options.out.mkdir(parents=True, exist_ok=True)
    names = [name for name, stage in STAGES.items() if (name in options.stage if options.stage else stage.default)]
    passed = check(names, options.device, options.out, time_scale=5 if options.device == "cpu" else 1)
    subject = "rehearsal" if options.device == "cpu" else "GPU check"
    print(f"The {subject} {'passed' if passed else 'FAILED'}: {options.out / ARCHIVE}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
