"""A fit's tables and statistics as frames and plain dictionaries."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from linbayes.core.fits.fit import Fit
from linbayes.core.summaries.layout import Layout

if TYPE_CHECKING:
    import polars as pl


def as_frame(columns: Mapping[str, Any]) -> pl.DataFrame:
    """Return the columns as a polars frame, with null for whatever is undefined.

    This starts none of polars' threads, as `fill_nan` would, so the process can still fork.
    """
    import polars as pl

    def with_nulls(column: pl.Series) -> pl.Series:
        if not column.dtype.is_float():
            return column
        return pl.Series(column.name, column.to_numpy(), nan_to_null=True)

    with_nans = pl.DataFrame(dict(columns))
    return pl.DataFrame([with_nulls(column) for column in with_nans.get_columns()])


def plain(value: Any) -> Any:
    """Return a NumPy scalar as Python's, and None for a number that is NaN or infinite."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def by_response(all_stats: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    """Merge the statistics of each response. With several, each becomes a dict by response."""
    if len(all_stats) == 1:
        return {key: plain(value) for key, value in all_stats[0].items()}
    return {
        key: {name: plain(stats.get(key)) for name, stats in zip(names, all_stats, strict=True)}
        for key in all_stats[0]
    }


def statistics(fit: Fit, layout: Layout) -> dict[str, Any]:
    """Return a fit's statistics by name, after its number of rows and their total weight."""
    stats = by_response(fit.statistics(layout), layout.outcomes)
    return {"n_rows": fit.n_rows, "total_weight": float(fit.weight), **stats}
