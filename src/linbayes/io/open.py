"""Whatever a user passes as data is opened as a table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from linbayes.common.labels import label_of
from linbayes.errors import InputError, listing
from linbayes.io.dask import ClusterFiles, DaskTable
from linbayes.io.interop import Data, as_one_row, index_columns, is_pandas, to_polars
from linbayes.io.options import Reading
from linbayes.io.paths import Paths, find_files, is_path
from linbayes.io.tables import FileTable, FrameTable, LazyTable, Table
from linbayes.parallel.dask import is_dask
from linbayes.parallel.forks import require_polars

_FOR_SOME_FORMATS = ("sheet", "skip_rows", "names", "encoding", "separator", "comment")


@dataclass(frozen=True)
class OnCluster:
    """This marks files for the workers of the current Dask cluster to read."""

    files: Paths


def open_table(data: Data, reading: Reading) -> Table:
    """Open any data as a table, and refuse an option of reading that can have no effect on it."""
    if isinstance(data, Table):
        return data
    require_polars()
    table = _open(data, reading)
    table.origin = data
    format_options = table.first.options if isinstance(table, FileTable) else ()
    idle = [
        name
        for name in _FOR_SOME_FORMATS
        if getattr(reading, name) is not None and name not in format_options
    ]
    if reading.date_format is not None and not table.schema.date_formats:
        idle.append("date_format")
    if idle and len(table.paths) < 2:
        raise InputError(
            f"For data of this kind, {listing(idle)} can have no effect. Leave it out."
        )
    return table


def optional_table(data: Data, options: Mapping[str, Any]) -> Table | None:
    """Open data with these options of reading or, if there is none, refuse them."""
    if data is not None:
        return open_table(data, Reading(**options))
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"Without data, {listing(given)} can have no effect. Leave it out.")
    return None


def _open(data: Data, reading: Reading) -> Table:
    """Make the kind of table that suits the data. A pandas index of dates becomes columns."""
    if isinstance(data, OnCluster):
        return ClusterFiles(find_files(data.files), reading)
    if is_path(data):
        return FileTable(find_files(data), reading)
    if is_dask(data):
        table = DaskTable(data, reading)
        table.schema.unordered = _unordered(data)
        return table
    if isinstance(data, pl.LazyFrame):
        return LazyTable(data, reading)
    data = as_one_row(data)
    frame = to_polars(data)
    if not is_pandas(data):
        return FrameTable(frame, reading)
    index = index_columns(data)
    return FrameTable(
        pl.DataFrame([*frame, *index]) if index else frame,
        reading,
        row_labels=[values.name for values in index],
        unordered=_unordered(data) if pl.Enum in map(type, frame.dtypes) else (),
    )


def _unordered(data: Any) -> set[str]:
    """Name the categories of a pandas or Dask frame whose levels imply no ranking."""
    dtypes = data.dtypes.items()
    return {label_of(name) for name, dtype in dtypes if not getattr(dtype, "ordered", True)}
