"""Parquet files, with what pandas and partitioned folders add to them."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from linbayes.core.common.columns import Kind
from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import Notice
from linbayes.engine.progress import report_progress
from linbayes.errors import InputError, listing
from linbayes.sources.frames import (
    SAMPLE_ROWS,
    any_time_zone,
    in_utc,
    ordered_fields,
    with_tidy_names,
)
from linbayes.sources.kinds import Schema

_CELLS = 2**22
_LAST_NANOSECOND = 2**63 - 1


class Partition(str):
    """A path, with the values that folders such as year=2024 give its rows."""

    keys: dict[str, pl.Series]


def with_partitions(paths: list[str], top: str) -> list[str]:
    folders = (Path(os.path.relpath(path, top or ".")).parts[:-1] for path in paths)
    found = [
        {unquote(p.partition("=")[0]): unquote(p.partition("=")[2]) for p in parts if "=" in p}
        for parts in folders
    ]
    if not any(found):
        return paths
    text = pl.DataFrame(found, infer_schema_length=None).select(
        pl.all().replace("__HIVE_DEFAULT_PARTITION__", None)
    )
    columns = list(map(_typed, text))
    parts = [Partition(path) for path in paths]
    for at, part in enumerate(parts):
        part.keys = {values.name: values[at : at + 1] for values in columns}
    return list(parts)


def _typed(values: pl.Series) -> pl.Series:
    """Whole numbers stay exact: as text, where they are too long for 64 bits."""
    whole = values.str.contains(r"^-?\d+$").all()
    numbers = values.cast(pl.Int64 if whole else pl.Float64, strict=False)
    plain = numbers.null_count() == values.null_count() and not values.str.contains(r"^0\d").any()
    return numbers if plain else values


class ParquetFile:
    def __init__(self, name: str, source: Any, keys: dict[str, pl.Series]) -> None:
        self.name, self.keys, self._source = name, keys, source
        self.notices: list[Notice] = []
        with self._reading():
            self._scan = pl.scan_parquet(source, glob=False)
            types = self._scan.collect_schema()
            self._notes = pl.read_parquet_metadata(source)
            if "ARROW:schema" not in self._notes:  # INT96 has years that nanoseconds can't reach
                coarse = {
                    k: pl.Datetime("us") if v == pl.Datetime("ns") else v for k, v in types.items()
                }
                casts = pl.ScanCastOptions(datetime_cast="nanosecond-downcast")
                self._scan = pl.scan_parquet(source, glob=False, schema=coarse, cast_options=casts)
            self.n_rows = int(self._scan.select(pl.len()).collect().item())
        self._names = list(map(label_of, types))
        self.sample = self.rows(None, 0, min(SAMPLE_ROWS, _CELLS // max(len(types), 1)))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with any_time_zone():
                yield
        except (
            pl.exceptions.PolarsError,
            pl.exceptions.PanicException,
            OSError,
            ValueError,
        ) as error:
            raise InputError(f"{self.name} is a damaged or incomplete Parquet file.") from error

    def rows(self, columns: list[str] | None, start: int, count: int) -> pl.DataFrame:
        scan = self._scan.slice(start, count)
        if columns is not None:
            scan = scan.select(
                pl.nth([self._names.index(n) for n in columns if n in self._names] or [0])
            )
        with self._reading():
            frame = in_utc(scan.collect())
            if frame.height != min(count, self.n_rows - start):
                raise ValueError("its rows are not those that its footer counts")
        frame = with_tidy_names(frame)
        if "ARROW:schema" not in self._notes:
            self._refuse_clipped_times(frame)
        added = (
            v.new_from_index(0, frame.height) for k, v in self.keys.items() if k not in self._names
        )
        return frame.hstack(list(added))

    def _refuse_clipped_times(self, frame: pl.DataFrame) -> None:
        for times in frame.select(pl.col(pl.Datetime("us", "*"), pl.Datetime("us"))):
            if (times.to_physical().abs() - _LAST_NANOSECOND // 1000).is_between(0, 1).any():
                raise InputError(
                    f"{times.name} in {self.name} has times outside the years 1678 to 2261, which "
                    f"polars {pl.__version__} can't read from INT96. Upgrade polars."
                )

    def spans(self, columns: list[str]) -> list[tuple[int, int]]:
        step = max(_CELLS // max(len(columns), 8), 1000)
        return [(start, step) for start in range(0, self.n_rows, step)]

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        for start, count in self.spans(columns):
            report_progress(self.name, min((start + count) / self.n_rows, 1.0))
            yield self.rows(columns, start, count)

    def as_written(self, schema: Schema) -> Schema:
        """The index of pandas is no predictor. Its categories have an order, as Arrow's may."""
        with self._reading():
            notes = json.loads(self._notes.get("pandas", "{}"))
        index = {label_of(x) for x in notes.get("index_columns", ()) if type(x) is str}
        columns = notes.get("columns", ())
        fields = [c.get("field_name") for c in columns if c.get("pandas_type") == "categorical"]
        numeric = [f for f in fields if schema.kinds.get(label_of(f)) == "number"]
        codes: dict[str, Kind] = dict.fromkeys(map(label_of, numeric), "code")
        listed = [f for f in fields if label_of(f) in self._names and f not in numeric]
        with self._reading():
            by_polars = b"_PL_" in base64.b64decode(self._notes.get("ARROW:schema", ""))
        types = {} if by_polars else self._scan.collect_schema()
        others = [f for f, dtype in types.items() if dtype == pl.Categorical and f not in listed]
        orders, unordered = self._orders(listed, others) if listed or others else ({}, set())
        return replace(
            schema,
            kinds=schema.kinds | codes,
            orders=schema.orders | orders,
            unordered=unordered,
            row_labels=schema.row_labels | index,
        )

    def _orders(
        self, listed: list[str], others: list[str]
    ) -> tuple[dict[str, list[str]], set[str]]:
        """They are in the dictionary pages, which polars reads but doesn't show.

        The `others` count only if they say that they are ordered. Also those that don't say so.
        """
        try:
            arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
        except ImportError:
            text = (
                f"{self.name} may give the levels of {listing(listed + others)} an order, which "
                "only pyarrow can read, so they are sorted. Install pyarrow, or give baseline and "
                "event."
            )
            self.notices.append(Notice("data", text))
            return {}, set()
        source = self._source if type(self._source) is str else arrow.BufferReader(self._source)
        with self._reading():
            file = parquet.ParquetFile(source)
            ordered = ordered_fields(file.schema_arrow)
            fields = listed + [f for f in others if f in ordered]
            batches = islice(file.iter_batches(1, columns=fields), 1 if fields else 0)
            found = {f: getattr(batch[f], "dictionary", None) for batch in batches for f in fields}
        orders = {label_of(f): own.to_pylist() for f, own in found.items() if own is not None}
        return orders, {label_of(f) for f in listed if f not in ordered}
