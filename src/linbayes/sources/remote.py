"""Tables whose rows are read and typed on Dask workers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import polars as pl

from linbayes.core.common.columns import Chunk, Kind
from linbayes.core.common.labels import label_of
from linbayes.engine.cluster import DaskParts, task
from linbayes.engine.parts import Parts
from linbayes.errors import InputError
from linbayes.sources.convert import Converter
from linbayes.sources.delimited import DelimitedFile, Dialect
from linbayes.sources.files import (
    Stamp,
    open_file,
)
from linbayes.sources.frames import index_columns, to_polars
from linbayes.sources.joining import merged_order
from linbayes.sources.kinds import SAMPLE_ROWS, Schema, awaited, infer_schema
from linbayes.sources.parquet import ParquetFile
from linbayes.sources.reading import Reading
from linbayes.sources.tables import FileTable, FrameTable, Table


class ClusterFiles(FileTable):
    """Workers read plain CSV by byte range and Parquet by row range; other files whole."""

    remote = True

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        tasks = []
        for path, reader, converter in self.readers(kinds, keep):
            stamp, path = self.stamps[path], _shared_path(path)
            if isinstance(reader, ParquetFile) and reader.is_on_disk:
                tasks += [
                    task(
                        partial(
                            _watched, stamp, _parquet_chunk, path, reader.keys, converter, *span
                        )
                    )
                    for span in reader.spans(converter.columns)
                ]
            elif isinstance(reader, DelimitedFile) and reader.text.as_is:
                before = 0
                for offset, run, last in reader.runs():
                    span = offset, len(run), before, last
                    tasks.append(
                        task(
                            partial(
                                _watched,
                                stamp,
                                _range_chunk,
                                path,
                                reader.dialect,
                                converter,
                                *span,
                            )
                        )
                    )
                    if last:  # a worker's warning of a row of totals would reach nobody
                        parsed = reader.dialect.by_polars(run, set())
                        self.note(reader.dialect.cells(run, parsed, before, last=True)[1])
                    before += run.count(b"\n")
            else:
                tasks.append(task(partial(_watched, stamp, _file_chunk, path, converter)))
        return DaskParts(tasks)


def _shared_path(path: str) -> str:
    if path == "-" or not os.path.isfile(path):
        raise InputError(
            "Workers can't read standard input or a pipe. Give a file that they can all reach."
        )
    return os.path.abspath(path)


def _watched(stamp: Stamp, read: Callable[..., Chunk | None], *arguments: Any) -> Chunk | None:
    with stamp.unchanged():
        return read(*arguments)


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
    with open(path, "rb") as file:
        file.seek(offset)
        run = file.read(size)
    parsed = dialect.by_polars(run, converter.plain_numbers)
    return converter.chunk(dialect.cells(run, parsed, before, last=last)[0], before)


def _file_chunk(path: str, converter: Converter) -> Chunk | None:
    frames = list(open_file(path, converter.reading).frames(converter.columns, set()))
    return converter.chunk(pl.concat(frames), 0) if frames else None


class _Orders(Mapping[str, list[str]]):
    """The levels of a Dask frame's categories, in order.

    Dask seldom knows them ahead, so a column's partitions are read when it is first asked about.
    """

    def __init__(self, frame: Any, labels: Mapping[str, Any]) -> None:
        self._frame, self._labels = frame, labels
        self._known: dict[str, list[str]] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, name: str) -> list[str]:
        if name not in self._known:
            column = self._frame[self._labels[name]]
            if column.cat.known:
                lists = {tuple(column.dtype.categories)}
            else:
                lists = DaskParts(column.to_delayed()).fold(_levels, set.union) or set()
            orders = [list(dict.fromkeys(map(label_of, levels))) for levels in lists]
            merged = merged_order(orders, strict=column.dtype.ordered)
            if merged is None and column.dtype.ordered:
                raise InputError(
                    f"The partitions don't agree on one order for the levels of {name}. State it, "
                    f"as in frame[{name!r}].cat.set_categories([...], ordered=True)."
                )
            self._known[name] = merged or []
        return self._known[name]


def _levels(partition: Any) -> set[tuple[Any, ...]] | None:
    return {tuple(partition.astype("category").cat.categories)} if len(partition) else None


class DaskTable(Table):
    remote = True

    def __init__(self, frame: Any, reading: Reading) -> None:
        if not hasattr(frame, "columns"):
            raise InputError(
                "A formula needs named columns. Pass a Dask array to an estimator instead."
            )
        index = [values.name for values in index_columns(frame._meta)]
        if index := index if frame._meta.index.nlevels == 1 else []:
            frame = frame.assign(**{index[0]: frame.index.to_series()})
        self.frame, self.reading = frame, reading
        declared = infer_schema(to_polars(frame._meta), reading, typed=True)
        self._labels = dict(zip(declared.kinds, frame.columns, strict=True))
        schemas = (
            task(partial(_partition_schema, reading), partition).compute()
            for partition in frame.to_delayed()
        )
        first = next(filter(None, schemas), declared)
        for name in list(awaited(first)):
            if frame.dtypes[self._labels[name]].kind in "OU":
                _judge_late(first, name, frame[[self._labels[name]]], reading)
        first.row_labels |= set(index)
        self._plain = replace(first, orders={}, empty=set())
        categories = {name: self._labels[name] for name in declared.orders}
        self.schema = replace(self._plain, orders=cast(Any, _Orders(frame, categories)))

    def converter(
        self,
        kinds: Mapping[str, Kind],
        keep: Sequence[str],
        schema: Schema | None = None,
        where: str = "",
    ) -> Converter:
        """It travels to the workers, so it must not hold the frame, as the orders do."""
        return super().converter(kinds, keep, schema or self._plain, where)

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        converter = self.converter(kinds, keep)
        partitions = self.frame[[self._labels[name] for name in converter.columns]].to_delayed()
        return DaskParts(
            [
                task(
                    partial(_partition_chunk, replace(converter, where=f" of partition {at}")),
                    partition,
                )
                for at, partition in enumerate(partitions)
            ]
        )


def _partition_schema(reading: Reading, partition: Any) -> Schema | None:
    return (
        FrameTable(to_polars(partition.head(SAMPLE_ROWS)), reading).schema
        if len(partition)
        else None
    )


def _judge_late(schema: Schema, name: str, column: Any, reading: Reading) -> None:
    """Judge a column of text that starts empty by the first partition in which it has values."""
    for partition in column.dropna().to_delayed():
        later = task(partial(_partition_schema, reading), partition).compute()
        if later is not None and name not in awaited(later):
            schema.adopt(name, later)
            return


def _partition_chunk(converter: Converter, partition: Any) -> Chunk | None:
    return converter.chunk(to_polars(partition), 0) if len(partition) else None
