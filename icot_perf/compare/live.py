"""Measuring both sides of a comparison now, in fresh pairs, until the verdict is sure or the time is spent."""

import secrets
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from icot_perf import store
from icot_perf.analysis.diagnosis.comparison import is_settled
from icot_perf.analysis.diagnosis.significance import MOST_PAIRS
from icot_perf.commands import notify
from icot_perf.compare.inputs import Pair, read_side, write_pair
from icot_perf.compare.pairs import Launcher, NoRoomForBoth
from icot_perf.compare.projects import Project, open_project
from icot_perf.errors import InputError, SideError

AGES = ("old", "new")


def measure_sides(
    names: Sequence[str],
    pythons: Sequence[str],
    study: Path,
    flags: Sequence[str],
    out: Path | None,
    budget_s: float,
    margin: float,
) -> list[Path]:
    """Gives the two folders of runs."""
    deadline = time.monotonic() + budget_s
    with tempfile.TemporaryDirectory(prefix="icot_perf-") as scratch:
        projects = [open_project(*side, Path(scratch).resolve()) for side in zip(AGES, names, pythons, strict=True)]
        for project in (project for project in projects if not (project.folder / study).is_file()):
            raise SideError(project.age, f"{project.name} has no study {study}. Give its path inside both sides.")
        out = _new_folder(out)
        notify(f"Runs: {out}")
        launcher, sides = (
            Launcher(projects, [f"./{study}" if str(study)[0] == "-" else str(study), *flags], Path(scratch)),
            [out / age for age in AGES],
        )
        together = launcher.can_take_turns()
        if not together:
            notify("The sides alternate by process, since one has a release that cannot take turns.")
        for number in range(MOST_PAIRS):
            started, folders = time.monotonic(), [side / f"pair-{number + 1:02d}" for side in sides]
            together = _measure_pair(launcher, folders, number, together)
            _mark(folders, projects, together)
            left_s, took_s = deadline - time.monotonic(), time.monotonic() - started
            notify(f"Pair {number + 1} took {took_s:.0f} s, and {max(0, left_s):.0f} s are left.")
            if left_s < 1.2 * took_s or is_settled(read_side(sides[0]), read_side(sides[1]), margin):
                break
    return sides


def _measure_pair(launcher: Launcher, folders: Sequence[Path], number: int, together: bool) -> bool:
    """Gives whether the sides took turns."""
    try:
        if together:
            launcher.together(folders)
            return True
    except NoRoomForBoth as reason:
        notify(f"The sides alternate by process, since {reason}.")
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    try:
        launcher.one_after_another(folders, number)
    except NoRoomForBoth as error:
        raise InputError("Another process holds the card, which admits one at a time. Wait for it.") from error
    return False


def _mark(folders: Sequence[Path], projects: Sequence[Project], together: bool) -> None:
    name = secrets.token_hex(8)
    for folder, project in zip(folders, projects, strict=True):
        with store.writing_to(folder):
            write_pair(folder, Pair(name, together, project.commit))


def _new_folder(out: Path | None) -> Path:
    """By default it lies outside the working tree."""
    try:
        out = Path(tempfile.mkdtemp(prefix="icot-perf-compare-")) if out is None else out
        out.mkdir(parents=True, exist_ok=True)
        if any(out.iterdir()):
            raise InputError(f"{out} is not empty, and is never overwritten. Give --out a new folder.")
    except OSError as error:
        raise InputError(f"{out} cannot be used for runs: {error.strerror}. Give another --out.") from error
    return out.resolve()
