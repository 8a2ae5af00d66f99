"""Answers that arrive as numbers, and their one spelling as text."""

import numbers
from decimal import Decimal

from icot_perf.errors import InputError

_SIGNIFICAND_BITS = {2: 11, 4: 24, 8: 53}  # by a float's width in bytes


def plain(number: Decimal) -> str:
    """No exponent and no needless zero. `Decimal.normalize` would round to 28 digits."""
    text = f"{number:f}" if number else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def as_text(value: object, what: str) -> str:
    """Text as it is; 18 and 18.0 as "18". `what` opens the message that refuses anything else."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        found = "null" if value is None else f"of type {type(value).__name__}"
        raise InputError(f"{what} is {found}. Give text or a number.")
    if isinstance(value, numbers.Integral):
        return plain(Decimal(int(value)))
    if isinstance(value, numbers.Rational):
        return str(value)
    number = Decimal(str(value))  # str gives the shortest digits at the float's own width
    if not number.is_finite() or abs(number.adjusted()) > 10_000:
        raise InputError(f"{what} is {value!s:.40}, which is not a usable number. Give the value as text.")
    bits = _SIGNIFICAND_BITS.get(getattr(value, "itemsize", 8), 53)
    if not isinstance(value, Decimal) and abs(number) >= 2**bits:
        raise InputError(
            f"{what} is the floating-point number {value}, and from 2^{bits} on those lose digits. "
            "Save the original values as text or integers."
        )
    return plain(number)
