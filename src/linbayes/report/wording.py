"""Intervals, as the report's sentences say them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from linbayes.display.rounding import number


def has_interval(row: Mapping[str, Any]) -> bool:
    return row["lower"] is not None and not math.isnan(row["lower"])


def signed_interval(row: Mapping[str, Any], factor: float, level: float) -> str:
    """Write the interval of a difference, so that no end can be read with the wrong sign."""
    if not has_interval(row):
        return ""
    lower, upper = factor * row["lower"], factor * row["upper"]
    if lower >= 0:
        ends = f"{number(lower)} to {number(upper)}"
    elif upper <= 0:
        ends = f"{number(-upper)} to {number(-lower)} lower"
    else:
        ends = f"{number(-lower)} lower to {number(upper)} higher"
    return f" ({100 * level:g}% interval: {ends})"
