"""A study file and a program that were written for a release still run."""

import json
import runpy
import sys

from tests.released.pinning import FORMAT1, losses, only, printed, released


def test_the_study_has_the_same_plan(release, models, capsys):
    found = printed(capsys, "profile", "study.toml", "--dry-run", "--json")
    assert losses(released(release, "study-plan"), found) == []


@only(FORMAT1)
def test_the_study_gives_the_same_untimed_figures(release, models, capsys):
    """The study of format 2 is measured in test_resuming.py."""
    found = printed(capsys, "profile", "study.toml", "--json", "--out", "measured")
    assert losses(released(release, "study-untimed"), found) == []
    assert all(row["examples_per_s"] > 0 for row in found["rows"])


def test_the_program_finds_the_same(release, home, models, monkeypatch):
    monkeypatch.syspath_prepend(home)  # as `python program.py` does
    try:
        runpy.run_path("program.py", run_name="__main__")
    finally:
        for file in home.glob("*.py"):
            sys.modules.pop(file.stem, None)
    assert losses(released(release, "program"), json.loads((home / "found.json").read_text())) == []
