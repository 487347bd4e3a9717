"""Rows with fewer fields than the header, whose values may have slid into the wrong columns.

Some programs leave off the empty cells at the end of a row. Had a field been lost instead, the
row's last value would belong to a later column. So such a row is read only if that can't be.
"""

from __future__ import annotations

import re

import numpy as np
import polars as pl

from linbayes.core.linalg.arrays import Indices, Mask
from linbayes.sources.dates import DATE_PATTERN
from linbayes.sources.header import UNNAMED, is_blank
from linbayes.sources.numbers import is_missing, unnamed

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
    """Find the first short row that can't be read safely. `cut` says the last has no line end."""
    if not raw.height:
        return None
    # Where most rows end in a spare separator, one that has none lacks a field too.
    lacking = max(raw.width, int(np.median(n_fields))) - n_fields
    named = [at for at, name in enumerate(raw.columns) if not name.startswith(UNNAMED)]
    end = max(named, default=raw.width - 1)
    stops_early = is_blank(unnamed(raw.to_series(end))).to_numpy()
    rows = np.flatnonzero((lacking > 0) & stops_early)
    last = _last_values(raw[rows])
    rows, last = rows[last >= 0], last[last >= 0]
    if not len(rows):
        return None
    examples = raw.clear() if examples is None else examples
    if stops_early.sum() + examples.to_series(end).null_count() < 2:  # one row shows no habit
        return int(rows[0])

    def column(at: int) -> pl.Series:
        return _values(pl.concat([_text(each.to_series(at)) for each in (examples, raw)]))

    unsound = (rows == raw.height - 1) & cut
    for at in np.unique(last).tolist():
        here = last == at
        cells, home = _values(_text(raw.to_series(at).gather(rows[here]))), column(at)
        reach = at + lacking[rows[here]]
        for later in range(at + 1, min(int(reach.max()), end) + 1):
            held = column(later)
            if len(held) or examples.height or (n_fields > later).any():
                fits = _could_belong(cells, home, held)
            else:  # no row shows what this column holds
                fits = (_sorts(cells) == "word") | (not _REMARKS.search(raw.columns[later]))
            unsound[here] |= fits & (reach >= later)
    return int(rows[unsound][0]) if unsound.any() else None


def _text(values: pl.Series) -> pl.Series:
    return unnamed(values).cast(pl.String)


def _last_values(rows: pl.DataFrame) -> Indices:
    """Return the place of each row's last value, or -1 if it has none."""
    last = np.full(rows.height, -1)
    for at in reversed(range(rows.width)):
        if (last >= 0).all():
            break
        values = unnamed(rows.to_series(at))
        missing = (
            is_missing(values) if values.dtype == pl.String else values.fill_nan(None).is_null()
        )
        last[(last < 0) & ~missing.to_numpy()] = at
    return last


def _values(text: pl.Series) -> pl.Series:
    """Drop the missing cells, and spell each number one way, however it was parsed."""
    text = text.drop_nulls()
    text = text.filter(~is_missing(text)).str.strip_chars()
    return text.cast(pl.Float64, strict=False).cast(pl.String).fill_null(text)


def _sorts(values: pl.Series) -> np.ndarray:
    dates, numbers = (values.str.contains(p).to_numpy() for p in (DATE_PATTERN, _NUMBER))
    return np.select([dates, numbers], ["date", "number"], "word")


def _could_belong(cells: pl.Series, home: pl.Series, held: pl.Series) -> Mask:
    """Say which cells of the column `home` could have come from the column that has `held`."""
    sorts = _sorts(cells)
    kinds, counts = np.unique(_sorts(held.head(10_000)), return_counts=True)
    same_sort = np.isin(sorts, kinds[counts >= counts.sum() / 10])
    if not same_sort.any():
        return same_sort
    seen = cells.is_in(held.implode()).to_numpy()
    if len(held) >= _LEAST_VALUES and (held.unique_counts() >= _LEAST_REPEATS).all():
        return seen
    is_level = cells.is_in(home.filter(home.is_duplicated()).implode()).to_numpy()
    return same_sort & (seen | ~(is_level & (sorts == "word")))
