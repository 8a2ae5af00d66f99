"""Labels as a table shows them."""

from icot_perf.records.presentation import Presentation, Wording
from icot_perf.rendering.latex_text import escape
from icot_perf.text import printable


class Name(str):
    """Plain text without control characters, which also knows its LaTeX source."""

    latex: str


def shown(label: str, presentation: Presentation, suffix: str = "") -> Name:
    """Only the explicit LaTeX form of a label escapes being escaped."""
    name = Name(printable(presentation.text(label) + suffix))
    raw = presentation.labels.get(label, Wording()).latex
    name.latex = escape(name) if raw is None else f"{{{raw}}}{escape(printable(suffix))}"
    return name
