"""Numbers as a sentence gives them."""

from __future__ import annotations


def number(value: float) -> str:
    """Write three significant digits, or a whole number with commas from a thousand up."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"
