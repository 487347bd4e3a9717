"""Finding files, and telling their formats apart by their first bytes."""

from __future__ import annotations

import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import polars as pl

from linbayes.core.common.notices import Notice
from linbayes.engine.spill import scratch_file
from linbayes.errors import InputError, quoted, suggestion
from linbayes.sources.delimited import DelimitedFile
from linbayes.sources.formats import refuse_foreign, refuse_logged_table
from linbayes.sources.frames import SAMPLE_ROWS
from linbayes.sources.layout import lay_out
from linbayes.sources.parquet import ParquetFile, with_partitions
from linbayes.sources.reading import Reading
from linbayes.sources.text import TextFile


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
        refuse_logged_table([os.path.join(name, "*.parquet")])
        found = glob.glob("**/*.parquet", root_dir=name, recursive=True)
        # Below the top, only partitions such as year=2024 belong to the table.
        parts = (
            p for p in found if all("=" in part for part in Path(p).parts[:-1]) and p[0] != "_"
        )
        if paths := [os.path.join(name, part) for part in sorted(parts)]:
            return with_partitions(list(filter(os.path.isfile, paths)), name)
        raise InputError(
            f'{quoted(name)} is a folder. Name a file, or a pattern such as "{name}/*.csv".'
        )
    if name == "-" or os.path.exists(name):
        return [name]
    if matches := sorted(filter(os.path.isfile, glob.glob(name, recursive=True))):
        refuse_logged_table(matches)
        return with_partitions(matches, os.path.dirname(re.split(r"[*?[]", name)[0]))
    if any(character in name for character in "*?"):
        raise InputError(f'No file matches "{name}".')
    folder = Path(name).parent
    near = suggestion(Path(name).name, os.listdir(folder)) if os.path.isdir(folder) else ""
    raise InputError(f'There is no file "{name}". {near if near.startswith("Did") else ""}'.strip())


class Sheet:
    """A table that is already whole in memory."""

    def __init__(self, frame: pl.DataFrame, notices: list[Notice]) -> None:
        self._frame, self.notices = frame, notices
        self.sample = frame.head(SAMPLE_ROWS)

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        yield self._frame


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


@dataclass(frozen=True)
class Stamp:
    """What a file was like when it was opened."""

    path: str
    marks: tuple[int, ...] | None

    @staticmethod
    def of(path: str) -> Stamp:
        if path == "-" or not os.path.isfile(path):
            return Stamp(path, None)
        found = os.stat(path)
        return Stamp(os.path.abspath(path), (found.st_size, found.st_mtime_ns))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A change is the cause to name, whatever else it has broken."""
        try:
            yield
        except (InputError, OSError):
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if self.marks is not None and Stamp.of(self.path) != self:
            raise InputError(f"{self.path} changed while it was being read. Run again on a copy.")


def open_file(path: str, reading: Reading) -> Reader:
    name = "standard input" if path == "-" else path
    try:
        opener: Any = (
            partial(open, path, "rb") if os.path.isfile(path) and path != "-" else Pipe(path)
        )
        with opener() as file:
            refuse_foreign(name, file)
            magic = file.read(4)
            file.seek(0)
            if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                from linbayes.sources.workbook import read_sheet

                return Sheet(*read_sheet(name, file.read(), reading))
            if magic == b"PAR1":
                source = file.read() if isinstance(opener, Pipe) else os.path.abspath(path)
                return ParquetFile(name, source, getattr(path, "keys", {}))
        text = TextFile(name, opener, reading.encoding, gzipped=magic[:2] == b"\x1f\x8b")
        return DelimitedFile(text, *lay_out(text, reading))
    except OSError as error:
        raise InputError(f"{name} can't be read: {error.strerror}.") from error
