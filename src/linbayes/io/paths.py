"""This module finds the files that a user names, and opens each with the reader of its format."""

from __future__ import annotations

import glob
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TypeGuard, cast

from linbayes.errors import InputError, suggestion
from linbayes.io.csv.decode import TextFile
from linbayes.io.csv.dialect import lay_out
from linbayes.io.csv.parse import DelimitedFile
from linbayes.io.formats.archives import UNPACKERS, Content
from linbayes.io.formats.columnar import ArrowStream, ColumnarFile, FeatherFile
from linbayes.io.formats.detect import format_of
from linbayes.io.formats.folders import parquet_files, refuse_logged_table, with_partitions
from linbayes.io.formats.json_lines import is_json, read_json_lines
from linbayes.io.formats.parquet import ParquetFile
from linbayes.io.formats.r_files import read_r_file
from linbayes.io.formats.stat_files import read_stat_file
from linbayes.io.formats.whole import WholeFile
from linbayes.io.options import Reading
from linbayes.parallel.spill import scratch_file

Reader = DelimitedFile | ColumnarFile | WholeFile
Paths = str | os.PathLike[str] | Sequence["Paths"]

_COLUMNAR: dict[str, type[ColumnarFile]] = {
    "parquet": ParquetFile,
    "feather": FeatherFile,
    "arrow stream": ArrowStream,
}
_MOST_LAYERS = 2  # a zip archive of an RDS file, which R compresses


def is_path(data: object) -> TypeGuard[Paths]:
    """Say whether the data is a path, or a list or tuple of paths that isn't empty."""
    if isinstance(data, list | tuple):
        return bool(data) and all(map(is_path, data))
    return isinstance(data, str | os.PathLike)


def find_files(data: Paths) -> list[str]:
    """List the files that the data names.

    It may be a path, "-" for standard input, a glob pattern, a folder of Parquet files, or a list
    of those.
    """
    if isinstance(data, list | tuple):
        return [path for item in data for path in find_files(item)]
    name = os.path.expanduser(os.fspath(cast("str | os.PathLike[str]", data)))
    if os.path.isdir(name):
        return parquet_files(name)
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


class Copy:
    """A temporary copy of a pipe's or an archive's bytes. Calling it opens them from the start."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._copy = scratch_file(self)
        shutil.copyfileobj(stream, self._copy)
        self._copy.flush()
        self.size = self._copy.tell()

    def __call__(self) -> IO[bytes]:
        file = open(os.dup(self._copy.fileno()), "rb")  # noqa: SIM115
        file.seek(0)
        return file


@dataclass(frozen=True)
class Stamp:
    """A stamp records a file's size and time of change, to detect a change during the reading."""

    path: str
    marks: tuple[int, ...] | None  # the size and the time, or None for a pipe

    @staticmethod
    def of(path: str) -> Stamp:
        if path == "-" or not os.path.isfile(path):
            return Stamp(path, None)
        status = os.stat(path)
        return Stamp(os.path.abspath(path), (status.st_size, status.st_mtime_ns))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise an error after the block if the file has changed.

        That error replaces any error of reading within the block, since the change is its cause.
        """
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
    """Open a file with the reader of its format, which its first bytes tell."""
    name = "standard input" if path == "-" else path
    try:
        content, kind = _unpacked(_content(path, name))
        if kind == "text":
            text = TextFile(content, reading.encoding)
            if is_json(text):
                return read_json_lines(text)
            return DelimitedFile(text, *lay_out(text, reading))
        if kind in _COLUMNAR:
            return _COLUMNAR[kind](name, content.source(), getattr(path, "keys", {}))
        if kind == "workbook":
            from linbayes.io.formats.workbook import read_sheet

            return read_sheet(name, content.read(), reading)
        if kind == "r":
            return read_r_file(content, reading)
        return read_stat_file(content, kind, reading)
    except OSError as error:
        raise InputError(f"{name} can't be read: {error.strerror}.") from error


def _content(path: str, name: str) -> Content:
    """Return a file's content. A pipe is copied first, so that it can be read again."""
    if path != "-" and os.path.isfile(path):
        return Content(name, lambda: open(path, "rb"), path=os.path.abspath(path))
    with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as stream:
        return Content(name, Copy(stream))


def _unpacked(content: Content) -> tuple[Content, str]:
    """Look through any compression, and return what is under it with its format."""
    kind = format_of(content)
    for _ in range(_MOST_LAYERS):
        if kind not in UNPACKERS:
            break
        content = replace(content, packing=kind, path=None)
        if (kind := format_of(content)) in UNPACKERS:
            with content.open() as (file, stream):
                copy = Copy(stream)
                shrinkage = content.shrinkage * file.tell() / copy.size
            content = Content(content.name, copy, shrinkage=shrinkage)
            kind = format_of(content)
    if kind in UNPACKERS:
        raise InputError(f"{content.name} has archives within archives. Unpack it first.")
    return content, kind
