"""Making paths absolute, so that a stored study means the same from any folder. Hub ids and names stay as they are."""

import os
from pathlib import Path

from icot_perf.errors import InputError
from icot_perf.tasks.sources import named


def task_path(source: str, folder: Path) -> str:
    return named(source) or _absolute(source, folder)


def model_path(name: str, folder: Path) -> str:
    """A name whose first part exists beside the study, or in the working directory, is a path and not a hub id."""
    first = name.split("/")[0]
    is_path = name.startswith((".", "~", "/")) or any(os.path.lexists(Path(home, first)) for home in (folder, ""))
    return _absolute(name, folder) if name and is_path else name


def code_path(name: str, folder: Path) -> str:
    """Of a method or a rule, which may be `FILE.py:NAME`."""
    file, _, attribute = name.rpartition(":")
    return f"{_absolute(file, folder)}:{attribute}" if file.endswith(".py") else name


def _absolute(name: str, folder: Path) -> str:
    """A link to a file keeps its own name: in DVC's or the hub's cache, its target has no suffix and no neighbours."""
    if "\0" in name:
        raise InputError(f"The path {name!r} holds a null character. Remove it.")
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises on "~typo")
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return str(Path(os.path.realpath(path.parent), path.name))
    return os.path.realpath(path)
