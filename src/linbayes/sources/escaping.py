"""The quote that keeps a spreadsheet from running text, added on writing and removed on reading."""

from __future__ import annotations

import polars as pl

from linbayes.sources.numbers import unnamed

# Text that has such a quote already gets one more, so that removing one always restores it.
_FORMULA = r"^'*\s*[=+\-@]"
_NUMBER = r"^'*\s*[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?\s*$|^'*-$"


def _is_risky(text: pl.Series) -> pl.Series:
    """A spreadsheet runs a cell that starts like a formula, unless it is a signed number."""
    return (text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)).fill_null(False)


def escaped(text: pl.Series) -> pl.Series:
    return ("'" + text).zip_with(_is_risky(text), text)


def unescaped(values: pl.Series) -> pl.Series:
    if values.dtype != pl.String:
        return values
    text = unnamed(values)
    if not (has_quote := text.str.starts_with("'")).any():
        return values
    return text.str.slice(1).zip_with(has_quote & _is_risky(text), text).alias(values.name)
