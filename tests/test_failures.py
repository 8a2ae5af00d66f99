"""Failures of the surroundings lose nothing, and never pass for a result."""

import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from icot_perf import InputError, store
from icot_perf.engines.hf import HfRunner
from icot_perf.measuring import progress
from icot_perf.profile import profile
from tests.released.pinning import python_m
from tests.runs import make_run, row, turn, write_run


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run", make_run(turn(row("模型 λ"), row("baseline"))))


def verb(name, *arguments, variables=None, **options):
    command = [sys.executable, "-m", f"icot_perf.{name}", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, env=os.environ | (variables or {}), **options)


def test_a_failed_report_leaves_the_old_file_whole(folder, tmp_path):
    (table := tmp_path / "table.tex").write_text("the old table")
    ended = verb(
        "report", folder, "--output", table, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))
    )
    assert (ended.returncode, table.read_text()) == (2, "the old table")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "table.tex"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("compare RUN RUN", 2),
        ("compare RUN RUN --bisect", 128),
        ("report RUN", 2),
        ("report RUN --json", 2),
        ("score RUN", 2),
    ],
)
def test_output_to_a_full_disk_is_an_error_and_no_verdict(arguments, code, folder):
    with Path("/dev/full").open("wb") as full:
        ended = verb(*(folder if word == "RUN" else word for word in arguments.split()), stdout=full)
    assert ended.returncode == code
    assert ended.stderr.endswith(b"error: The results cannot be written to standard output: No space left on device.\n")


@pytest.mark.parametrize("name", ["report", "score"])
def test_a_cp1252_terminal_gets_its_table(name, folder):
    ended = verb(name, folder, variables={"PYTHONIOENCODING": "cp1252"})
    assert (ended.returncode, b"baseline" in ended.stdout, b"????" in ended.stdout) == (0, True, False), ended.stderr


@pytest.mark.parametrize(("flags", "code"), [((), 3), (("--bisect",), 125)])
def test_a_row_that_the_new_run_lacks_is_no_pass(flags, code, folder, tmp_path, capsys):
    fewer = write_run(tmp_path / "fewer", make_run(turn(row("baseline"))))
    ended = python_m(capsys, "icot_perf.compare", folder, fewer, *flags)
    assert (ended.code, "Only in the old runs" in ended.out) == (code, True)
    assert python_m(capsys, "icot_perf.compare", fewer, folder, *flags).code == 0


def test_a_held_folder_names_its_holder(folder):
    with store.hold(folder), pytest.raises(InputError, match=f"process {os.getpid()} on "), store.hold(folder):
        pass


def test_a_row_that_stalls_says_so(tmp_path, monkeypatch):
    said, generate = threading.Event(), HfRunner.generate

    def stalling(self, request):
        assert said.wait(60)
        return generate(self, request)

    monkeypatch.setattr(progress, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(
        progress, "notify", lambda text: "nothing has finished for 'model' on hf" in text and said.set()
    )
    monkeypatch.setattr(HfRunner, "generate", stalling)
    (result,) = profile(model="random:tiny", task="synthetic:3:2", limit=1, engines="hf", out=tmp_path).rows
    assert result.failure is None
