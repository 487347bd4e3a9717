"""A table has a schema, and gives its rows in chunks of the kinds of column asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property, partial

import polars as pl

from linbayes.common.columns import Chunk, Kind, resolve_name
from linbayes.common.labels import separate_names
from linbayes.common.notices import Notice, announce
from linbayes.errors import InputError, UnknownColumnError
from linbayes.io.columns.convert import Converter, is_stored_as
from linbayes.io.columns.dates import day_formats
from linbayes.io.columns.infer import SAMPLE_ROWS, Schema, awaited, infer_schema, judge_late_columns
from linbayes.io.csv.parse import DelimitedFile
from linbayes.io.formats.columnar import ColumnarFile
from linbayes.io.interop import with_tidy_names
from linbayes.io.joining import join
from linbayes.io.local_clocks import LocalClocks, Zones, lost_zones
from linbayes.io.options import ParsingOptions, Reading
from linbayes.io.paths import Reader, Stamp, open_file
from linbayes.parallel.parts import LocalParts, Parts

_NOTHING_INFERRED = Schema()


class Table(ABC):
    """A table is any source of rows, which can be read as typed chunks any number of times."""

    schema: Schema
    reading: Reading
    paths: Sequence[str] = ()
    remote = False  # whether Dask workers read the rows
    notices: Sequence[Notice] = ()  # of how it was read, each announced as it was found
    hints: Sequence[str] = ()  # guesses at an encoding or a header, which may explain a lost column
    origin: object = None  # the data as it was given, which may know time zones that polars lacks
    clocks = LocalClocks()

    @property
    def names(self) -> Collection[str]:
        """The names of the columns."""
        return self.schema.kinds

    def by_local_clocks(self, wanted: Mapping[str, str]) -> Table:
        """Return the table that reads these columns of times by their local clocks."""
        if wanted == self.clocks.wanted:
            return self
        table = copy(self)
        table.clocks = LocalClocks(wanted, self._lost_zones())
        return table

    def _lost_zones(self) -> Zones:
        return lost_zones(self.origin)

    def parsing(self, kinds: Mapping[str, Kind]) -> ParsingOptions:
        """Return how these columns were written, as far as that was given or found."""
        schema, reading = self.schema, self.reading
        marks = {schema.marks[name] for name in kinds if name in schema.marks} or set(
            schema.marks.values()
        )
        dates = {name: schema.date_formats.get(name, []) for name in kinds if kinds[name] == "date"}
        return ParsingOptions(
            reading.decimal or (marks.pop() if len(marks) == 1 else None),
            {name: formats[0] for name, formats in dates.items() if len(formats) == 1},
            reading.marks,
            tuple(name for name in kinds if kinds[name] == "code" and name in schema.spelled),
        )

    @contextmanager
    def hinting(self, schema: Schema | None = None) -> Iterator[None]:
        """Add the readers' hints to an error about an unknown column within the block.

        The column may be under a title, in a file with no header, or garbled by the wrong encoding.
        """
        try:
            yield
        except UnknownColumnError as error:
            hints = [(schema or self.schema).hint, *self.hints]
            if not any(hints):
                raise
            raise InputError(" ".join([str(error), *filter(None, hints)])) from error

    @abstractmethod
    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        """Return the rows, with each column converted to its kind and those in `keep` untouched."""

    def head(self, kinds: Mapping[str, Kind]) -> Chunk | None:
        """Return the first rows as a chunk if they are at hand, and otherwise None."""
        return None

    def converter(
        self,
        kinds: Mapping[str, Kind],
        keep: Sequence[str],
        schema: Schema | None = None,
        where: str = "",
    ) -> Converter:
        """Match the columns asked for to the table's own, and return their converter.

        For one of several files, `schema` is that file's and `where` names it in messages.
        """
        schema = schema or self.schema
        with self.hinting(schema):
            wanted, kept_names = _matched(schema.kinds, kinds, keep, where)
        for name in (*(name for name, _ in wanted.values()), *kept_names):
            if conflict := self.schema.conflicts.get(name) or schema.conflicts.get(name):
                raise InputError(conflict)
        return Converter(wanted, kept_names, schema, self.reading, where, self.clocks)


def _matched(
    names: Collection[str], kinds: Mapping[str, Kind], keep: Sequence[str], where: str
) -> tuple[dict[str, tuple[str, Kind]], list[str]]:
    """Return the source's name and the kind of each column asked for, and those that are kept."""
    role = where.replace(" of ", " in ", 1)
    wanted = {name: (resolve_name(name, names, role), kind) for name, kind in kinds.items()}
    model_names: dict[str, str] = {}
    for name, (source_name, _) in wanted.items():
        if model_names.setdefault(source_name, name) != name:
            raise InputError(
                f"The model needs both {model_names[source_name]} and {name}, "
                f"and the data{role} has only {source_name}."
            )
    to_keep = (name for text in keep for name in separate_names(text, names))
    return wanted, list(dict.fromkeys(resolve_name(name, names, role) for name in to_keep))


