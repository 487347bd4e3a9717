"""Numbers and users' text, made fit for a terminal."""

from __future__ import annotations

import math
import re
import unicodedata
from numbers import Integral, Real

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Control characters are spelled out, so that no label can move the cursor or recolour."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def width(text: str) -> int:
    """In terminal cells: Chinese characters take two, and accents none."""
    if text.isascii():
        return len(text)
    return sum(
        0
        if unicodedata.category(c) in ("Mn", "Me", "Cf")
        else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def show(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, Real):
        return visible(str(value))
    if isinstance(value, Integral):
        return f"{int(value):,}"
    number = float(value)
    if math.isnan(number):
        return "-"
    return f"{number:,.0f}" if 1e5 <= abs(number) < 1e9 else f"{number + 0.0:.5g}"
