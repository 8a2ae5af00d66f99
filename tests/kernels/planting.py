"""Copies of a kernel's file with a fault written in, to show that a check can fail."""

import importlib.util
import sys
import zlib
from functools import cache
from pathlib import Path

import icot_kernels


def planted(folder, name, old, new):
    """The module icot_kernels.`name` with `old` replaced by `new`."""
    source = (Path(icot_kernels.__file__).parent / f"{name}.py").read_text()
    assert source.count(old) == 1, f"{old!r} stands {source.count(old)} times in {name}.py"
    faulty = source.replace(old, new)
    path = Path(folder) / f"planted_{name}_{zlib.crc32(faulty.encode()):08x}.py"
    path.write_text(faulty)
    return module_at(path)


@cache
def module_at(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
