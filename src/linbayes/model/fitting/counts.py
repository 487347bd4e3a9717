"""Telling a count from a score or a measurement that happens to be whole."""

from __future__ import annotations

import re

_MEASURED = re.compile(
    r"(?i)(?<![a-z])(score|rating|grade|mark|scale|index|rank|percent|pct|dist|distance|km|miles?|"
    r"length|height|weight|age|time|duration|minutes|hours|price|cost|income|wage|earnings)s?"
    r"(?![a-z])"
)
_LARGEST_COUNT = 10_000  # past which a whole number is more often a sum of money
_MEAN_IN_RANGE = 0.4  # a count leans to its lower end, and a score on a fixed scale need not


def looks_like_count(name: str, low: float, mean: float, high: float) -> bool:
    """Say whether whole numbers start at 0 or 1, trail off, and are not named as a measure."""
    if _MEASURED.search(name) or not (0 <= low <= 1 and 2 <= high <= _LARGEST_COUNT):
        return False
    return mean - low < _MEAN_IN_RANGE * (high - low)
