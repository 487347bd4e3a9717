"""Whatever a user passes as data, opened as a table."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import polars as pl

from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import Notice, announce
from linbayes.engine.cluster import is_dask
from linbayes.errors import InputError, listing
from linbayes.sources.delimited import DelimitedFile
from linbayes.sources.files import (
    Sheet,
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


@cache
def _first_process() -> int:
    return os.getpid()


def open_table(data: Any, reading: Reading) -> Table:
    if isinstance(data, Table):
        return data
    if _first_process() != os.getpid():
        raise InputError(
            "This process was forked after a table was read, and polars would hang in it. Start it "
            'with spawn: multiprocessing.get_context("spawn").'
        )
    table = _open(data, reading)
    if hasattr(dtypes := getattr(data, "dtypes", None), "items"):  # pandas, or Dask's
        lists = (
            name for name, own in cast(Any, dtypes).items() if not getattr(own, "ordered", True)
        )
        table.schema.unordered = set(map(label_of, lists))
    first = getattr(table, "first", None)
    applying = {
        "sheet": isinstance(first, Sheet),
        "date_format": bool(table.schema.date_formats),
        **dict.fromkeys(("skip_rows", "names"), isinstance(first, Sheet | DelimitedFile)),
        **dict.fromkeys(("encoding", "separator", "comment"), isinstance(first, DelimitedFile)),
    }
    idle = [
        name
        for name, applies in applying.items()
        if not applies and getattr(reading, name) is not None
    ]
    if idle and len(table.paths) < 2:
        announce([Notice("data", f"For data of this kind, {listing(idle)} can have no effect.")])
    return table


def _open(data: Any, reading: Reading) -> Table:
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
