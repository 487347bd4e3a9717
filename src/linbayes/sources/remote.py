"""Tables whose rows are read and typed on Dask workers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import polars as pl

from linbayes.core.common.columns import Chunk, Kind
from linbayes.engine.cluster import DaskParts, task
from linbayes.engine.parts import Parts
from linbayes.errors import InputError
from linbayes.sources.convert import Converter
from linbayes.sources.delimited import DelimitedFile, Dialect
from linbayes.sources.files import (
    Stamp,
    open_file,
)
from linbayes.sources.frames import SAMPLE_ROWS, to_polars
from linbayes.sources.kinds import Schema, infer_schema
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


class DaskTable(Table):
    remote = True

    def __init__(self, frame: Any, reading: Reading) -> None:
        if not hasattr(frame, "columns"):
            raise InputError(
                "A formula needs named columns. Pass a Dask array to an estimator instead."
            )
        self.frame, self.reading = frame, reading
        declared = infer_schema(to_polars(frame._meta), reading, typed=True)
        self.schema = declared
        for partition in frame.to_delayed():
            if (
                found := task(partial(_partition_schema, reading), partition).compute()
            ) is not None:
                # Only categories that are known ahead are the same in every partition.
                orders = {
                    name: order
                    for name, order in declared.orders.items()
                    if order == found.orders.get(name)
                }
                self.schema = replace(found, orders=orders, empty=set())
                break

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        converter = self.converter(kinds, keep)
        labels = dict(zip(self.schema.kinds, self.frame.columns, strict=True))
        partitions = self.frame[[labels[name] for name in converter.columns]].to_delayed()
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


def _partition_chunk(converter: Converter, partition: Any) -> Chunk | None:
    return converter.chunk(to_polars(partition), 0) if len(partition) else None
