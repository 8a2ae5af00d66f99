import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from benchmarks import gpu_check

pytest.importorskip("triton")

SCRIPT = Path(gpu_check.__file__)


@pytest.mark.oldest
def test_the_default_stages_rehearse_on_the_cpu(tmp_path):
    extra = ["kernels"]
    stages = [name for name, stage in gpu_check.STAGES.items() if stage.default or name in extra]
    command = [sys.executable, SCRIPT, "--out", tmp_path, "--device", "cpu", "--stage", *stages]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    with tarfile.open(tmp_path / gpu_check.ARCHIVE) as archive:
        summary = json.load(archive.extractfile(gpu_check.SUMMARY))
        assert "gpt2/pdl-off/samples.jsonl" in archive.getnames()
    figures = {stage["stage"]: stage["figures"] for stage in summary["stages"]}
    assert (summary["rehearsal"], summary["passed"], list(figures)) == (True, True, stages)
    assert figures["gpt2"]["pdl-off"]["examples_per_s"] is None
    assert figures["methods"].keys() >= {"icot-kd", "coconut", "codi", "pause"}
    assert [row["tokens"] for row in figures["engines"]["engines"]["rows"]] == ["same", "same"]


def test_a_stage_that_fails_or_hangs_does_not_stop_the_others(tmp_path, monkeypatch):
    programs = {
        "tests": "raise SystemExit('a planted fault')",
        "parity": "import time; time.sleep(600)",
        "bandwidth": f"import json; assert len(json.load(open({str(tmp_path / gpu_check.SUMMARY)!r}))['stages']) == 2",
    }
    monkeypatch.setattr(gpu_check, "stage_command", lambda name, *_: [sys.executable, "-c", programs[name]])
    monkeypatch.setitem(gpu_check.STAGES, "parity", gpu_check.Stage(0.2, timed=False))
    assert not gpu_check.check(list(programs), "cpu", tmp_path, time_scale=1)
    with tarfile.open(tmp_path / gpu_check.ARCHIVE) as archive:
        summary = json.load(archive.extractfile(gpu_check.SUMMARY))
        assert b"a planted fault" in archive.extractfile("tests/log.txt").read()
    assert [stage["status"] for stage in summary["stages"]] == ["failed", "timed out", "passed"]
    assert not summary["passed"]


def test_the_default_stages_limits_fit_in_eight_minutes():
    stages = [stage for stage in gpu_check.STAGES.values() if stage.default]
    side_by_side = max(stage.limit_s for stage in stages if not stage.timed)
    assert side_by_side + sum(stage.limit_s for stage in stages if stage.timed) < 8 * 60
