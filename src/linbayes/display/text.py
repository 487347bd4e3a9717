"""Numbers and users' text, made fit for a terminal."""

from __future__ import annotations

import math
from numbers import Integral, Real

from linbayes.errors import visible


def width(text: str) -> int:
    """Return the text's width in terminal cells: Chinese characters take two, and accents none."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def show(value: object) -> str:
    """Write a table's cell: "-" if it is undefined, and most numbers to five significant digits."""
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
