"""Importing what the user names as `FILE.py:NAME` or `MODULE:NAME`."""

import hashlib
import importlib
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from icot_perf.blame import blaming
from icot_perf.errors import InputError
from icot_perf.switches import run_switches, switches_put_back, warn_once

FILE_MODULES = "icot_perf_file_"  # how the module of a named file starts


def import_class(name: str, base: type, base_name: str, what: str) -> Any:
    home, _, attribute = name.rpartition(":")
    with blaming(f"The {what} {name} cannot be imported"), run_switches(), switches_put_back(partial(warn_once, home)):
        module = _run_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
        found = getattr(module, attribute, None)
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
