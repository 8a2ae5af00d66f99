"""Copies of a kernel's file with a fault written in, to show that a check can fail."""

import importlib.util
import sys
from pathlib import Path

import icot_kernels


def planted(folder, name, old, new):
    """The module icot_kernels.`name` with `old` replaced by `new`."""
    source = (Path(icot_kernels.__file__).parent / f"{name}.py").read_text()
    assert source.count(old) == 1, f"{old!r} stands {source.count(old)} times in {name}.py"
    path = Path(folder) / f"planted_{name}.py"
    path.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