class FrameTable(Table):
    """A table over a polars frame in memory, which is converted as one chunk.

    Its schema is inferred on first use. That takes longer than predicting a row, which needs no
    schema if the columns are stored as the model reads them.
    """

    def __init__(
        self,
        frame: pl.DataFrame,
        reading: Reading,
        *,
        row_labels: Collection[str] = (),
        unordered: Collection[str] = (),
    ) -> None:
        self.frame, self.reading = frame, reading
        self._row_labels, self._unordered = row_labels, unordered

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        schema = infer_schema(self.frame.head(SAMPLE_ROWS), self.reading, typed=True)
        if self.frame.height > SAMPLE_ROWS:
            judge_late_columns(schema, [self.frame], self.reading, typed=True)
        schema.row_labels.update(self._row_labels)
        schema.unordered.update(self._unordered)
        return schema

    @cached_property
    def names(self) -> Collection[str]:
        return dict.fromkeys(self.frame.columns)

    def converter(
        self,
        kinds: Mapping[str, Kind],
        keep: Sequence[str],
        schema: Schema | None = None,
        where: str = "",
    ) -> Converter:
        wanted, kept_names = _matched(self.names, kinds, keep, where)
        dtypes = dict(zip(self.names, self.frame.dtypes, strict=True))
        if all(is_stored_as(dtypes[name], kind) for name, kind in wanted.values()):
            schema = _NOTHING_INFERRED
        return Converter(
            wanted, kept_names, schema or self.schema, self.reading, where, self.clocks
        )

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        return LocalParts.of([self.converter(kinds, keep).chunk(self.frame, 0)])

    def head(self, kinds: Mapping[str, Kind]) -> Chunk:
        return self.converter(kinds, ()).chunk(self.frame.head(1000), 0)


class LazyTable(FrameTable):
    """A table over a lazy polars query, which is run in batches. `frame` holds its first rows."""

    def __init__(self, query: pl.LazyFrame, reading: Reading) -> None:
        super().__init__(with_tidy_names(query.head(SAMPLE_ROWS).collect()), reading)
        self._query = query
        if self.frame.height == SAMPLE_ROWS and (names := awaited(self.schema)):
            judge_late_columns(self.schema, self._batches(names), reading, typed=True)

    def _batches(self, names: list[str]) -> Iterator[pl.DataFrame]:
        """Run the query for these columns, or for the first if none is named."""
        query = self._query.select(
            pl.nth([self.frame.columns.index(name) for name in names] or [0])
        )
        return map(with_tidy_names, query.collect_batches())

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        converter = self.converter(kinds, keep)
        return LocalParts(
            lambda: _numbered(converter, self._batches(converter.columns), lambda: self.frame)
        )


def _numbered(
    converter: Converter, frames: Iterator[pl.DataFrame], sample: Callable[[], pl.DataFrame]
) -> Iterator[Chunk]:
    """Convert frames to chunks, numbering their rows consecutively.

    There is at least one chunk, so that a table with no rows still gives a result with columns.
    """
    before = 0
    for raw in frames:
        if raw.height:
            yield converter.chunk(raw, before)
        before += raw.height
    if not before:
        yield converter.chunk(sample().clear(), 0)


def _settle_day_order(reader: DelimitedFile, converter: Converter) -> None:
    """Read on until a date shows whether the day or the month is first, if none has yet."""
    formats = converter.schema.date_formats
    for name, kind in converter.wanted.values():
        if kind == "date" and len(formats.get(name, ())) > 1:
            later = (day_formats(frame[name].alias("").unique()) for frame in reader.glance([name]))
            settled = (
                candidates
                for candidates in later
                if len(candidates) == 1 and candidates[0] in formats[name]
            )
            formats[name] = next(settled, formats[name])


