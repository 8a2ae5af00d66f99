"""A study file and a program that were written for the release still run."""

import json
import runpy
import sys

from tests.released.pinning import losses, printed, released


def test_the_study_has_the_same_plan(models, capsys):
    assert losses(released("study-plan"), printed(capsys, "profile", "study.toml", "--dry-run", "--json")) == []


def test_the_study_gives_the_same_untimed_figures(models, capsys):
    found = printed(capsys, "profile", "study.toml", "--json", "--out", "measured")
    assert losses(released("study-untimed"), found) == []
    assert all(row["examples_per_s"] > 0 for row in found["rows"])


def test_the_program_finds_the_same(home, models, monkeypatch):
    monkeypatch.syspath_prepend(home)  # as `python program.py` does
    try:
        runpy.run_path("program.py", run_name="__main__")
    finally:
        sys.modules.pop("own_method", None)
    assert losses(released("program"), json.loads((home / "found.json").read_text())) == []
