"""Finding files, and telling their formats apart by their first bytes."""

from __future__ import annotations

import glob
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import polars as pl

from linbayes.engine.spill import scratch_file
from linbayes.errors import InputError, quoted, suggestion
from linbayes.sources.delimited import DelimitedFile
from linbayes.sources.frames import with_tidy_names
from linbayes.sources.progress import report_progress
from linbayes.sources.reading import Reading
from linbayes.sources.text import TextFile

SAMPLE_ROWS = 20_000
_PARQUET_CELLS = 2**22


def is_path(data: object) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(map(is_path, data))
    return isinstance(data, str | os.PathLike)


def find_files(data: Any) -> list[str]:
    """A path, "-" for standard input, a glob, a folder of Parquet files, or a list of those."""
    if isinstance(data, list | tuple):
        return [path for item in data for path in find_files(item)]
    name = os.path.expanduser(os.fspath(data))
    if os.path.isdir(name):
        if parts := sorted(glob.glob(os.path.join(glob.escape(name), "*.parquet"))):
            return parts
        raise InputError(
            f'{quoted(name)} is a folder. Name a file, or a pattern such as "{name}/*.csv".'
        )
    if name == "-" or os.path.exists(name):
        return [name]
    if matches := sorted(filter(os.path.isfile, glob.glob(name, recursive=True))):
        return matches
    if any(character in name for character in "*?"):
        raise InputError(f'No file matches "{name}".')
    folder = Path(name).parent
    near = suggestion(Path(name).name, os.listdir(folder)) if os.path.isdir(folder) else ""
    raise InputError(f'There is no file "{name}". {near if near.startswith("Did") else ""}'.strip())


class Sheet:
    """A table that is already whole in memory."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame
        self.sample = frame.head(SAMPLE_ROWS)

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        yield self._frame


class ParquetFile:
    def __init__(self, name: str, source: Any) -> None:
        self.name, self._source = name, source
        try:
            self._names = self._scan().collect_schema().names()
            self.n_rows = int(self._scan().select(pl.len()).collect().item())
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{name} is a damaged or incomplete Parquet file.") from error
        self.sample = self.rows(
            None, 0, min(SAMPLE_ROWS, _PARQUET_CELLS // max(len(self._names), 1))
        )

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self._source, glob=False)

    def rows(self, columns: list[str] | None, start: int, count: int) -> pl.DataFrame:
        scan = self._scan().slice(start, count)
        if columns is not None:
            tidy = self.sample.columns
            scan = scan.select(pl.nth([tidy.index(name) for name in columns] or [0]))
        try:
            return with_tidy_names(scan.collect())
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{self.name} is a damaged or incomplete Parquet file.") from error

    def spans(self, columns: list[str]) -> list[tuple[int, int]]:
        step = max(_PARQUET_CELLS // max(len(columns), 8), 1000)
        return [(start, step) for start in range(0, self.n_rows, step)]

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        for start, count in self.spans(columns):
            report_progress(self.name, min((start + count) / self.n_rows, 1.0))
            yield self.rows(columns, start, count)


Reader = DelimitedFile | ParquetFile | Sheet


class Pipe:
    """Standard input or another pipe, copied aside so that it can be read more than once."""

    def __init__(self, path: str) -> None:
        self._copy = scratch_file(self)
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as stream:
            shutil.copyfileobj(stream, self._copy)
        self._copy.flush()

    def __call__(self) -> IO[bytes]:
        file = open(os.dup(self._copy.fileno()), "rb")  # noqa: SIM115
        file.seek(0)
        return file


def open_file(path: str, reading: Reading) -> Reader:
    name = "standard input" if path == "-" else path
    try:
        opener: Any = (
            partial(open, path, "rb") if os.path.isfile(path) and path != "-" else Pipe(path)
        )
        with opener() as file:
            magic = file.read(4)
            file.seek(0)
            if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                from linbayes.sources.workbook import read_sheet

                return Sheet(read_sheet(name, file.read(), reading))
            if magic == b"PAR1":
                return ParquetFile(
                    name, file.read() if isinstance(opener, Pipe) else os.path.abspath(path)
                )
        return DelimitedFile(
            TextFile(name, opener, reading.encoding, gzipped=magic[:2] == b"\x1f\x8b"), reading
        )
    except OSError as error:
        raise InputError(f"{name} can't be read: {error.strerror}.") from error
