"""Whatever a user passes as data, opened as a table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from linbayes.engine.cluster import is_dask
from linbayes.sources.files import (
    find_files,
    is_path,
)
from linbayes.sources.frames import to_polars
from linbayes.sources.reading import Reading
from linbayes.sources.remote import ClusterFiles, DaskTable
from linbayes.sources.tables import FileTable, FrameTable, LazyTable, Table


@dataclass(frozen=True)
class OnCluster:
    """Files for the workers of the current Dask cluster to read."""

    files: Any


def open_table(data: Any, reading: Reading) -> Table:
    if isinstance(data, Table):
        return data
    if isinstance(data, OnCluster):
        return ClusterFiles(find_files(data.files), reading)
    if is_path(data):
        return FileTable(find_files(data), reading)
    if is_dask(data):
        return DaskTable(data, reading)
    return (
        LazyTable(data, reading)
        if isinstance(data, pl.LazyFrame)
        else FrameTable(to_polars(data), reading)
    )
