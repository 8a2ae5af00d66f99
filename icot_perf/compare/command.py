"""`compare` on the command line."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from icot_perf.analysis.diagnosis.results import Comparison
from icot_perf.commands import emit, notify
from icot_perf.compare import compare
from icot_perf.compare.inputs import DEFAULT_MARGIN, check_margin, read_side
from icot_perf.errors import InputError
from icot_perf.text import suggestion

_FORMATS = ("terminal", "markdown", "json")
_EXIT = {"regressed": 1, "not comparable": 3}
_GOOD, _BAD, _SKIP, _ABORT = 0, 1, 125, 128  # as `git bisect run` reads them


def command(
    old: Annotated[Path, Argument(help="A run folder, or a folder of run folders.")],
    new: Annotated[Path, Argument(help="The same, after the change.")],
    margin: Annotated[float, Option(help="The change in latency that does not matter: 0.05 is 5%.")] = DEFAULT_MARGIN,
    format_name: Annotated[
        str | None, Option("--format", metavar="|".join(_FORMATS), help="Default: terminal.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
    bisect: Annotated[bool, Option("--bisect", help="Exit as `git bisect run` wants: 0, 1, 125 or 128.")] = False,
) -> None:
    """Say whether latency or accuracy regressed, and why.

    Exits 0 if no regression is shown, 1 for a regression, 2 for an error, and 3 if the runs are not comparable.
    """
    on_bad_input = _ABORT
    try:
        chosen = _choose_format(format_name, as_json)
        if bisect:  # only a fault in NEW belongs to the commit under test
            check_margin(margin)
            read_side(old)
            on_bad_input = _SKIP
        comparison = compare(old, new, margin=margin)
        on_bad_input = _ABORT

        from icot_perf.rendering.comparison import to_json, to_markdown, to_terminal

        text = {"terminal": to_terminal, "markdown": to_markdown, "json": to_json}[chosen](comparison)
        emit(text.encode())
    except InputError as error:
        if not bisect:
            raise
        notify(f"error: {error}")
        raise typer.Exit(on_bad_input) from error
    raise typer.Exit(_bisect_code(comparison) if bisect else _EXIT.get(comparison.verdict, 0))


def _choose_format(name: str | None, as_json: bool) -> str:
    chosen = (name or ("json" if as_json else "terminal")).lower()
    if chosen not in _FORMATS:
        raise InputError(f"There is no format {name!r}. {suggestion(chosen, _FORMATS)}")
    if as_json and chosen != "json":
        raise InputError(f"--json and --format {name} ask for different formats. Give one of them.")
    return chosen


def _bisect_code(comparison: Comparison) -> int:
    """A wrong "good" sends the search astray for good, so one row in doubt skips the commit."""
    verdicts = {row.verdict for row in comparison.rows}
    if "regressed" in verdicts:
        return _BAD
    return _SKIP if "inconclusive" in verdicts or comparison.verdict == "not comparable" else _GOOD
