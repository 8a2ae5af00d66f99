"""A side of a live comparison as a folder to run in."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from icot_perf.compare.checkouts import git, write_out
from icot_perf.errors import SideError


class Project(NamedTuple):
    age: str  # "old" or "new"
    name: str  # as the user gave it
    root: Path  # all of its files lie under this
    folder: Path  # where its commands run
    python: str
    commit: str | None = None  # of a revision

    def fault(self, found: str) -> SideError:
        return SideError(self.age, f"The {self.age} side, {self.name}, {found}")


def open_project(age: str, name: str, python: str, scratch: Path, study: Path = Path("study.toml")) -> Project:
    """A folder is used where it is, and a git revision is written out under `scratch`."""
    if (found := shutil.which(python)) is None:
        raise SideError(age, f"There is no Python at {python!r}. Give --{age}-python the path of an interpreter.")
    python = str(Path(found).absolute())  # a virtual environment's is a link, which must not be followed
    commit = git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", check=False)
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        if commit:
            raise SideError(age, f"{name} is both a folder and a git revision. Write ./{name} or {name}^0.")
        return Project(age, name, Path(name).resolve(), Path(name).resolve(), python)
    if not commit:
        raise SideError(age, f"{name} is neither a folder nor a revision of a git repository here. Check the name.")
    root = scratch / age
    folder = root / git("rev-parse", "--show-prefix")
    try:
        write_out(commit, root, Path(os.path.normpath(folder / study)))
    except subprocess.CalledProcessError as error:
        remedy = "If a submodule lacks a commit, run `git fetch` in it."
        raise SideError(age, f"git cannot write out {name}: {error.stderr.strip().rstrip('.')}. {remedy}") from error
    return Project(age, name, root, folder, python, commit)
