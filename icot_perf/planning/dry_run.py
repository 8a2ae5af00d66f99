"""The plan of a study, checked in full, with no weights loaded and nothing written."""

from collections.abc import Iterator, Sequence

from icot_perf.analysis.schedule import round_examples
from icot_perf.machine.device import open_device
from icot_perf.planning.rows import PreparedGroup
from icot_perf.planning.turns import PlannedRow, TurnPlan
from icot_perf.profile.run import cut_turns, seat_study
from icot_perf.records import Record
from icot_perf.records.study import Study


class RowPreview(Record):
    group: str
    task: str
    label: str
    model: str
    method: str
    engine: str
    dtype: str
    turn: int
    is_baseline: bool
    timing_only: bool
    examples: int
    rounds: int
    eos_count: int
    max_new_tokens: int  # of the first example
    hidden_passes: int
    prompt: str
    prompt_ids: tuple[int, ...]


class Plan(Record):
    device: str
    rows: tuple[RowPreview, ...]
    sbatch: tuple[str, ...] | None = None  # the options of each job, if there are jobs


def plan_study(study: Study) -> Plan:
    with open_device(study.settings) as bench:
        turns = cut_turns(study, seat_study(study, bench), bench)
    return Plan(str(bench.device), _rows(turns, study))


def plan_jobs(study: Study, groups: Sequence[PreparedGroup], sbatch: Sequence[str]) -> Plan:
    """Only a job meets the device, so engines stand as they were asked for, and no group is cut into turns yet."""
    engines = dict.fromkeys(study.settings.engines)
    turns = [
        TurnPlan(ready, tuple(PlannedRow(entrant, engine) for entrant in ready.rows for engine in engines))
        for ready in groups
    ]
    return Plan(study.settings.device, _rows(turns, study), tuple(sbatch))


def _rows(turns: Sequence[TurnPlan], study: Study) -> tuple[RowPreview, ...]:
    return tuple(_row(index, turn, seat, study) for index, turn in enumerate(turns) for seat in turn.seats)


def _row(index: int, turn: TurnPlan, seat: PlannedRow, study: Study) -> RowPreview:
    group, examples, entrant = turn.ready.group, turn.ready.task.examples, seat.entrant
    first, tokenizer = entrant.requests[0], entrant.method.tokenizer
    text = (
        entrant.method.prompt_text(examples[0].question) if tokenizer.synthetic else tokenizer.spell(first.prompt_ids)
    )
    return RowPreview(
        group=group.label,
        task=group.task,
        label=entrant.row.label,
        model=entrant.row.model,
        method=entrant.row.method,
        engine=seat.engine,
        dtype=turn.ready.dtype,
        turn=index,
        is_baseline=entrant.row.label == group.baseline,
        timing_only=entrant.timing_only,
        examples=len(examples),
        rounds=len(round_examples(len(examples), study.settings.rounds)),
        eos_count=first.eos_count,
        max_new_tokens=first.max_new_tokens,
        hidden_passes=entrant.footprint.hidden_passes,
        prompt=text,
        prompt_ids=first.prompt_ids,
    )


def plan_lines(plan: Plan) -> Iterator[str]:
    if plan.sbatch is not None:
        yield f"One Slurm job for each group: sbatch {' '.join(plan.sbatch)}"
    turn = None
    for row in plan.rows:
        if row.turn != turn:
            turn = row.turn
            turns = sorted({other.turn for other in plan.rows if (other.group, other.task) == (row.group, row.task)})
            part = f"turn {turns.index(turn) + 1} of {len(turns)}" * (len(turns) > 1)
            heading = ", ".join(filter(None, (row.group, row.task, part)))
            yield f"{heading}: {row.examples} examples in {row.rounds} rounds, {row.dtype} on {plan.device}"
        yield f"  {row.label}{' (baseline)' * row.is_baseline}: {row.method} on {row.engine}, {row.model}"
        stop = f"at EOS number {row.eos_count} or " * (not row.timing_only) + f"after {row.max_new_tokens} tokens"
        yield f"    stops:  {stop}" + " (timing-only)" * row.timing_only + f"; {row.hidden_passes} hidden passes"
        yield f"    prompt: {row.prompt!r}"
        yield f"    ids:    {list(row.prompt_ids)}"
