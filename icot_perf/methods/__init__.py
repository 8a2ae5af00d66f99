"""The methods by name. A method of your own subclasses `Method`; see docs/methods.md."""

import importlib
import runpy
from pathlib import Path

from icot_perf.errors import InputError
from icot_perf.methods import chat, coconut, codi, icot, icot_kd, pause
from icot_perf.methods.method import Decoder, Method, Model, Prompt
from icot_perf.tasks.examples import Example
from icot_perf.text import suggestion

__all__ = ["Decoder", "Example", "Method", "Model", "Prompt"]

METHODS: dict[str, type[Method]] = {
    "icot-si": icot.Implicit,
    "no-cot": icot.Implicit,
    "explicit-cot": icot.Explicit,
    "no-cot-one-eos": icot.OneEos,
    "icot-hub-mult": icot.HubMultiplication,
    "icot-hub-math": icot.HubMath,
    "icot-kd": icot_kd.IcotKd,
    "coconut": coconut.Coconut,
    "coconut-no-cot": coconut.CoconutNoCot,
    "coconut-cot": coconut.CoconutCot,
    "codi": codi.Codi,
    "codi-no-cot": codi.CodiNoCot,
    "sim-cot-coconut": coconut.Coconut,
    "sim-cot-codi": codi.Codi,
    "pause": pause.Pause,
    "chat": chat.Chat,
    "chat-no-cot": chat.ChatNoCot,
}


def find_method(name: str) -> type[Method]:
    """One of ours, or the user's own as `FILE.py:CLASS` or `MODULE:CLASS`."""
    if name in METHODS:
        return METHODS[name]
    home, _, attribute = name.rpartition(":")
    if not home:
        raise InputError(f"There is no method {name!r}. {suggestion(name, METHODS)}")
    try:
        names = runpy.run_path(str(Path(home))) if home.endswith(".py") else vars(importlib.import_module(home))
    except Exception as error:  # the user's code
        raise InputError(f"The method {name} cannot be imported: {type(error).__name__}: {error}") from error
    found = names.get(attribute)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"{home} has no subclass of icot_perf.methods.Method named {attribute}. Check the name.")
    return found
