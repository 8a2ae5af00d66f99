import json
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu_stages import Stage

pytest.importorskip("triton")

SCRIPT = Path(gpu_check.__file__)


@pytest.mark.oldest
def test_the_default_stages_rehearse_on_the_cpu(tmp_path):
    # Of the stages that differ in their dtype alone, one will do.
    stages = [name for name, stage in gpu_check.STAGES.items() if stage.default and "-float" not in name] + ["kernels"]
    command = [sys.executable, SCRIPT, "--out", tmp_path, "--device", "cpu", "--stage", *stages]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    with tarfile.open(tmp_path / gpu_check.ARCHIVE) as archive:
        summary = json.load(archive.extractfile(gpu_check.SUMMARY))
        assert "gpt2/bfloat16-pdl-off/samples.jsonl" in archive.getnames()
    figures = {stage["stage"]: stage["figures"] for stage in summary["stages"]}
    assert (summary["rehearsal"], summary["passed"], list(figures)) == (True, True, stages)
    assert figures["gpt2"]["bfloat16-pdl-off"]["examples_per_s"] is None
    assert figures["methods-bfloat16"].keys() >= {f"{name}-pdl-off" for name in ("icot-kd", "coconut", "codi", "pause")}
    assert figures["check"]["auto"]["engine"] == "compiled"
    assert [row["tokens"] for row in figures["engines"]["engines"]["rows"]] == ["same", "same"]


def fails(setting):
    yield "before", 1
    raise ValueError("a planted fault")


def hangs(setting):
    yield "slept", time.sleep(600)


def sees_the_others(setting):
    yield "others", len(json.loads((setting.folder.parents[1] / gpu_check.SUMMARY).read_text())["stages"])


def test_a_stage_that_fails_or_hangs_does_not_stop_the_others(tmp_path):
    stages = {"a": Stage(fails, 150, False), "b": Stage(hangs, 0.1, False), "c": Stage(sees_the_others, 150, True)}
    (tmp_path / "scratch").mkdir()
    assert not gpu_check.check(stages, torch.device("cpu"), tmp_path, tmp_path / "scratch", time_scale=2)
    with tarfile.open(tmp_path / gpu_check.ARCHIVE) as archive:
        summary = json.load(archive.extractfile(gpu_check.SUMMARY))
        assert b"a planted fault" in archive.extractfile("a/log.txt").read()
    first, second, third = summary["stages"]
    assert (first["status"], first["figures"]["before"], summary["passed"]) == ("failed", 1, False)
    assert "did not finish in 0.2 s" in second["failure"]
    assert (third["status"], third["figures"]["others"]) == ("passed", 2)
