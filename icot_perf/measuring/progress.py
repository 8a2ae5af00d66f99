"""Progress on standard error. It draws only between calls, and from no thread, so it never runs inside the clock."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from icot_perf.commands import notify
from icot_perf.text import printable

_REDRAW_SECONDS = 0.2


class Progress:
    def __init__(self, bar: rich.progress.Progress, total_calls: int) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=total_calls)
        self._drawn = 0.0

    def stage(self, text: str, calls_done: int) -> None:
        self._bar.update(self._task, description=printable(text), completed=calls_done, refresh=True)
        if self._bar.disable:  # a log file
            notify(text)

    def count_call(self) -> None:
        self._bar.advance(self._task)
        if time.monotonic() > self._drawn + _REDRAW_SECONDS:
            self._bar.refresh()
            self._drawn = time.monotonic()


@contextmanager
def show_progress(total_calls: int) -> Iterator[Progress]:
    console = Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with rich.progress.Progress(*columns, console=console, **options) as bar:  # type: ignore[arg-type]
        yield Progress(bar, total_calls)
