"""The settings that a method declares: class attributes with a type and a default."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from icot_perf.errors import InputError
from icot_perf.text import suggestion


def declared(kind: type) -> dict[str, Any]:
    """Each one's annotation and the class that gave it, by its name. The attributes of `Method` itself are none."""
    base = next(one for one in reversed(kind.__mro__) if hasattr(one, "takes"))
    found = {}
    for one in reversed(kind.__mro__):
        for name, annotation in inspect.get_annotations(one).items():
            is_ours = name in vars(base) and name != "latents"
            if hasattr(kind, name) and not (is_ours or name.startswith("_") or "ClassVar" in str(annotation)):
                found[name] = annotation, one
    return found


def typed_values(kind: type, values: Mapping[str, object], method: str) -> dict[str, Any]:
    """A flag's value is text, so text is read as the declared type."""
    known, typed = declared(kind), {}
    for name, value in values.items():
        if name not in known:
            hint = suggestion(name, known) if known else f"Declare it in the class, as in `{name}: float = 0.5`."
            raise InputError(f"The method {method} has no setting {name!r}. {hint}")
        annotation, owner = known[name]
        try:
            hint = eval(annotation, vars(sys.modules[owner.__module__])) if isinstance(annotation, str) else annotation
            typed[name] = msgspec.convert(value, hint, strict=not isinstance(value, str))
        except (msgspec.ValidationError, NameError, TypeError) as error:
            raise InputError(f"The setting {name} of the method {method} cannot be {value!r}: {error}.") from error
    return typed
