"""Which results a table pools, and in which order: processes, the baseline's seeds, tasks, and then seeds.

Tasks come before seeds, so the standard deviation of an average is that of each seed's own average.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from icot_perf.analysis.estimates import Jackknife
from icot_perf.analysis.merging import Part, over_processes, over_seeds, over_tasks
from icot_perf.analysis.results import Note, Pooled

__all__ = ["pool"]


def pool(repeats: Iterable[Sequence[Part]], averages: Mapping[str, tuple[str, ...]]) -> tuple[Pooled, ...]:
    """The lines that are no measured row as it stands. Each of `repeats` is from runs that repeat each other."""
    parts: list[Part] = []
    for repeated in repeats:
        rows = _grouped(repeated, lambda one: (one.group, one.task, one.label, one.engine))
        merged = [own[0] if len(own) == 1 else over_processes(own) for own in rows]
        for rivals in _grouped(merged, lambda one: (one.group, one.task, one.engine)):
            parts += _against_every_seed(rivals)
    parts += [part for label, tasks in averages.items() for part in _averages(parts, label, tasks)]
    lines: dict[Hashable, list[Part]] = defaultdict(list)
    for part in parts:
        one = part.result
        lines[
            one.run, one.group, one.task, one.engine, part.line, None if part.line else (one.label, one.method)
        ].append(part)
    pooled = (over_seeds(own) if own[0].line else own[0] for own in lines.values())
    return tuple(part.result for part in pooled if not part.as_measured)


def _grouped(parts: Iterable[Part], key: Callable[[Pooled], Hashable]) -> list[list[Part]]:
    groups = defaultdict(list)
    for part in parts:
        groups[key(part.result)].append(part)
    return list(groups.values())


def _against_every_seed(rivals: Sequence[Part]) -> Iterator[Part]:
    """A run divides by one seed of the baseline. A table divides by the mean of them all."""
    baseline = next((part for part in rivals if part.result.label == part.result.baseline), None)
    if baseline is None or baseline.line is None:
        yield from rivals
        return
    seeds = [part for part in rivals if part.line == baseline.line]
    speeds = [part.speed for part in seeds if part.speed]
    inherited = [
        note.after(f"In {part.result.label}, which Speed is divided by, ")
        for part in seeds
        if part is not baseline
        for note in part.warnings
    ]
    for part in rivals:
        if part.speed is None:
            yield part.changed(None, baseline=baseline.line)
        elif len(speeds) < len(seeds):
            note = Note("no-baseline", "Speed is not normalised: not every row of the baseline has a speed.")
            yield part.changed(None, [note], baseline=baseline.line)
        else:
            speed = Jackknife.of(lambda values: values[0] / fmean(values[1:]), [part.speed, *speeds])
            yield part.changed(speed, () if part.line == baseline.line else inherited, baseline=baseline.line)


def _averages(parts: Sequence[Part], label: str, tasks: tuple[str, ...]) -> Iterator[Part]:
    """Its tasks may come from several runs. Where a row has two results on one task, each run keeps to itself."""
    for block in _grouped((part for part in parts if part.result.task in tasks), lambda one: (one.group, one.engine)):
        twice = len({(part.result.task, part.result.label, part.result.method) for part in block}) < len(block)
        for scope in _grouped(block, lambda one: one.run) if twice else [block]:
            run = ", ".join(dict.fromkeys(part.result.run for part in scope))
            for own in _grouped(scope, lambda one: (one.label, one.method)):
                yield over_tasks(sorted(own, key=lambda part: tasks.index(part.result.task)), label, tasks, run)
