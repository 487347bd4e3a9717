"""A predictor that may hold dates is refused, where neither its name nor a format says so."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import polars as pl

from linbayes.common.columns import Categories, Chunk
from linbayes.errors import InputError, listing
from linbayes.io.columns.periods import could_be_dates, overlooked_format
from linbayes.io.tables import Table


def require_no_overlooked_dates(table: Table, names: Iterable[str]) -> None:
    """Refuse any of these columns whose every value could be a month or a date.

    Each is judged on all its rows, so that neither their order nor their source can matter.
    """
    for name in sorted(table.schema.maybe_dates.intersection(names)):
        is_number = table.schema.kinds[name] == "number"
        chunks = table.chunks({name: "code" if is_number else "text"})
        distinct: set[str] | None = chunks.fold(partial(_distinct_cells, name), _union)
        cells = sorted(distinct or ())
        if date_format := overlooked_format(pl.Series(cells, dtype=pl.String)):
            written = name if name.isidentifier() else f"`{name}`"
            other = f"numbers, write I({written})" if is_number else f"levels, write C({written})"
            raise InputError(
                f"Every value of {name} could be a month or a date: {listing(cells, most=4)}. If "
                f'they are, give --date-format "{date_format}" (date_format in Python). If they '
                f"are {other}."
            )


def _distinct_cells(name: str, chunk: Chunk) -> set[str] | None:
    """Return a chunk's labels if all could be dates, and otherwise just "", which is no date."""
    column = chunk.columns[name]
    assert isinstance(column, Categories)
    labels = set(column.labels)
    return labels if not labels or could_be_dates(pl.Series(list(labels))) else {""}


def _union(first: set[str], second: set[str]) -> set[str]:
    return first | second
