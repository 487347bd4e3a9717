"""A row with fewer fields than the header may have values that slid into the wrong columns.

Some programs leave off the empty cells at the end of a row. Had a field been lost instead, the
row's last value would belong to a later column. So such a row is read only if that can't be.
"""

from __future__ import annotations

import re

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices, Mask
from linbayes.io.columns.dates import DATE_PATTERN
from linbayes.io.columns.numbers import is_missing, unnamed
from linbayes.io.header import UNNAMED, is_blank

_NUMBER = r"^[-+−(]?\W?[.,]?[0-9][-+0-9.,'’\seE%)]*\W?$"
_REMARKS = re.compile(r"note|comment|remark|bemerkung|kommentar|备注", re.IGNORECASE)
_EXAMPLE_ROWS = 200
# After 30 values, each seen thrice, a new one is rare enough (Good-Turing) to count as foreign.
_LEAST_VALUES, _LEAST_REPEATS = 30, 3


def example_rows(sample: pl.DataFrame) -> pl.DataFrame:
    """Choose the first rows, and the first that reach the last column, to judge later ones by."""
    if not sample.width or not (last := sample.to_series(sample.width - 1)).null_count():
        return sample.head(_EXAMPLE_ROWS)
    reaching = unnamed(last).is_not_null().arg_true().head(_EXAMPLE_ROWS).to_numpy()
    return sample[np.union1d(np.arange(min(_EXAMPLE_ROWS, sample.height)), reaching)]


def first_unsound_row(
    raw: pl.DataFrame, n_fields: Indices, examples: pl.DataFrame | None, *, cut: bool
) -> int | None:
    """Return the position of the first short row that can't be read safely, or None.

    `n_fields` counts each row's fields, `examples` holds earlier rows of the file, and `cut` says
    that the last row has no line end.
    """
    if not raw.height:
        return None
    # Where most rows end in a spare separator, one that has none lacks a field too.
    n_lacking = max(raw.width, int(np.median(n_fields))) - n_fields
    named = [index for index, name in enumerate(raw.columns) if not name.startswith(UNNAMED)]
    final_column = max(named, default=raw.width - 1)
    stops_early = is_blank(unnamed(raw.to_series(final_column))).to_numpy()
    short_rows = np.flatnonzero((n_lacking > 0) & stops_early)
    last_columns = _last_values(raw[short_rows])
    short_rows, last_columns = short_rows[last_columns >= 0], last_columns[last_columns >= 0]
    if not len(short_rows):
        return None
    examples = raw.clear() if examples is None else examples
    n_stopping_early = stops_early.sum() + examples.to_series(final_column).null_count()
    if n_stopping_early < 2:  # one row shows no habit
        return int(short_rows[0])

    def known_values(index: int) -> pl.Series:
        return _values(pl.concat([_text(frame.to_series(index)) for frame in (examples, raw)]))

    unsound = (short_rows == raw.height - 1) & cut
    for last_column in np.unique(last_columns).tolist():
        ends_here = last_columns == last_column
        cells = _values(_text(raw.to_series(last_column).gather(short_rows[ends_here])))
        home = known_values(last_column)
        # A value can have moved left by as many columns as its row lacks fields.
        reach = last_column + n_lacking[short_rows[ends_here]]
        for later in range(last_column + 1, min(int(reach.max()), final_column) + 1):
            later_values = known_values(later)
            if len(later_values) or examples.height or (n_fields > later).any():
                fits = _could_belong(cells, home, later_values)
            else:  # no row shows what this column holds
                fits = (_value_kinds(cells) == "word") | (not _REMARKS.search(raw.columns[later]))
            unsound[ends_here] |= fits & (reach >= later)
    return int(short_rows[unsound][0]) if unsound.any() else None


def _text(values: pl.Series) -> pl.Series:
    return unnamed(values).cast(pl.String)


def _last_values(rows: pl.DataFrame) -> Indices:
    """Return the column of each row's last value, or -1 if it has none."""
    last = np.full(rows.height, -1)
    for column in reversed(range(rows.width)):
        if (last >= 0).all():
            break
        values = unnamed(rows.to_series(column))
        missing = (
            is_missing(values) if values.dtype == pl.String else values.fill_nan(None).is_null()
        )
        last[(last < 0) & ~missing.to_numpy()] = column
    return last


def _values(text: pl.Series) -> pl.Series:
    """Drop the missing cells, and spell each number one way, however it was parsed."""
    text = text.drop_nulls()
    text = text.filter(~is_missing(text)).str.strip_chars()
    return text.cast(pl.Float64, strict=False).cast(pl.String).fill_null(text)


def _value_kinds(values: pl.Series) -> np.ndarray:
    """Classify each cell of text as "date", "number" or "word"."""
    dates, numbers = (
        values.str.contains(pattern).to_numpy() for pattern in (DATE_PATTERN, _NUMBER)
    )
    return np.select([dates, numbers], ["date", "number"], "word")


def _could_belong(cells: pl.Series, home: pl.Series, candidate: pl.Series) -> Mask:
    """Mark the cells that could have slid out of another column.

    `home` has the values of the column that they are in, and `candidate` those of the other. A cell
    must be of a kind that is common in the other column. If that column has a settled set of
    levels, the cell must be one of them.
    """
    cell_kinds = _value_kinds(cells)
    kinds, counts = np.unique(_value_kinds(candidate.head(10_000)), return_counts=True)
    same_kind = np.isin(cell_kinds, kinds[counts >= counts.sum() / 10])
    if not same_kind.any():
        return same_kind
    seen = cells.is_in(candidate.implode()).to_numpy()
    if len(candidate) >= _LEAST_VALUES and (candidate.unique_counts() >= _LEAST_REPEATS).all():
        return seen
    is_level = cells.is_in(home.filter(home.is_duplicated()).implode()).to_numpy()
    return same_kind & (seen | ~(is_level & (cell_kinds == "word")))
