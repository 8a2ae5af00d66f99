"""The engine's real launches, compiled for cards that need not be present. Compiling needs a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
# Register counts differ between releases of Triton, so spills are gated on the H100 host's.
ON_HOST_VERSION = triton.__version__ == "3.6.0"


def python(*arguments):
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *sys.path]),
    }
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def tabulate(*arguments):
    result = python("benchmarks/launch_table.py", *arguments)
    only_spills = result.stderr and all("spills" in line for line in result.stderr.splitlines())
    assert result.returncode == 0 or (only_spills and not ON_HOST_VERSION), result.stderr
    return result.stdout


@pytest.mark.oldest
def test_the_papers_models_compile_cleanly_for_the_h100():
    table = tabulate()
    for launches, megabytes in [(62, "247"), (122, "708"), (162, "7,445"), (162, "14,221")]:
        assert f"A token takes {launches} launches and {megabytes} MB" in table
    if ON_HOST_VERSION:
        assert table == (ROOT / "docs" / "launches.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("gpt2 --dtype float32 --prompt-length 11", marks=pytest.mark.oldest),
        pytest.param("gpt2 --dtype float16 --prompt-length 11", marks=pytest.mark.newest),
        pytest.param("gpt2 --capability 80", marks=pytest.mark.oldest),
        pytest.param("gpt2 mistral-7b --capability 89", marks=pytest.mark.oldest),
    ],
)
def test_other_dtypes_and_cards(arguments):
    assert "| advance" in tabulate(*arguments.split())


@pytest.mark.newest
def test_awkward_models_compile_safely(tmp_path):
    result = python("-m", "tests.kernels.awkward_launches", str(tmp_path))
    assert result.returncode == 0, result.stderr
    for launches in json.loads(result.stdout).values():
        assert len(launches) == 8 + 7 + 6  # the prefill, a step, and a pass of two positions
        assert [fault for faults in launches for fault in faults if not re.search("spills|128 bits", fault)] == []


def test_planted_faults_are_caught(tmp_path):
    result = python("-m", "tests.kernels.faulty_launches", str(tmp_path))
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found.pop("none") == []
    expected = {
        "huge tile": "spills",
        "misaligned matvec": "less than 128 bits",
        "misaligned matmul": "less than 128 bits",
        "tall matmul": "wgmma",
        "early load": "before its wait",
        "no wait": "does not wait",
    }
    assert {name: any(expected[name] in fault for fault in faults) for name, faults in found.items()} == dict.fromkeys(
        expected, True
    )