class FileTable(Table):
    """A table over one or more files.

    The first file with rows decides each column's kind. Each file has its own dialect.
    """

    def __init__(self, paths: list[str], reading: Reading) -> None:
        """Take the schema from the first file with rows, and join those of typed files to it."""
        self.paths, self.reading = paths, reading
        self.stamps = {path: Stamp.of(path) for path in paths}
        self.notices: list[Notice] = []
        self.hints: list[str] = []
        self._readers: dict[str, Reader] = {}
        self._schemas: dict[str, Schema] = {}
        for path in paths:
            self.first, self.schema = self._open(path)
            self._readers[path] = self.first
            if self.first.sample.height:
                break
        if self.first.typed and len(paths) > 1:
            join(self.schema, {path: self._open(path)[1] for path in paths})
        if awaited(self.schema):
            with suppress(InputError):  # the full read reports it, with the right row
                judge_late_columns(self.schema, self._awaited(), reading, typed=self.first.typed)

    def _open(self, path: str) -> tuple[Reader, Schema]:
        """Return a file's reader and schema, and take in the reader's notices and hints.

        The schema is inferred once. The reader is kept only if it is small or can't be opened
        again.
        """
        with self.stamps[path].unchanged():
            reader = self._readers.get(path) or open_file(path, self.reading)
            if path not in self._schemas:
                self._schemas[path] = reader.schema(self.reading)
                if self.stamps[path].marks is None:  # a pipe can be opened only once
                    self._readers[path] = reader
                elif isinstance(reader, ColumnarFile) and reader.is_on_disk and self._readers:
                    del reader.sample  # and what is left is small, however many files there are
                    self._readers[path] = reader
        self.note(reader.notices)
        self.hints += [hint for hint in reader.hints if hint not in self.hints]
        return reader, self._schemas[path]

    def _lost_zones(self) -> Zones:
        return self.first.offset_zones if isinstance(self.first, ColumnarFile) else {}

    def _awaited(self) -> Iterator[pl.DataFrame]:
        """Yield the rows of those columns that have shown no value yet."""
        for path in self.paths:
            reader, schema = self._open(path)
            if not (names := [name for name in awaited(self.schema) if name in schema.kinds]):
                continue
            if isinstance(reader, DelimitedFile):
                yield from reader.glance(names)
            else:
                yield from reader.frames(names, set())

    def note(self, notices: Sequence[Notice]) -> None:
        """Keep and announce those of the notices that are new."""
        new = [notice for notice in dict.fromkeys(notices) if notice not in self.notices]
        self.notices += new
        announce(new)

    def readers(
        self, kinds: Mapping[str, Kind], keep: Sequence[str]
    ) -> Iterator[tuple[str, Reader, Converter]]:
        """Yield each file's path, its reader, and the converter for these columns of it."""
        for path in self.paths:
            reader, schema = self._open(path)
            where = f" of {path}" if len(self.paths) > 1 else ""
            converter = self.converter(kinds, keep, schema, where)
            if isinstance(reader, DelimitedFile) and self.stamps[path].marks is not None:
                with suppress(InputError):  # the full read reports it, with the right row
                    _settle_day_order(reader, converter)
            self.note(converter.notices())
            yield path, reader, converter

    def chunks(self, kinds: Mapping[str, Kind], keep: Sequence[str] = ()) -> Parts[Chunk]:
        """Return the rows of each file in turn. Every pass over them reads the files again."""

        def read() -> Iterator[Chunk]:
            for path, reader, converter in self.readers(kinds, keep):
                with self.stamps[path].unchanged():
                    frames = reader.frames(converter.columns, converter.plain_numbers)
                    yield from _numbered(converter, frames, partial(getattr, reader, "sample"))
                self.note(reader.notices)

        return LocalParts(read)

    def head(self, kinds: Mapping[str, Kind]) -> Chunk | None:
        try:
            return self.converter(kinds, ()).chunk(self.first.sample.head(1000), 0)
        except InputError:  # the full read reports it, with the file's name and all the evidence
            return None
