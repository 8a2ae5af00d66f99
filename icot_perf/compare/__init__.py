"""Whether latency or accuracy regressed between stored runs, and why: `python -m icot_perf.compare`."""

import os
from pathlib import Path

from icot_perf.analysis.diagnosis.results import Comparison
from icot_perf.compare.inputs import DEFAULT_MARGIN, check_margin, read_side

__all__ = ["compare"]


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str], *, margin: float = DEFAULT_MARGIN) -> Comparison:
    """Compare two run folders, or two folders of them, row by row. Nothing is printed.

    `margin` is the change in latency that does not matter, as a fraction. Bad input raises `InputError`.
    """
    check_margin(margin)
    old_runs, new_runs = read_side(Path(old)), read_side(Path(new))

    from icot_perf.analysis.diagnosis.comparison import compare_runs  # it imports scipy

    return compare_runs(old_runs, new_runs, margin)
