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
    """A polars frame, with null for whatever is undefined.

    This starts none of polars' threads, as `fill_nan` would, so the process can still fork.
    """
    import polars as pl

    def with_nulls(column: pl.Series) -> pl.Series:
        if not column.dtype.is_float():
            return column
        return pl.Series(column.name, column.to_numpy(), nan_to_null=True)

    return pl.DataFrame(list(map(with_nulls, pl.DataFrame(dict(columns)).get_columns())))


def plain(value: Any) -> Any:
    """A Python number, or None for one that is undefined."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def by_response(each: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    """With several responses, each statistic is a dictionary by response."""
    if len(each) == 1:
        return {key: plain(value) for key, value in each[0].items()}
    return {
        key: {name: plain(stats.get(key)) for name, stats in zip(names, each, strict=True)}
        for key in each[0]
    }


def statistics(fit: Fit, layout: Layout) -> dict[str, Any]:
    found = by_response(fit.statistics(layout), layout.outcomes)
    return {"n_rows": fit.n_rows, "total_weight": float(fit.weight), **found}
