"""A whole study, from its checks to its finished run folder."""

import gc
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from icot_perf import store
from icot_perf.commands import notify
from icot_perf.errors import ParityError
from icot_perf.machine.device import Device, open_device
from icot_perf.machine.environment import describe_environment
from icot_perf.measuring import resuming
from icot_perf.measuring.progress import show_progress
from icot_perf.measuring.rounds import TurnInProgress
from icot_perf.planning.rows import PreparedGroup, prepare
from icot_perf.planning.turns import PlannedRow, TurnPlan, describe_turn, seat_group, split_into_turns
from icot_perf.records import FORMAT_VERSION
from icot_perf.records.runs import Manifest
from icot_perf.records.study import Study


def measure(study: Study, folder: Path) -> None:
    """Start a run in the folder, or go on with the one that is there."""
    with open_device(study.settings) as bench:
        measure_on(bench, study, folder)


def measure_on(bench: Device, study: Study, folder: Path) -> None:
    if folder.exists():  # refuse now what would be refused later
        with store.hold(folder) as stored:
            if stored is not None:
                resuming.check_open(folder, stored, study)
    seated = seat_study(study, bench)
    # Bad input must leave no folder behind, so a new run's turns are cut before there is one.
    plans = None if (folder / store.MANIFEST).exists() else cut_turns(study, seated, bench)
    environment = describe_environment(bench.device, bench.card.identity() if bench.card else None)
    with store.hold(folder) as stored:
        if stored is not None:
            resuming.check_open(folder, stored, study)
            plans = resuming.stored_turns(folder, stored, seated)
        plans = plans or cut_turns(study, seated, bench)
        turns = tuple(describe_turn(plan, study.settings, bench) for plan in plans)
        if stored is None:
            started = datetime.now(UTC).isoformat(timespec="seconds")
            manifest = Manifest(FORMAT_VERSION, started, study, environment, turns)
        else:
            resuming.check_unchanged(folder, stored, environment, turns)
            manifest = replace(stored, resumes=stored.resumes + 1)
        notify(f"{'Resuming the run in' if stored else 'Run folder:'} {folder}")
        _measure_turns(plans, store.RunWriter(folder, manifest), bench)


def seat_study(study: Study, bench: Device) -> list[tuple[PreparedGroup, list[PlannedRow]]]:
    say_once = cache(notify)
    return [(ready, seat_group(ready, study.settings, bench, say_once)) for ready in prepare(study)]


def cut_turns(study: Study, seated: Sequence[tuple[PreparedGroup, list[PlannedRow]]], bench: Device) -> list[TurnPlan]:
    return [turn for ready, seats in seated for turn in split_into_turns(ready, seats, study.settings, bench)]


def _measure_turns(plans: Sequence[TurnPlan], writer: store.RunWriter, bench: Device) -> None:
    earlier = store.read_run(writer.folder).samples
    turns = writer.manifest.turns
    try:
        with show_progress(sum(turn.examples * len(turn.rows) for turn in turns)) as progress:
            for index, plan in enumerate(plans):
                if not turns[index].finished:
                    TurnInProgress(index, plan, writer, bench, progress).measure(earlier)
                    gc.collect()  # the next turn needs the memory
    except ParityError as error:
        writer.commit(replace(writer.manifest, rejected=str(error)))
        raise
    except KeyboardInterrupt:
        notify(f"Interrupted. Every whole round is kept: the same command with --out {writer.folder} goes on.")
        raise
