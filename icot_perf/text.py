"""Users' words in messages."""

import difflib
from collections.abc import Iterable


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them instead of obeying them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The sentence that follows a complaint about an unknown word."""
    choices = list(known)
    lowered = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), lowered, n=1):
        return f"Did you mean {lowered[close[0]]!r}?"
    return f"Choose from: {', '.join(choices)}."
