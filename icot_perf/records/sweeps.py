"""The labels of swept rows."""

import re
from collections.abc import Mapping

PLACEHOLDER = re.compile(r"\{(\w+)\}")


def fill(template: str, values: Mapping[str, object]) -> str:
    """Braces around anything else are the user's text."""
    return PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), template)


def swept_label(template: str, point: Mapping[str, object], unsaid: Mapping[str, object] | None = None) -> str:
    """A key of `point` that the template does not show is added to it. Those of `unsaid` are only filled in."""
    unnamed = ", ".join(f"{key}={value}" for key, value in point.items() if f"{{{key}}}" not in template)
    return fill(template, {**point, **(unsaid or {})}) + f" ({unnamed})" * bool(unnamed)
