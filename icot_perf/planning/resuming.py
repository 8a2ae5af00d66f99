"""Whether the run in a folder may go on as the one now asked for. Rounds under other conditions must not be mixed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from icot_perf.errors import InputError
from icot_perf.planning.rows import PreparedGroup
from icot_perf.planning.turns import PlannedRow, TurnPlan
from icot_perf.records.conditions import Environment
from icot_perf.records.runs import Manifest, Turn
from icot_perf.records.study import Study


def check_open(folder: Path, stored: Manifest, study: Study) -> None:
    """The checks that cost nothing."""
    if stored.finished:
        raise InputError(
            f"{folder} holds a finished run, which is never overwritten. See it with `report`, or give another --out."
        )
    if stored.rejected:
        raise InputError(f"{folder} holds a run that failed the parity gate. Give another --out.")
    check_study(folder, stored.study, study)


def check_study(folder: Path, stored: Study, study: Study) -> None:
    _require_same(folder, "the study", stored, study)


def check_inputs(folder: Path, stored: Manifest, ready: PreparedGroup) -> None:
    """The checks that need no device."""
    entrants = {entrant.row.label: entrant for entrant in ready.rows}
    for turn in _turns_of(stored, ready):
        _require_same(folder, f"the data of {turn.task}", turn.data_sha256[:12], ready.task.sha256()[:12])
        for was in turn.rows:
            now = entrants[was.label]
            _require_same(folder, f"the weights of {was.label!r}", was.weights_sha256[:12], now.checkpoint.sha256[:12])
            _require_same(folder, f"the prompts of {was.label!r}", was.prompts_sha256[:12], now.prompts_sha256()[:12])


def _turns_of(stored: Manifest, ready: PreparedGroup) -> list[Turn]:
    return [turn for turn in stored.turns if (turn.group, turn.task) == (ready.group.label, ready.group.task)]


def stored_turns(
    folder: Path, stored: Manifest, seated: Sequence[tuple[PreparedGroup, list[PlannedRow]]]
) -> list[TurnPlan]:
    """The turns as they were first cut, whatever memory is free now."""
    plans = []
    for ready, seats in seated:
        check_inputs(folder, stored, ready)
        turns = _turns_of(stored, ready)
        engines = {record.engine for turn in turns for record in turn.rows}
        _require_same(
            folder, "the engine", " and ".join(sorted(engines)), " and ".join(sorted({s.engine for s in seats}))
        )
        by_name = {(seat.entrant.row.label, seat.engine): seat for seat in seats}
        plans += [TurnPlan(ready, tuple(by_name[c.label, c.engine] for c in turn.rows)) for turn in turns]
    return plans


def check_unchanged(folder: Path, stored: Manifest, environment: Environment, turns: Sequence[Turn]) -> None:
    _require_same(folder, "the device", _device(stored.environment), _device(environment))
    _require_same(folder, "a library", _software(stored.environment), _software(environment))
    for old, new in zip(stored.turns, turns, strict=True):
        for was, now in zip(old.rows, new.rows, strict=True):
            _require_same(folder, f"the file of the method {was.method}", was.method_sha256, now.method_sha256)
            for field in ("interpreted", "engine_settings", "hidden_passes", "marker", "last_marker", "rule"):
                _require_same(folder, f"the {field} of {was.label!r}", getattr(was, field), getattr(now, field))


def _device(environment: Environment) -> dict[str, Any]:
    uuid = environment.card.uuid if environment.card else None
    threads = environment.threads if environment.device == "cpu" else None  # a job may well get other cores next time
    return {"name": environment.device_name, "uuid": uuid, "threads": threads}


def _software(environment: Environment) -> dict[str, Any]:
    return environment.versions | environment.numeric_flags


def _require_same(folder: Path, what: str, old: object, new: object) -> None:
    if old != new:
        change = _first_change(msgspec.to_builtins(old), msgspec.to_builtins(new))
        raise InputError(
            f"The run in {folder} cannot go on, because {what} changed ({change}). "
            "Restore it, or give another --out to start afresh."
        )


def _first_change(old: Any, new: Any, key: str = "it") -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        name = next(name for name in old | new if old.get(name) != new.get(name))
        return _first_change(old.get(name), new.get(name), name)
    if isinstance(old, tuple) and isinstance(new, tuple):
        if len(old) != len(new):
            return f"there were {len(old)} {key}, and are now {len(new)}"
        return next(_first_change(a, b, key) for a, b in zip(old, new, strict=True) if a != b)
    return f"{key} was {old!r}, and is now {new!r}"
