"""Tables and figures from run folders alone."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from icot_perf.analysis.results import Report
from icot_perf.errors import InputError
from icot_perf.records.runs import Run
from icot_perf.rendering.conditions import with_table_notes
from icot_perf.rendering.latex import ARTICLE_WIDTH_PT
from icot_perf.report.files import make_folder, run_folders, write_file
from icot_perf.report.formats import choose_column_names, choose_format, render
from icot_perf.store import read_run, unstarted_runs

__all__ = ["Rendered", "report"]

_WIDTHS_PT = (100, 2000)


class Rendered(NamedTuple):
    results: Report  # every figure, at full precision
    text: str  # the report in the format asked for
    figures: tuple[Path, ...]  # the files written


def report(
    *runs: str | os.PathLike[str],
    format: str | None = None,
    output: str | os.PathLike[str] | None = None,
    columns: str | Sequence[str] | None = None,
    figures: str | os.PathLike[str] | None = None,
    latex_width_pt: float = ARTICLE_WIDTH_PT,
) -> Rendered:
    """Join run folders, or folders of them, into one table. Nothing is printed.

    `format` is terminal, markdown, latex, csv, json or html; by default, what the suffix of `output` stands for, or
    terminal. The text is also written to `output`, if given. `columns` names what stands beside Acc and Speed:
    intervals, examples-per-s, latency, passes, tokens, joules, n, counts. `figures` is a folder for the figures, as
    PDF, SVG and PNG. A LaTeX table is laid out to fit `latex_width_pt`. Bad input raises `InputError`.
    """
    from icot_perf.analysis.summary import summarize  # it imports scipy, which --help need not wait for

    target = None if output is None else Path(output)
    format_name = choose_format(format, target)
    column_names = choose_column_names(columns, format_name)
    if not _WIDTHS_PT[0] <= latex_width_pt <= _WIDTHS_PT[1]:
        raise InputError(
            f"--latex-width-pt is {latex_width_pt:g}. Give the \\linewidth in points, from {_WIDTHS_PT[0]} to "
            f"{_WIDTHS_PT[1]}."
        )
    folders = run_folders([Path(run) for run in runs])
    stored = [read_run(folder) for folder in folders]
    results = with_table_notes(summarize(stored))
    if any(unstarted_runs(Path(run)) for run in runs):
        results = replace(results, finished=False)
    text = render(results, stored, format_name, column_names, target.stem if target else "results", latex_width_pt)
    if figures is not None:
        make_folder(Path(figures), "--figures")  # first, since the output may lie in it
    if target is not None:
        write_file(target, text.encode(), "--output", folders)
    return Rendered(results, text, () if figures is None else _write_figures(results, stored, Path(figures)))


def _write_figures(results: Report, runs: Sequence[Run], folder: Path) -> tuple[Path, ...]:
    from icot_perf.rendering.evidence import gather
    from icot_perf.rendering.figures import pictures

    paths = []
    for picture in pictures(gather(results, runs), runs):
        for file_type, content in picture.render().items():
            paths.append(folder / f"{picture.name}.{file_type}")
            write_file(paths[-1], content, "--figures", [Path(run.folder) for run in runs])
    return tuple(paths)
