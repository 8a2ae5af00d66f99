"""Checking what the user typed against the records' types, with messages that name the place."""

from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from icot_perf.errors import InputError
from icot_perf.text import suggestion

Value = TypeVar("Value")


def check_keys(keys: Iterable[str], known: Iterable[str], where: str) -> None:
    choices = list(known)
    for key in keys:
        if key not in choices:
            raise InputError(f"{where}: unknown key {key!r}. {suggestion(key, choices)}")


def convert(value: Any, kind: type[Value], where: str) -> Value:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        fault, _, key = str(error).partition(" - at `$")
        place = f"{where}, {key.strip('.`')}" if key else where
        raise InputError(f"{place}: {fault}. See docs/studies.md for what it takes.") from error
