"""The rows of these tables are read and typed on Dask workers."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import polars as pl

from linbayes.common.columns import Chunk, Kind
from linbayes.common.labels import label_of
from linbayes.errors import InputError
from linbayes.io.columns.convert import Converter
from linbayes.io.columns.infer import SAMPLE_ROWS, Schema, awaited, infer_schema
from linbayes.io.csv.parse import DelimitedFile, Dialect
from linbayes.io.formats.parquet import ParquetFile
from linbayes.io.interop import index_columns, to_polars
from linbayes.io.joining import merged_order
from linbayes.io.options import Reading
from linbayes.io.paths import Reader, Stamp, open_file
from linbayes.io.tables import FileTable, FrameTable, Table
from linbayes.parallel.dask import DaskParts, task
from linbayes.parallel.parts import Parts

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd


class ClusterFiles(FileTable):
    """A table of files that Dask workers read.

    They read plain CSV by ranges of bytes, Parquet by ranges of rows, and other files whole.
    """

    remote = True

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        """Make one task for each piece of each file, which reads and converts that piece."""
        tasks = []
        for path, reader, converter in self.readers(kinds, keep):
            stamp = self.stamps[path]
            for read in self._reads(_shared_path(path), reader, converter):
                tasks.append(task(partial(_watched, stamp, read)))
        return DaskParts(tasks)

    def _reads(
        self, path: str, reader: Reader, converter: Converter
    ) -> Iterator[Callable[[], Chunk | None]]:
        """Yield, for each piece of one file, the call with which a worker reads it."""
        if isinstance(reader, ParquetFile) and reader.is_on_disk:
            for start, count in reader.spans(converter.columns):
                yield partial(_parquet_chunk, path, reader.keys, converter, start, count)
        elif isinstance(reader, DelimitedFile) and reader.text.as_is:
            dialect = reader.dialect
            before = 0
            for offset, run, last in reader.runs():
                yield partial(
                    _range_chunk, path, dialect, converter, offset, len(run), before, last
                )
                if last:  # a worker's warning of a row of totals would reach nobody
                    parsed = dialect.by_polars(run, set())
                    self.note(dialect.cells(run, parsed, before, last=True)[1])
                before += run.count(b"\n")
        else:
            yield partial(_file_chunk, path, converter)


def _shared_path(path: str) -> str:
    """Return the absolute path by which workers find a file, and refuse a pipe."""
    if path == "-" or not os.path.isfile(path):
        raise InputError(
            "Workers can't read standard input or a pipe. Give a file that they can all reach."
        )
    return os.path.abspath(path)


def _watched(stamp: Stamp, read: Callable[[], Chunk | None]) -> Chunk | None:
    """Read a piece of a file, and refuse it if the file has changed since it was stamped."""
    with stamp.unchanged():
        return read()


def _parquet_chunk(
    path: str, keys: dict[str, pl.Series], converter: Converter, start: int, count: int
) -> Chunk:
    return converter.chunk(
        ParquetFile(path, path, keys).rows(converter.columns, start, count), start
    )


def _range_chunk(
    path: str,
    dialect: Dialect,
    converter: Converter,
    offset: int,
    size: int,
    before: int,
    last: bool,
) -> Chunk:
    """Read and convert `size` bytes of delimited text, which have `before` rows ahead of them."""
    with open(path, "rb") as file:
        file.seek(offset)
        run = file.read(size)
    parsed = dialect.by_polars(run, converter.plain_numbers)
    return converter.chunk(dialect.cells(run, parsed, before, last=last)[0], before)


def _file_chunk(path: str, converter: Converter) -> Chunk | None:
    """Read and convert a whole file as one chunk."""
    frames = list(open_file(path, converter.reading).frames(converter.columns, set()))
    return converter.chunk(pl.concat(frames), 0) if frames else None


class _Orders(Mapping[str, list[str]]):
    """This maps each categorical column of a Dask frame to its levels, in order.

    Dask seldom knows them ahead, so a column's partitions are read when it is first asked about.
    `labels` gives the frame's own label for each column's name.
    """

    def __init__(self, frame: dd.DataFrame, labels: Mapping[str, Hashable]) -> None:
        self._frame, self._labels = frame, labels
        self._known: dict[str, list[str]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, name: str) -> list[str]:
        """Return a column's levels, merging the partitions' orders the first time it is asked."""
        if name not in self._known:
            column = self._frame[self._labels[name]]
            if column.cat.known:
                level_lists = {tuple(column.dtype.categories)}
            else:
                level_lists = DaskParts(column.to_delayed()).fold(_levels, set.union) or set()
            orders = [list(dict.fromkeys(map(label_of, levels))) for levels in level_lists]
            merged = merged_order(orders, strict=column.dtype.ordered)
            if merged is None and column.dtype.ordered:
                raise InputError(
                    f"The partitions don't agree on one order for the levels of {name}. State it, "
                    f"as in frame[{name!r}].cat.set_categories([...], ordered=True)."
                )
            self._known[name] = merged or []
        return self._known[name]


def _levels(partition: pd.Series) -> set[tuple[Hashable, ...]] | None:
    """Return one partition's levels, in a set to be merged with others, or None if it is empty."""
    return {tuple(partition.astype("category").cat.categories)} if len(partition) else None


