"""Measuring one turn: set-up and the parity gate, the rounds, then the closing check and the probes."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from icot_perf.analysis.schedule import round_examples, round_order
from icot_perf.analysis.validity import round_faults
from icot_perf.commands import notify
from icot_perf.errors import InputError, ParityError, RunError
from icot_perf.machine.device import Device
from icot_perf.measuring.clock import time_calls
from icot_perf.measuring.loaded_row import Loaded, LoadedRow
from icot_perf.measuring.outcomes import outcome
from icot_perf.measuring.parity import Output
from icot_perf.measuring.progress import Progress
from icot_perf.planning.turns import TurnPlan
from icot_perf.records.runs import Reading, Sample
from icot_perf.store import RunWriter


class TurnInProgress:
    """Contenders are known by their index in the turn. One that fails is given up, and the others go on."""

    def __init__(self, index: int, plan: TurnPlan, writer: RunWriter, bench: Device, progress: Progress) -> None:
        self._index, self._plan, self._writer, self._bench, self._progress = index, plan, writer, bench, progress
        self._settings = writer.manifest.study.settings
        self._turn = writer.manifest.turns[index]
        self._live: dict[int, LoadedRow] = {}
        self._outputs: dict[tuple[str, str], list[Output]] = {}

    def measure(self, earlier: Sequence[Sample]) -> None:
        """From the last whole round on. `earlier` holds the samples of the rounds before it."""
        self._remember([sample for sample in earlier if sample.turn == self._index])
        self._set_up()
        for number, examples in enumerate(round_examples(self._turn.examples, self._settings.rounds)):
            if number >= self._turn.rounds_done and self._live:
                self._round(number, examples)
        self._close()

    def _set_up(self) -> None:
        loaded: Loaded = {}
        for position, (seat, record) in enumerate(zip(self._plan.seats, self._turn.rows, strict=True)):
            if record.failure is None:
                self._stage(f"preparing {record.label} on {record.engine}")
                with self._giving_up(position):
                    contestant = LoadedRow(seat, self._plan.ready, self._settings, self._bench, loaded)
                    self._update(position, setup_s=contestant.setup_s, parity_before=contestant.opening_parity())
                    self._live[position] = contestant
                if self._turn.rounds_done and (failure := self._turn.rows[position].failure):
                    # It has run here before, so the cause will pass, and giving it up would cost its rounds.
                    raise RunError(f"{record.label!r} cannot be set up again. {failure} {self._way_on()}")
        self._commit()
        for position, contestant in list(self._live.items()):
            with self._giving_up(position):
                contestant.warm_up()

    def _round(self, number: int, examples: range) -> None:
        readings: list[Reading] = []
        for attempt in range(self._settings.retries + 1):
            self._stage(f"round {number + 1} of {self._turn.rounds}")
            samples, latest = self._attempt(number, attempt, examples)
            readings += latest
            if not (faults := round_faults(latest, self._settings.clock_tolerance)):
                break
            verdict = "measuring it again" if attempt < self._settings.retries else "it is left out of Speed"
            notify(f"Round {number + 1}: {'; '.join(faults)}; {verdict}.")
        self._turn = replace(self._turn, rounds_done=number + 1)
        self._commit(samples, readings)
        self._remember(samples)

    def _attempt(self, number: int, attempt: int, examples: range) -> tuple[list[Sample], list[Reading]]:
        turn, positions = self._turn, list(self._live)
        samples, readings = [], []
        for position in (positions[place] for place in round_order(len(positions), number)):
            contestant, record = self._live[position], turn.rows[position]
            entrant = contestant.entrant
            key = (turn.group, turn.task, record.label, record.engine, self._index, number)
            before = self._bench.snapshot()
            with self._giving_up(position):
                requests = entrant.requests[examples.start : examples.stop]
                calls = time_calls(contestant.runner, requests, self._progress.count_call)
            if position in self._live:
                readings.append(Reading(*key, attempt, before, self._bench.snapshot()))
                for example, request, call in zip(examples, requests, calls, strict=True):
                    fields = outcome(entrant, example, self._plan.ready.task.examples[example].answer, call.tokens)
                    ids = request.prompt_ids, tuple(call.tokens)
                    samples.append(Sample(*key, example, *ids, latency_ns=call.latency_ns, **fields))
        return samples, readings

    def _close(self) -> None:
        self._stage("checking outputs and probing")
        for position, contestant in list(self._live.items()):
            record = self._turn.rows[position]
            with self._giving_up(position):
                timed = self._outputs[record.label, record.engine]
                self._update(position, **contestant.probe(), parity_after=contestant.closing_parity(timed))
        self._turn = replace(self._turn, finished=True)
        self._commit()

    @contextmanager
    def _giving_up(self, position: int) -> Iterator[None]:
        try:
            yield
        except ParityError:
            raise
        except Exception as error:  # whatever it is, the other rows are worth having
            self._live.pop(position, None)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):  # a compiler's cache
                raise RunError(f"A disk is full: {error}. Make room. {self._way_on()}") from error
            self._update(position, failure=_explain(error))
            if self._bench.device.type == "cuda":
                try:
                    torch.cuda.synchronize(self._bench.device)
                except RuntimeError:
                    self._commit()  # so that the next process leaves this row out
                    found = f"{self._turn.rows[position].label!r} failed, and took the device with it"
                    raise RunError(f"{found}. {_explain(error)} {self._way_on()}") from error

    def _way_on(self) -> str:
        return f"Every whole round is kept: the same command with --out {self._writer.folder} goes on."

    def _remember(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self._outputs.setdefault((sample.label, sample.engine), []).append(Output(sample.example, sample.token_ids))

    def _update(self, position: int, **fields: Any) -> None:
        records = list(self._turn.rows)
        records[position] = replace(records[position], **fields)
        self._turn = replace(self._turn, rows=tuple(records))

    def _commit(self, samples: Sequence[Sample] = (), readings: Sequence[Reading] = ()) -> None:
        turns = list(self._writer.manifest.turns)
        turns[self._index] = self._turn
        self._writer.commit(replace(self._writer.manifest, turns=tuple(turns)), samples, readings)

    def _stage(self, text: str) -> None:
        heading = ", ".join(filter(None, (self._turn.group, self._turn.task)))
        self._progress.stage(f"{heading}: {text}", self._writer.manifest.sample_lines)


def _explain(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return "It ran out of memory. Free some, use a smaller --dtype, or give --memory-gb to measure rows in turns."
    if isinstance(error, InputError | RunError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
