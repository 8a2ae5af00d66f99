"""Filling the HTML templates, and the table alone for a notebook. Importing this module imports jinja2."""

from typing import Any

import jinja2

from icot_perf.analysis.results import Report
from icot_perf.rendering.columns import ON_SCREEN
from icot_perf.rendering.table import Table, build_table
from icot_perf.text import printable


def fill_template(name: str, **values: Any) -> str:
    """Every value is escaped."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("icot_perf.rendering", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    return templates.get_template(name).render(values)


def notebook_table(shown: Report | Table) -> str:
    """Its marks are no links, since a notebook may hold many tables."""
    table = build_table(shown, ON_SCREEN) if isinstance(shown, Report) else shown
    return fill_template("table.jinja", table=table, linked=False)
