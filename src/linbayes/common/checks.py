"""Checks on the options that users pass.

Each returns the value if it is valid, and otherwise raises an `InputError` that names the option.
The command line's help loads this module, so it does not import NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

from linbayes.errors import InputError, listing, quoted, suggestion


def number(
    name: str,
    value: object,
    *,
    low: float = 0.0,
    high: float = math.inf,
    strict: bool = False,
    infinite: bool = False,
) -> float:
    """Return `value` as a float, if it is a number from `low` to `high`.

    `strict` excludes both ends. Infinity is refused, except that `infinite` allows +∞.
    """
    if isinstance(value, Real) and not isinstance(value, bool):
        as_float = float(value)
        if math.isinf(as_float):
            is_allowed = infinite and as_float > 0
        else:
            is_allowed = low < as_float < high if strict else low <= as_float <= high
        if is_allowed:
            return as_float
    if math.isfinite(high):
        wanted = f"{'strictly ' if strict else ''}between {low:g} and {high:g}"
    elif low == 0:
        wanted = "above zero" if strict else "that is not negative"
    else:
        wanted = f"of at least {low:g}" if math.isfinite(low) else "that is finite"
    raise InputError(f"{name} must be a number {wanted}, not {value!r}.")


def whole_number(name: str, value: object, *, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an int, if it is an integer from `low` to `high`. 2.0 is refused."""
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    wanted = f"from {low} to {high:,.0f}" if math.isfinite(high) else f"of at least {low}"
    raise InputError(f"{name} must be a whole number {wanted}, not {value!r}.")


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, if it is one of the choices."""
    if isinstance(value, str) and value in choices:
        return value
    raise InputError(f"{name} must be {listing(map(quoted, choices), last='or')}, not {value!r}.")


def interval_level(level: object) -> float:
    """Return the probability that an interval is to hold, if it is strictly between 0 and 1."""
    return number("level", level, high=1.0, strict=True)


def known_options(call: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse any option that a call doesn't have, and offer the nearest one that it has."""
    for name in given:
        if name not in known:
            hint = suggestion(name, known) if known else "It takes none."
            raise InputError(f"{call} has no option {quoted(name)}. {hint}")


def column_names(name: str, value: object) -> list[str]:
    """Return the columns that an option names, which takes one, a list of them, or None."""
    names: list[Any] = (
        [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    )
    if not all(isinstance(each, str) for each in names):
        raise InputError(f"{name} must be the name of one column, or a list of names.")
    return names
