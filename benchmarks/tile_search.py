"""The search behind tune.py, apart from any card: which tiles to try, and when one has won."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from icot_kernels.matvec import MatvecTile
from icot_kernels.tuned import Entries, Tile

MIN_GAIN = 0.005  # of a whole step; less would be noise


class Trials(Protocol):
    def tiles(self, entries: Entries) -> dict[str, Tile]:
        """Every tile of a step under these entries, by its shape's key."""

    def objection(self, entries: Entries) -> str | None:
        """What compiling shows against them."""

    def step_us(self, entries: Entries) -> float: ...

    def passes_parity(self, entries: Entries) -> bool: ...


class Outcome(NamedTuple):
    entries: Entries
    first_us: float
    best_us: float
    converged: bool  # no neighbour of the winner is left to try


def neighbours(tile: Tile, pdl: bool) -> Iterator[Tile]:
    """Tiles one change away."""
    changes: list[dict[str, Any]] = []
    for factor in (2, 0.5):
        scaled = {name: int(value * factor) for name, value in tile._asdict().items() if type(value) is int}
        changes += [{name: value} for name, value in scaled.items()]
        if isinstance(tile, MatvecTile):  # each of these keeps one wide load to a thread
            changes += [{"warps": scaled["warps"], name: scaled[name]} for name in ("rows", "chunk")]
            changes.append({"rows": scaled["rows"], "chunk": int(tile.chunk / factor)})
    if isinstance(tile, MatvecTile):
        changes.append({"eviction": "evict_last" if tile.eviction == "evict_first" else "evict_first"})
        changes += [{"late_trigger": not tile.late_trigger}] * pdl
    for candidate in dict.fromkeys(tile._replace(**change) for change in changes):
        if (
            candidate.warps <= 16
            and getattr(candidate, "stack", 1) <= 4
            and all(value >= 1 for value in candidate if type(value) is int)
        ):
            yield candidate


def search(
    trials: Trials, entries: Entries, pdl: bool, in_time: Callable[[], bool], log: Callable[[str], None]
) -> Outcome:
    """Hill-climb on whole steps, taking the shapes in turn so that a short budget still visits each."""
    first_us = best_us = trials.step_us(entries)
    tried = set(trials.tiles(entries).items())
    while True:
        untried = [
            [(key, other) for other in neighbours(tile, pdl) if (key, other) not in tried]
            for key, tile in trials.tiles(entries).items()
        ]
        turn = list(filter(None, next(itertools.zip_longest(*untried), ())))
        if not turn:
            return Outcome(entries, first_us, best_us, converged=True)
        for key, tile in turn:
            if not in_time():
                return Outcome(entries, first_us, best_us, converged=False)
            tried.add((key, tile))
            candidate = entries | {key: tile._asdict()}
            verdict, step_us = _judge(trials, entries, candidate, best_us)
            log(f"{key}: {tile}: {verdict}")
            if step_us is not None:
                entries, best_us = candidate, step_us


def _judge(trials: Trials, holder: Entries, candidate: Entries, best_us: float) -> tuple[str, float | None]:
    if objection := trials.objection(candidate):
        return f"pruned, {objection}", None
    if (step_us := trials.step_us(candidate)) > best_us * (1 - MIN_GAIN):
        return f"{step_us:.1f} µs", None
    # Both again, side by side: the first time may have been luck, or the card may have sped up since.
    held_us, step_us = trials.step_us(holder), trials.step_us(candidate)
    if step_us > held_us * (1 - MIN_GAIN):
        return f"{step_us:.1f} µs on a second look, against {held_us:.1f}", None
    if not trials.passes_parity(candidate):
        return "FAILS PARITY", None
    return f"{step_us:.1f} µs, the best so far", step_us
