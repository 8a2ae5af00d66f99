"""Importing what the user names as `FILE.py:NAME` or `MODULE:NAME`."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from icot_perf.errors import InputError

FILE_MODULES = "icot_perf_file_"  # how the module of a named file starts


def import_class(name: str, base: type, base_name: str, what: str) -> Any:
    home, _, attribute = name.rpartition(":")
    try:
        module = _run_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
        found = getattr(module, attribute, None)
    except Exception as error:  # the user's code
        raise InputError(f"The {what} {name} cannot be imported: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{home} has no subclass of {base_name} named {attribute}. Check the name.")
    return found


def _run_file(path: Path) -> ModuleType:
    """Afresh, so that an edit counts. transformers and `typing` look a class's module up, so it is registered."""
    module = ModuleType(FILE_MODULES + hashlib.sha256(bytes(path)).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
