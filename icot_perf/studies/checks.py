"""Checking what the user typed against the records' types, with messages that name the place."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

import msgspec

from icot_perf.errors import InputError
from icot_perf.records.study import Dtype, Group
from icot_perf.tasks.answers import known_rule
from icot_perf.text import suggestion

Value = TypeVar("Value")
_CHOICES = {"dtype": get_args(Dtype)}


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
        key = key.strip(".`")
        remedy = f"Choose from: {', '.join(_CHOICES[key])}" if key in _CHOICES else "See docs/studies.md"
        raise InputError(f"{', '.join(filter(None, (where, key)))}: {fault}. {remedy}.") from error


def convert_values(table: object, kind: Any, where: str) -> dict[str, Any]:
    """A table whose keys are the user's own, which msgspec's messages would not name."""
    return {key: convert(value, kind, f"{where}, {key}") for key, value in convert(table, dict, where).items()}


def as_list(value: object) -> object:
    """One name stands for a list of it."""
    return [value] if isinstance(value, str) else value


def check_rules(groups: Iterable[Group], where: str) -> None:
    for group in groups:
        for rule in filter(None, (group.rule, *(row.rule for row in group.rows))):
            try:
                known_rule(rule)
            except InputError as error:
                raise InputError(f"{where}: {error}") from error
