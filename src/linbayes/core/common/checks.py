"""Checks on the options that users pass. The command line's help loads this, so it is light."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real

from linbayes.errors import InputError, listing, quoted


def number(
    name: str,
    value: object,
    *,
    low: float = 0.0,
    high: float = math.inf,
    strict: bool = False,
    infinite: bool = False,
) -> float:
    """`value` as a float between `low` and `high`, which `strict` excludes."""
    if isinstance(value, Real) and not isinstance(value, bool):
        found = float(value)
        if math.isinf(found):
            inside = infinite and found > 0
        else:
            inside = low < found < high if strict else low <= found <= high
        if inside:
            return found
    if math.isfinite(high):
        wanted = f"{'strictly ' if strict else ''}between {low:g} and {high:g}"
    elif low == 0:
        wanted = "above zero" if strict else "that is not negative"
    else:
        wanted = f"of at least {low:g}" if math.isfinite(low) else "that is finite"
    raise InputError(f"{name} must be a number {wanted}, not {value!r}.")


def whole_number(name: str, value: object, *, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    wanted = f"from {low} to {high:,.0f}" if math.isfinite(high) else f"of at least {low}"
    raise InputError(f"{name} must be a whole number {wanted}, not {value!r}.")


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    raise InputError(f"{name} must be {listing(map(quoted, choices), last='or')}, not {value!r}.")


def interval_level(level: object) -> float:
    return number("level", level, high=1.0, strict=True)
