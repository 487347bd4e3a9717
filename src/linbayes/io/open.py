"""Whatever a user passes as data is opened as a table."""

from __future__ import annotations

from dataclasses import dataclass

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
    dtypes = None if isinstance(data, pl.LazyFrame) else getattr(data, "dtypes", None)
    if dtypes is not None and hasattr(dtypes, "items"):  # a frame of pandas or Dask
        unordered = (name for name, dtype in dtypes.items() if not getattr(dtype, "ordered", True))
        table.schema.unordered = set(map(label_of, unordered))
    format_options = table.first.options if isinstance(table, FileTable) else ()
    applying = {name: name in format_options for name in _FOR_SOME_FORMATS}
    applying["date_format"] = bool(table.schema.date_formats)
    idle = [
        name
        for name, applies in applying.items()
        if not applies and getattr(reading, name) is not None
    ]
    if idle and len(table.paths) < 2:
        raise InputError(
            f"For data of this kind, {listing(idle)} can have no effect. Leave it out."
        )
    return table


def _open(data: Data, reading: Reading) -> Table:
    """Make the kind of table that suits the data. A pandas index of dates becomes columns."""
    if isinstance(data, OnCluster):
        return ClusterFiles(find_files(data.files), reading)
    if is_path(data):
        return FileTable(find_files(data), reading)
    if is_dask(data):
        return DaskTable(data, reading)
    if isinstance(data, pl.LazyFrame):
        return LazyTable(data, reading)
    data = as_one_row(data)
    frame = to_polars(data)
    index = index_columns(data) if is_pandas(data) else []
    table = FrameTable(pl.DataFrame([*frame, *index]) if index else frame, reading)
    table.schema.row_labels |= {values.name for values in index}
    return table
