"""A table: its schema, and its rows in chunks of the kinds asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import polars as pl

from linbayes.core.common.columns import Chunk, Kind, resolve_name
from linbayes.core.common.notices import Notice, announce
from linbayes.engine.parts import LocalParts, Parts
from linbayes.errors import InputError
from linbayes.sources.convert import Converter
from linbayes.sources.delimited import DelimitedFile
from linbayes.sources.files import (
    Reader,
    Stamp,
    open_file,
)
from linbayes.sources.frames import SAMPLE_ROWS, with_tidy_names
from linbayes.sources.kinds import Schema, infer_schema
from linbayes.sources.layout import ROW_NAMES
from linbayes.sources.parquet import ParquetFile
from linbayes.sources.reading import Habits, Reading


class Table(ABC):
    schema: Schema
    reading: Reading
    paths: Sequence[str] = ()
    remote = False
    notices: Sequence[Notice] = ()  # of how it was read, each announced as it was found

    def habits(self, kinds: Mapping[str, Kind]) -> Habits:
        """How these columns were written, as far as that was given or found."""
        schema, reading = self.schema, self.reading
        marks = {schema.marks[name] for name in kinds if name in schema.marks} or set(
            schema.marks.values()
        )
        dates = {name: schema.date_formats.get(name, []) for name in kinds if kinds[name] == "date"}
        return Habits(
            reading.decimal or (marks.pop() if len(marks) == 1 else None),
            {name: formats[0] for name, formats in dates.items() if len(formats) == 1},
            reading.marks,
            tuple(name for name in kinds if kinds[name] == "code" and name in schema.spelled),
        )

    @contextmanager
    def hinting(self, schema: Schema | None = None) -> Iterator[None]:
        """A column that isn't found may be under a title, or in a file with no header."""
        try:
            yield
        except InputError as error:
            hints = [
                (schema or self.schema).hint,
                *(n.text for n in self.notices if "--names" in n.text),
            ]
            if "has no column" not in str(error) or not any(hints):
                raise
            raise InputError(" ".join([str(error), *filter(None, hints)])) from error

    @abstractmethod
    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]: ...

    def head(self, kinds: Mapping[str, Kind]) -> Chunk | None:
        """The first rows, if they are at hand."""
        return None

    def converter(
        self,
        kinds: Mapping[str, Kind],
        keep: Sequence[str],
        schema: Schema | None = None,
        where: str = "",
    ) -> Converter:
        schema = schema or self.schema
        role = where.replace(" of ", " in ", 1)
        with self.hinting(schema):
            wanted = {
                name: (resolve_name(name, schema.kinds, role), kind) for name, kind in kinds.items()
            }
        taken: dict[str, str] = {}
        for name, (here, _) in wanted.items():
            if taken.setdefault(here, name) != name:
                raise InputError(
                    f"The model needs both {taken[here]} and {name}, "
                    f"and the data{role} has only {here}."
                )
        kept = list(dict.fromkeys(resolve_name(name, schema.kinds, role) for name in keep))
        return Converter(wanted, kept, schema, self.reading, where)


class FrameTable(Table):
    def __init__(self, frame: pl.DataFrame, reading: Reading) -> None:
        self.frame, self.reading = frame, reading
        self.schema = infer_schema(frame.head(SAMPLE_ROWS), reading, typed=True)
        if frame.height > SAMPLE_ROWS:
            self.schema.empty = {
                name for name in self.schema.empty if frame[name].null_count() == frame.height
            }

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        return LocalParts.of([self.converter(kinds, keep).chunk(self.frame, 0)])

    def head(self, kinds: Mapping[str, Kind]) -> Chunk:
        return self.converter(kinds, ()).chunk(self.frame.head(1000), 0)


class LazyTable(FrameTable):
    def __init__(self, query: pl.LazyFrame, reading: Reading) -> None:
        super().__init__(with_tidy_names(query.head(SAMPLE_ROWS).collect()), reading)
        self._query = query

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        converter = self.converter(kinds, keep)
        query = self._query.select(
            pl.nth([self.frame.columns.index(name) for name in converter.columns] or [0])
        )
        return LocalParts(
            lambda: _numbered(converter, map(with_tidy_names, query.collect_batches()), self.frame)
        )


def _numbered(
    converter: Converter, frames: Iterator[pl.DataFrame], sample: pl.DataFrame
) -> Iterator[Chunk]:
    """At least one chunk, so that a table with no rows still gives a result with columns."""
    before = 0
    for raw in frames:
        if raw.height:
            yield converter.chunk(raw, before)
        before += raw.height
    if not before:
        yield converter.chunk(sample.clear(), 0)


class FileTable(Table):
    """The first file with rows decides each column's kind. Each file has its own dialect."""

    def __init__(self, paths: list[str], reading: Reading) -> None:
        self.paths, self.reading = paths, reading
        self.stamps = {path: Stamp.of(path) for path in paths}
        self.notices: list[Notice] = []
        self._opened: dict[str, tuple[Reader, Schema]] = {}
        for path in paths:
            self._opened[path] = self.first, self.schema = self._open(path)
            if self.first.sample.height:
                break

    def _open(self, path: str) -> tuple[Reader, Schema]:
        if path in self._opened:
            return self._opened[path]
        reader = open_file(path, self.reading)
        separator = reader.dialect.separator if isinstance(reader, DelimitedFile) else None
        typed = isinstance(reader, ParquetFile)
        schema = infer_schema(reader.sample, self.reading, typed=typed, separator=separator)
        if isinstance(reader, ParquetFile):
            schema = reader.as_written(schema)
        elif reader.sample.columns[:1] == [ROW_NAMES]:
            schema.row_labels.add(ROW_NAMES)
        self.note(reader.notices)
        return reader, schema

    def note(self, notices: Sequence[Notice]) -> None:
        new = [notice for notice in dict.fromkeys(notices) if notice not in self.notices]
        self.notices += new
        announce(new)

    def readers(
        self, kinds: Mapping[str, Kind], keep: Sequence[str]
    ) -> Iterator[tuple[str, Reader, Converter]]:
        for path in self.paths:
            with self.stamps[path].unchanged():
                reader, schema = self._open(path)
            where = f" of {path}" if len(self.paths) > 1 else ""
            yield path, reader, self.converter(kinds, keep, schema, where)

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        def read() -> Iterator[Chunk]:
            for path, reader, converter in self.readers(kinds, keep):
                with self.stamps[path].unchanged():
                    frames = reader.frames(converter.columns, converter.plain_numbers)
                    yield from _numbered(converter, frames, reader.sample)
                self.note(reader.notices)

        return LocalParts(read)

    def head(self, kinds: Mapping[str, Kind]) -> Chunk | None:
        try:
            return self.converter(kinds, ()).chunk(self.first.sample.head(1000), 0)
        except InputError:  # the full read reports it, with the file's name and all the evidence
            return None