class DaskTable(Table):
    """A table over a Dask frame. Its first partition with rows decides each column's kind."""

    remote = True

    def __init__(self, frame: dd.DataFrame, reading: Reading) -> None:
        """Infer the frame's schema, computing as few partitions as that takes."""
        if not hasattr(frame, "columns"):
            raise InputError(
                "A formula needs named columns. Pass a Dask array to an estimator instead."
            )
        index = []
        if frame._meta.index.nlevels == 1:
            index = [values.name for values in index_columns(frame._meta)]
        if index:
            frame = frame.assign(**{index[0]: frame.index.to_series()})
        self.frame, self.reading = frame, reading
        declared = infer_schema(to_polars(frame._meta), reading, typed=True)
        self._labels = dict(zip(declared.kinds, frame.columns, strict=True))
        schemas = (
            task(partial(_partition_schema, reading), partition).compute()
            for partition in frame.to_delayed()
        )
        schema = next(filter(None, schemas), declared)
        for name in list(awaited(schema)):
            if frame.dtypes[self._labels[name]].kind in "OU":
                _judge_late(schema, name, frame[[self._labels[name]]], reading)
        schema.row_labels |= set(index)
        self._worker_schema = replace(schema, orders={}, empty=set())
        categories = {name: self._labels[name] for name in declared.orders}
        self.schema = replace(
            self._worker_schema, orders=cast(dict[str, list[str]], _Orders(frame, categories))
        )

    def converter(
        self,
        kinds: Mapping[str, Kind],
        keep: Sequence[str],
        schema: Schema | None = None,
        where: str = "",
    ) -> Converter:
        """Return a converter for the workers, without the orders, which hold the whole frame."""
        return super().converter(kinds, keep, schema or self._worker_schema, where)

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        """Make one task for each partition, which converts it to a chunk."""
        converter = self.converter(kinds, keep)
        partitions = self.frame[[self._labels[name] for name in converter.columns]].to_delayed()
        return DaskParts(
            [
                task(
                    partial(_partition_chunk, replace(converter, where=f" of partition {number}")),
                    partition,
                )
                for number, partition in enumerate(partitions)
            ]
        )


def _partition_schema(reading: Reading, partition: pd.DataFrame) -> Schema | None:
    """Infer a schema from a partition's first rows, or return None if it is empty."""
    if not len(partition):
        return None
    return FrameTable(to_polars(partition.head(SAMPLE_ROWS)), reading).schema


def _judge_late(schema: Schema, name: str, column: dd.DataFrame, reading: Reading) -> None:
    """Judge a column of text that starts empty by the first partition in which it has values."""
    for partition in column.dropna().to_delayed():
        later = task(partial(_partition_schema, reading), partition).compute()
        if later is not None and name not in awaited(later):
            schema.adopt(name, later)
            return


def _partition_chunk(converter: Converter, partition: pd.DataFrame) -> Chunk | None:
    return converter.chunk(to_polars(partition), 0) if len(partition) else None
