"""Putting ready rows on engines, and into turns that fit the device's memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from icot_perf.analysis.schedule import round_examples
from icot_perf.engines import ENGINES, REFERENCE, choose_engine
from icot_perf.errors import InputError
from icot_perf.machine.device import Device
from icot_perf.methods import method_sha256
from icot_perf.planning.rows import PreparedGroup, PreparedRow
from icot_perf.records.runs import RowRecord, Turn
from icot_perf.records.study import Settings

_WORKSPACE = 1.05  # activations, graphs and the allocator's slack, as a share of weights and caches


class PlannedRow(NamedTuple):
    """A row on an engine: what becomes a record."""

    entrant: PreparedRow
    engine: str


class TurnPlan(NamedTuple):
    ready: PreparedGroup
    seats: tuple[PlannedRow, ...]


def seat_group(
    ready: PreparedGroup, settings: Settings, bench: Device, notify: Callable[[str], None]
) -> list[PlannedRow]:
    """Every row on every engine. `auto` takes one engine for the whole group, or its speeds would not compare."""
    networks = [network for entrant in ready.rows for network in entrant.checkpoint.networks]
    engines = []
    for name in settings.engines:
        engine, reasons = choose_engine(name, networks, getattr(torch, ready.dtype), bench.device, settings.pdl)
        engines.append(engine)
        if name == "auto":
            notify(
                f"Engine: {engine} on {bench.device}, the fastest that can run." + "".join(f" {r}." for r in reasons)
            )
    if settings.pdl and "triton" not in engines:
        raise InputError("--pdl is a switch of the triton engine, which this run does not use. Remove it.")
    return [PlannedRow(entrant, engine) for entrant in ready.rows for engine in dict.fromkeys(engines)]


def split_into_turns(
    ready: PreparedGroup, seats: list[PlannedRow], settings: Settings, bench: Device
) -> list[TurnPlan]:
    """As few turns as fit, each row together with the baseline on its engine."""
    room = bench.free_bytes() if settings.memory_gb is None else settings.memory_gb * 1e9
    baselines = {seat.engine: seat for seat in seats if seat.entrant.row.label == ready.group.baseline}
    turns: list[set[PlannedRow]] = []
    for seat in [seat for seat in seats if seat not in baselines.values()] or seats:
        pair = {seat, baselines.get(seat.engine, seat)}
        if turns and _bytes_needed(turns[-1] | pair, ready, bench) <= room:
            turns[-1] |= pair
        elif (needed := _bytes_needed(pair, ready, bench)) <= room:
            turns.append(pair)
        else:
            rows = " and ".join(sorted(repr(member.entrant.row.label) for member in pair))
            raise InputError(
                f"Not enough memory for {rows} in {ready.dtype} on {seat.engine}: about {needed / 1e9:.3g} GB is "
                f"needed, and {bench.device} has {room / 1e9:.3g} GB for it. Free some, or use a smaller --dtype."
            )
    return [TurnPlan(ready, tuple(seat for seat in seats if seat in turn)) for turn in turns]


def _bytes_needed(seats: Iterable[PlannedRow], ready: PreparedGroup, bench: Device) -> float:
    weights, values = {}, 0
    for entrant, engine in seats:
        weights[entrant.checkpoint.sha256, engine] = entrant.checkpoint.parameters
        positions = entrant.workload().positions
        values += sum(2 * positions * network.cache_width for network in entrant.checkpoint.networks)
    gated = [count for (_, engine), count in weights.items() if engine != REFERENCE]
    if bench.device.type == "cpu":  # the parity gate's reference is in the host's memory, one at a time
        values += max(gated, default=0)
    return float(_WORKSPACE * (values + sum(weights.values())) * getattr(torch, ready.dtype).itemsize)


def describe_turn(turn: TurnPlan, settings: Settings, bench: Device) -> Turn:
    group, task = turn.ready.group, turn.ready.task
    count = len(task.examples)
    records = tuple(_describe_seat(seat, turn.ready, settings, bench) for seat in turn.seats)
    rounds = len(round_examples(count, settings.rounds))
    return Turn(group.label, group.task, group.baseline, task.generated, task.sha256(), count, rounds, records)


def _describe_seat(seat: PlannedRow, ready: PreparedGroup, settings: Settings, bench: Device) -> RowRecord:
    entrant, method = seat.entrant, seat.entrant.method
    engine = ENGINES[seat.engine](bench.device, settings.pdl)
    return RowRecord(
        label=entrant.row.label,
        engine=seat.engine,
        method=entrant.row.method,
        dtype=ready.dtype,
        prompt=method.prompt,
        marker=method.marker,
        last_marker=method.last_marker,
        eos_id=method.eos_id,
        eos_count=method.eos_count,
        max_new_tokens=method.max_new_tokens,
        rule=method.rule,
        timing_only=entrant.timing_only,
        synthetic_ids=method.tokenizer.synthetic or ready.task.lengths is not None,
        hidden_passes=entrant.footprint.hidden_passes,
        weights_sha256=entrant.checkpoint.sha256,
        prompts_sha256=entrant.prompts_sha256(),
        engine_settings=engine.settings(entrant.checkpoint.networks, getattr(torch, ready.dtype)),
        shape=entrant.checkpoint.network.shape,
        method_sha256=method_sha256(entrant.row.method),
        gold_tokens=None if entrant.timing_only else entrant.gold_tokens(ready.task),
        interpreted=engine.interpreted,
        notices=entrant.notices(),
    )
