"""Parquet and Feather files are read here, with what pandas and partitioned folders add."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING

import polars as pl

from linbayes.common.labels import label_of
from linbayes.common.notices import Notice
from linbayes.errors import InputError, listing
from linbayes.io.columns.infer import SAMPLE_ROWS, Schema, infer_schema
from linbayes.io.interop import (
    any_time_zone,
    ordered_fields,
    period_fields,
    with_plain_types,
    with_tidy_names,
)
from linbayes.io.joining import merged_order
from linbayes.io.local_clocks import Zones, offset_zones
from linbayes.io.options import Reading
from linbayes.parallel.progress import report_progress

if TYPE_CHECKING:
    import pyarrow as pa

_CELLS = 2**22  # how many cells are read at a time


class ColumnarFile(ABC):
    """A file of typed columns, which polars reads by spans of rows.

    Only pyarrow can tell the order of its categories. `keys` holds the one value of each column
    that the names of its folders give, as year=2024 does.
    """

    format: str
    options: tuple[str, ...] = ()
    typed = True
    hints: tuple[str, ...] = ()  # neither its encoding nor its header is guessed

    def __init__(self, name: str, source: str | bytes, keys: dict[str, pl.Series]) -> None:
        """Read the file's column types, its number of rows and any notes that pandas left."""
        self.name = name
        self.keys = keys
        self._source = source
        self.is_on_disk = isinstance(source, str) and self.format != "Arrow"
        self.notices: list[Notice] = []
        with self._reading():
            self._scan = self._scanned()
            self._types = self._scan.collect_schema()
            self.n_rows = int(self._scan.select(pl.len()).collect().item())
            self._pandas = json.loads(self._pandas_notes())
        self._names = list(map(label_of, self._types))
        self._periods = period_fields(self._pandas)

    @abstractmethod
    def _scanned(self) -> pl.LazyFrame:
        """Return a lazy query for the whole file."""

    @abstractmethod
    def _pandas_notes(self) -> str | bytes:
        """Return the JSON in which pandas describes the frame that it saved, or "{}"."""

    @abstractmethod
    def _arrow_parts(self, fields: list[str]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        """Return pyarrow's schema, and a batch from each part that has dictionaries of its own."""

    @property
    def offset_zones(self) -> Zones:
        """The zones, such as +05:30, of the times that are read in UTC for having such a one."""
        return offset_zones(
            {n: getattr(dtype, "time_zone", None) for n, dtype in self._types.items()}
        )

    def _may_be_ordered(self) -> list[str]:
        """List the categorical fields, whose levels may have an order that polars has dropped."""
        return [field for field, dtype in self._types.items() if dtype == pl.Categorical]

    def _arrow_source(self) -> pa.NativeFile:
        arrow = import_module("pyarrow")
        opener = arrow.memory_map if isinstance(self._source, str) else arrow.BufferReader
        return opener(self._source)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Allow any time zone within the block, and report a failure as damage to the file."""
        try:
            with any_time_zone():
                yield
        except (
            pl.exceptions.PolarsError,
            pl.exceptions.PanicException,
            OSError,
            ValueError,
        ) as error:
            raise InputError(
                f"{self.name} is a damaged or incomplete {self.format} file."
            ) from error

    @cached_property
    def sample(self) -> pl.DataFrame:
        """Read the first rows, from which the kinds of the columns are inferred."""
        return self.rows(None, 0, min(SAMPLE_ROWS, _CELLS // max(len(self._types), 1)))

    def rows(self, columns: list[str] | None, start: int, count: int) -> pl.DataFrame:
        """Read up to `count` rows from row `start`, and add the columns of the folders' keys.

        If `columns` is None, all are read. If it names none of the file's own, the first is read,
        to give the frame its height.
        """
        scan = self._scan.slice(start, count)
        if columns is not None:
            scan = scan.select(
                pl.nth([self._names.index(n) for n in columns if n in self._names] or [0])
            )
        with self._reading():
            frame = with_plain_types(scan.collect(), self._periods)
            if frame.height != min(count, self.n_rows - start):
                raise ValueError("its rows are not those that its footer counts")
        frame = with_tidy_names(frame)
        key_columns = (
            value.new_from_index(0, frame.height)
            for key, value in self.keys.items()
            if key not in self._names
        )
        return frame.hstack(list(key_columns))

    def spans(self, columns: list[str]) -> list[tuple[int, int]]:
        """Divide the rows into spans of a bounded number of cells, each as (start, count)."""
        step = max(_CELLS // max(len(columns), 8), 1000)
        return [(start, step) for start in range(0, self.n_rows, step)]

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        """Yield these columns a span of rows at a time. `floats` matters only to text files."""
        for start, count in self.spans(columns):
            report_progress(self.name, min((start + count) / self.n_rows, 1.0))
            yield self.rows(columns, start, count)

    def schema(self, reading: Reading) -> Schema:
        """Infer the schema from the first rows, and add what pandas and Arrow have recorded.

        A pandas index is marked as row labels, so that it is no predictor. A category keeps the
        order of its levels.
        """
        schema = infer_schema(self.sample, reading, typed=True)
        metadata = self._pandas
        with self._reading():
            maybe_ordered = self._may_be_ordered()
        schema.row_labels |= {
            label_of(index) for index in metadata.get("index_columns", ()) if type(index) is str
        }
        schema.row_labels |= {name for name in self._names if name.startswith("__index_level_")}
        schema.unordered |= self.keys.keys() - set(self._names)
        pandas_categories = []
        for column in metadata.get("columns", ()):
            if column.get("pandas_type") == "categorical":
                name = label_of(field := column.get("field_name"))
                if schema.dtypes.get(name, pl.String()).is_numeric():
                    schema.kinds[name] = "code"
                elif name in self._names:
                    pandas_categories.append(field)
                elif name in self.keys and (column.get("metadata") or {}).get("ordered"):
                    self._say_sorted(
                        f"{name} is an ordered category, but names of folders lose that"
                    )
        if fields := list(dict.fromkeys([*pandas_categories, *maybe_ordered])):
            self._read_orders(schema, fields, pandas_categories)
        return schema

    def _say_sorted(self, cause: str, remedy: str = "Give") -> None:
        """Add a notice that some levels are sorted, because their own order can't be read."""
        text = f"{cause}, so the levels are sorted. {remedy} baseline, event or order."
        self.notices.append(Notice("data", text))

    def _read_orders(self, schema: Schema, fields: list[str], listed: list[str]) -> None:
        """Put in `schema` the levels of fields that are ordered, or that pandas has `listed`."""
        try:
            with self._reading():
                ordered = ordered_fields(self._arrow_parts([])[0])
                fields = [field for field in fields if field in listed or field in ordered]
                parts = self._arrow_parts(fields)[1]
                if not fields:
                    batches = []
                elif ordered:  # every part must agree on the order
                    batches = list(parts)
                else:
                    batches = list(islice(parts, 1))
        except ImportError:
            cause = f"{self.name} may order {listing(fields)}, which only pyarrow can read"
            self._say_sorted(cause, "Install pyarrow, or give")
            return
        for field in fields:
            name = label_of(field)
            if orders := [_levels(batch, field) for batch in batches if _levels(batch, field)]:
                merged = merged_order(orders, strict=field in ordered)
                schema.orders[name] = merged or orders[0]
                if merged is None and field in ordered:
                    schema.conflicts[name] = (
                        f"{name} is an ordered category, and the parts of {self.name} don't settle "
                        "one order. Save each with all the levels."
                    )
            if field not in ordered:
                schema.unordered.add(name)


def _levels(batch: pa.RecordBatch, field: str) -> list[str]:
    """List the labels in a field's dictionary, or none if it isn't stored as a dictionary."""
    dictionary = getattr(batch[field], "dictionary", None)
    return [] if dictionary is None else list(map(label_of, dictionary.to_pylist()))


class FeatherFile(ColumnarFile):
    """A Feather file of version 2, which is Arrow's IPC file format."""

    format = "Feather"

    def _scanned(self) -> pl.LazyFrame:
        return pl.scan_ipc(self._source, glob=False)

    def _batches(self) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        file = import_module("pyarrow.ipc").open_file(self._arrow_source())
        return file.schema, map(file.get_batch, range(file.num_record_batches))

    def _pandas_notes(self) -> str | bytes:
        try:
            return (self._batches()[0].metadata or {}).get(b"pandas", "{}")
        except ImportError:
            return "{}"

    def _arrow_parts(self, fields: list[str]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        schema, batches = self._batches()
        return schema, islice(batches, 1)  # the format has one dictionary for all of them


class ArrowStream(FeatherFile):
    """A file in Arrow's IPC stream format, which has no footer and so is read whole."""

    format = "Arrow"

    def _scanned(self) -> pl.LazyFrame:
        return pl.read_ipc_stream(self._source).lazy()

    def _batches(self) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        stream = import_module("pyarrow.ipc").open_stream(self._arrow_source())
        return stream.schema, iter(stream)

    def _arrow_parts(self, fields: list[str]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        return self._batches()
