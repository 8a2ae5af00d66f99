"""The command line in this process, and what it means for an output to keep a released one."""

import json
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

FORMAT1, FORMAT2 = RELEASES = [Path(__file__).resolve().with_name(name) for name in ("format1", "format2")]
WRITTEN_IN = "/srv/study"  # the working directory that the released files name
PROSE = {"text", "title", "evidence", "next_step", "advice"}  # of a note or a finding
GROWING = {"notes", "findings"}


class Ended(NamedTuple):
    code: int
    out: str
    err: str


def python_m(capsys, module, *arguments):
    """As `python -m MODULE ARGUMENTS`."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", [module, *map(str, arguments)])
        runpy.run_module(module, run_name="__main__")
    return Ended(ended.value.code, *capsys.readouterr())


def printed(capsys, verb, *arguments, code=0):
    """The JSON that a verb prints, as if it had run where the released files were written."""
    ended = python_m(capsys, f"icot_perf.{verb}", *arguments)
    assert ended.code == code, ended.err
    return json.loads(ended.out.replace(str(Path.cwd()), WRITTEN_IN))


def released(release, name):
    return json.loads((release / "expected" / f"{name}.json").read_text(encoding="utf-8"))


def only(release):
    """Run a test for this `release` alone."""
    return pytest.mark.parametrize("release", [release], ids=[release.name])


def cases(names):
    """Run a test once for each `release` and each `name` that this dict lists under it."""
    pairs = [(release, name) for release in names for name in names[release]]
    return pytest.mark.parametrize(("release", "name"), pairs, ids=[f"{one.name}-{name}" for one, name in pairs])


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def losses(old, new, where=""):
    """What `new` lacks of `old`. It may add keys, notes and findings, and reword those two and the methods text."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [loss for key, value in old.items() for loss in _losses_of_key(key, value, new, f"{where}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for index, value in enumerate(old) for loss in losses(value, new[index], f"{where}[{index}]")]
    wanted = pytest.approx(old) if isinstance(old, float) else old
    kept = new == wanted and isinstance(new, bool) == isinstance(old, bool)
    return [] if kept else [f"{where} was {old!r}, and is {new!r}"]


def _losses_of_key(key, old, new, where):
    if key not in new:
        return [f"{where} is gone"]
    if key in GROWING and isinstance(new[key], list):
        return _lost_remarks(old, new[key], where)
    if (key == "methods" or (key in PROSE and "kind" in new)) and isinstance(new[key], str):
        return []
    return losses(old, new[key], where)


def _lost_remarks(old, new, where):
    """Each old note or finding needs a new one of its own. A bare sentence has no kind, so any sentence will do."""
    left, lost = list(new), []
    for was in old:
        heirs = [now for now in left if (isinstance(now, str) if isinstance(was, str) else not losses(was, now))]
        if heirs:
            left.remove(heirs[0])
        else:
            lost.append(f"{where} has lost {was!r}")
    return lost
