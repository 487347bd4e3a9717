"""What a scorer in Python calls. An exported file has a copy of all that follows this line."""

import math
import numbers
import unicodedata
from bisect import bisect_left, bisect_right  # noqa: F401
from datetime import UTC, date, datetime
from math import atan, cos, erfc, exp, log, nan, sin, sqrt  # noqa: F401

_BLANKS = {"", "na", "n/a", "nan", "nat", "<na>", "null", "none"}
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], 1.0)
_TRUTHS |= dict.fromkeys(["false", "f", "no", "n", "0"], 0.0)


def _empty(value: object, column: str, wanted: str) -> float:
    """Return NaN for an empty cell, and refuse any other that can't be read."""
    if str(value).strip().casefold() not in _BLANKS:
        raise ValueError(f"{column!r} has {value!r}, which is not {wanted}.")
    return nan


def read_number(value: object, column: str) -> float:
    """Return a finite number, or NaN."""
    if value is None:
        return nan
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return _empty(value, column, "a number")
    return number if math.isfinite(number) else nan


def read_text(value: object, column: str) -> str:
    """Return a label, which is "" for an empty cell. The numbers 7 and 7.0 are both "7"."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if value is None or (text := str(value)) in ("nan", "NaN", "NaT", "<NA>"):
        return ""
    if isinstance(value, numbers.Real) and text.endswith(".0"):
        return text.removesuffix(".0")
    return text


def read_code(value: object, column: str) -> float:
    """Return the number that a label spells, or NaN."""
    try:
        return float(value if type(value) in (int, float) else str(value))  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        return nan


def read_boolean(value: object, column: str) -> float:
    """Return 1, 0 or NaN."""
    if type(value) is bool:
        return float(value)
    truth = _TRUTHS.get(read_text(value, column).casefold())
    return _empty(value, column, "true or false") if truth is None else truth


def read_date(value: object, column: str, local: bool = False) -> float:
    """Return the days since 1970, or NaN. A time with a zone is in UTC, unless it is `local`."""
    if not isinstance(value, date) or value != value:
        try:
            value = datetime.fromisoformat(str(value).strip())
        except ValueError:
            return _empty(value, column, 'a date such as "2024-03-01"')
    if not isinstance(value, datetime):
        return value.toordinal() - 719_163.0
    if local or value.tzinfo is None:
        value = value.replace(tzinfo=UTC)
    return value.timestamp() / 86_400


def read_local_date(value: object, column: str) -> float:
    return read_date(value, column, local=True)


def power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (ValueError, OverflowError):
        return nan
