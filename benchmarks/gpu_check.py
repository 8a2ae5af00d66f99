"""Everything that needs a card, in one go, with no network and no model files.

    python benchmarks/gpu_check.py --out DIR [--stage NAME ...]

Each stage runs in its own process under a time limit, and one that fails does not stop the others. After each, DIR
holds gpu_check.tar.gz with all results so far, and summary.json. Your own cache of checks and tiles is left alone.
With --device cpu the stages are rehearsed on a tiny model in Triton's interpreter, which proves nothing of a card.
"""

import sys
from pathlib import Path

if __name__ == "__main__":  # or this folder's kernels.py would shadow a package that transformers imports
    sys.path[0] = str(Path(__file__).parents[1])

import argparse
import json
import os
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from benchmarks.gpu_stages import RESULT, STAGES, Setting, Stage, record_stage
from icot_perf.errors import InputError, RunError
from icot_perf.launching.worker import Worker

ROOT = Path(__file__).resolve().parents[1]
ARCHIVE, SUMMARY = "gpu_check.tar.gz", "summary.json"


def run_stage(name: str, stage: Stage, setting: Setting, time_scale: float) -> dict[str, Any]:
    setting.folder.mkdir()
    started, failure = time.monotonic(), None
    with (setting.folder / "log.txt").open("wb") as log, Worker(log) as worker:
        try:
            worker.call(record_stage, stage, setting, limit_s=stage.limit_s * time_scale)
        except (InputError, RunError) as error:
            failure = str(error)
    figures = json.loads((setting.folder / RESULT).read_text()) if (setting.folder / RESULT).exists() else {}
    status = "failed" if failure else "passed"
    seconds = round(time.monotonic() - started, 1)
    return {"stage": name, "status": status, "failure": failure, "seconds": seconds, "figures": figures}


def check(stages: dict[str, Stage], device: torch.device, out: Path, scratch: Path, time_scale: float) -> bool:
    rehearsal = device.type == "cpu"
    results: list[dict[str, Any]] = []
    for timed in (False, True):
        with ThreadPoolExecutor(1 if timed or rehearsal else len(stages)) as pool:
            futures = [
                pool.submit(run_stage, name, stage, Setting(device, scratch / name), time_scale)
                for name, stage in stages.items()
                if stage.timed == timed
            ]
            for future in as_completed(futures):
                results.append(future.result())
                _publish(results, list(stages), rehearsal, scratch, out)
    return all(result["status"] == "passed" for result in results)


def _publish(results: list[dict[str, Any]], names: list[str], rehearsal: bool, scratch: Path, out: Path) -> None:
    latest = results[-1]
    print(f"{latest['stage']}: {latest['status']} in {latest['seconds']} s", flush=True)
    if latest["status"] != "passed":
        log = (scratch / latest["stage"] / "log.txt").read_text(errors="replace")
        print(log[-1500:], latest["failure"], sep="\n", file=sys.stderr)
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
    parser.add_argument("--time-scale", type=float, default=1, help="multiply every stage's time limit by this")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here; --device cpu rehearses the stages")
    if (options.out / ARCHIVE).exists():
        parser.error(f"{options.out / ARCHIVE} exists, and is never overwritten; give another --out")
    options.out.mkdir(parents=True, exist_ok=True)
    stages = {name: one for name, one in STAGES.items() if (name in options.stage if options.stage else one.default)}
    rehearsal, out = options.device == "cpu", options.out.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(ROOT)
        sys.path.insert(1, str(ROOT / "kernels"))
        os.environ |= {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "HF_ASSETS_CACHE": f"{scratch}/.cache"}
        os.environ |= {"TRITON_INTERPRET": str(int(rehearsal))} | ({"CUDA_VISIBLE_DEVICES": ""} if rehearsal else {})
        device = torch.device("cpu" if rehearsal else "cuda:0")
        passed = check(stages, device, out, Path(scratch), options.time_scale * (5 if rehearsal else 1))
    subject = "rehearsal" if rehearsal else "GPU check"
    print(f"The {subject} {'passed' if passed else 'FAILED'}: {options.out / ARCHIVE}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
