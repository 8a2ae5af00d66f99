"""A side of a live comparison as a folder to run in. The user's working tree and index are only read."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from icot_perf.errors import SideError


class Project(NamedTuple):
    age: str  # "old" or "new"
    name: str  # as the user gave it
    root: Path  # all of its files lie under this
    folder: Path  # where its commands run
    python: str
    commit: str | None = None  # of a revision


def open_project(age: str, name: str, python: str, scratch: Path) -> Project:
    """A folder is used where it is, and a git revision is written out under `scratch`."""
    if (found := shutil.which(python)) is None:
        raise SideError(age, f"There is no Python at {python!r}. Give --{age}-python the path of an interpreter.")
    python = str(Path(found).absolute())  # a virtual environment's is a link, which must not be followed
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", check=False)
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        if commit:
            raise SideError(age, f"{name} is both a folder and a git revision. Write ./{name} or {name}^0.")
        return Project(age, name, Path(name).resolve(), Path(name).resolve(), python)
    if not commit:
        raise SideError(age, f"{name} is neither a folder nor a revision of a git repository here. Check the name.")
    root = scratch / age
    try:
        _write_out(commit, root)
    except subprocess.CalledProcessError as error:
        raise SideError(age, f"git cannot write out {name}: {error.stderr.strip()}") from error
    return Project(age, name, root, root / _git("rev-parse", "--show-prefix"), python, commit)


def working_tree() -> Path:
    return Path(_git("rev-parse", "--show-toplevel"))


def _write_out(commit: str, root: Path) -> None:
    """With a link to each file that git does not track, such as a checkpoint, since both sides need those."""
    top, index = working_tree(), {"GIT_INDEX_FILE": f"{root}.index"}
    root.mkdir()
    _git("-C", top, "read-tree", commit, environment=index)
    _git("-C", top, "checkout-index", "--all", f"--prefix={root}/", environment=index)
    for name in filter(None, _git("-C", top, "ls-files", "-z", "--others", "--directory").split("\0")):
        link = root / name
        if link.name != "__pycache__" and not os.path.lexists(link) and not any(map(Path.is_file, link.parents)):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(top / name)


def _git(*arguments: object, check: bool = True, environment: dict[str, str] | None = None) -> str:
    if shutil.which("git") is None:
        return ""
    command = ["git", "--no-optional-locks", *map(str, arguments)]
    variables = os.environ | (environment or {})
    done = subprocess.run(command, capture_output=True, check=check, errors="surrogateescape", env=variables)
    return done.stdout.strip("\n")
