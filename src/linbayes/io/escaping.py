"""A leading quote keeps a spreadsheet from running text.

Writing adds it, and reading removes it.
"""

from __future__ import annotations

import polars as pl

from linbayes.io.columns.numbers import unnamed

# Text that has such a quote already gets one more, so that removing one always restores it.
_FORMULA = r"^'*\s*[=+\-@]"
_NUMBER = r"^'*\s*[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*$|^'*-$"


def _is_risky(text: pl.Series) -> pl.Series:
    """Mark the cells that a spreadsheet would run: those like a formula, but not signed numbers."""
    return (text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)).fill_null(False)


def escaped(text: pl.Series) -> pl.Series:
    """Put a quote before each cell that a spreadsheet would run."""
    return ("'" + text).zip_with(_is_risky(text), text)


def unescaped(values: pl.Series) -> pl.Series:
    """Remove the quotes that `escaped` adds. A column that isn't text is returned as it is."""
    if values.dtype != pl.String:
        return values
    text = unnamed(values)
    if not (has_quote := text.str.starts_with("'")).any():
        return values
    return text.str.slice(1).zip_with(has_quote & _is_risky(text), text).alias(values.name)
