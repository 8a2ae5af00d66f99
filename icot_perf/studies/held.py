"""What `profile` is given in memory. The study names each such object `memory:NAME`, which is all that is stored."""

import os
from collections.abc import Mapping
from typing import Any

from icot_perf.errors import InputError
from icot_perf.records import HELD, Held

_OBJECTS = ("model", "baseline", "task", "shots", "tokenizer")
_CLASSES = ("method", "baseline_method", "model_class", "baseline_model_class")


def split_held(options: Mapping[str, Any]) -> tuple[dict[str, Any], Held]:
    """The options with a name in place of each object, and the objects by those names."""
    named = dict(options)
    held: dict[str, Any] = {}
    for key in (key for key in (*_OBJECTS, *_CLASSES) if options.get(key) is not None):
        value = options[key]
        if key == "tokenizer" or not isinstance(value, str | os.PathLike):
            name = HELD + (getattr(value, "__name__", key) if key in _CLASSES else key)
            named[key] = name if held.get(name, value) is value else f"{name} ({key})"
            held[named[key]] = value
    if named.pop("tokenizer", None) and not held.keys() & {f"{HELD}model", f"{HELD}baseline"}:
        raise InputError("tokenizer= belongs to a module in memory. For a checkpoint on disk, give base= its folder.")
    return named, held
