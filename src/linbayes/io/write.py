"""Results are written whole or not at all, and never over an input."""

from __future__ import annotations

import gzip
import io
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import polars as pl

from linbayes.errors import InputError, visible
from linbayes.io.columns.numbers import unnamed
from linbayes.io.escaping import escaped
from linbayes.io.formats.detect import PARQUET_SUFFIXES, require_writable

_CONTROL = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"


def check_output(output: str | os.PathLike[str], inputs: Iterable[str]) -> None:
    """Refuse an output that is a folder, lies in no folder, or is one of the inputs."""
    path = Path(output).expanduser()
    if path.is_dir():
        raise InputError(f'"{output}" is a folder. Name a file to write.')
    if not path.parent.is_dir():
        raise InputError(f'"{output}" can\'t be written: there is no folder "{path.parent}".')
    if path.is_file() and any(_is_same(path, name) for name in inputs):
        raise InputError(
            f'"{output}" is also an input, and would be overwritten. Choose another name.'
        )


def _is_same(path: Path, name: str) -> bool:
    """Say whether the input `name` is this file. Standard input may be redirected from it."""
    try:
        return os.path.samestat(
            path.stat(), os.fstat(sys.stdin.fileno()) if name == "-" else os.stat(name)
        )
    except (OSError, ValueError):
        return False


@contextmanager
def replacing(output: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a temporary file that takes the place of `output` only once it is complete.

    A device or a pipe is written directly.
    """
    path = Path(output).expanduser()
    draft = None
    try:
        if path.exists() and not path.is_file():  # a device or a pipe
            with path.open("wb") as file:
                yield file
            return
        path = path.resolve()
        draft = path.with_name(f".linbayes-{secrets.token_hex(6)}.tmp")
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise InputError(f'"{output}" can\'t be written: {error.strerror}.') from error
    finally:
        if draft is not None:
            draft.unlink(missing_ok=True)


def _as_text(values: pl.Series) -> pl.Series:
    """Spell a column for CSV, with control characters made visible and formulas escaped."""
    text = unnamed(values).cast(pl.String)
    if values.dtype == pl.Boolean:  # spelled as in the column names: p_True
        text = text.str.to_titlecase()
    if (has_control := text.str.contains(_CONTROL)).any():
        distinct = text.filter(has_control).unique().to_list()
        text = text.replace(distinct, [visible(cell) for cell in distinct])
    return escaped(text).alias(values.name)


def write_csv(frames: Iterable[pl.DataFrame], file: IO[bytes] | io.BufferedIOBase) -> None:
    """Write frames as one CSV table, under the header of the first."""
    for position, frame in enumerate(frames):
        if unfit := [
            name
            for name, dtype in frame.schema.items()
            if dtype.is_nested() or dtype in (pl.Binary, pl.Duration)
        ]:
            raise InputError(f"CSV can't hold the column {unfit[0]}. Write a .parquet file.")
        text_types = (pl.String, pl.Categorical, pl.Enum, pl.Boolean)
        safe = pl.DataFrame(
            [_as_text(values) if values.dtype in text_types else values for values in frame]
        )
        if position == 0:
            header = _as_text(pl.Series(frame.columns)).to_list()
            file.write(
                pl.DataFrame([header], orient="row").write_csv(include_header=False).encode()
            )
        file.write(safe.write_csv(include_header=False).encode())


def write_table(frames: Iterable[pl.DataFrame], output: str | os.PathLike[str]) -> None:
    """Write Parquet, a workbook, CSV or gzipped CSV by the file's extension, a frame at a time."""
    suffix = Path(output).suffix.lower()
    require_writable(output)
    with replacing(output) as file:
        if suffix in PARQUET_SUFFIXES:
            with tempfile.TemporaryDirectory(prefix="linbayes-") as folder:
                parts = []
                for position, frame in enumerate(frames):
                    frame.write_ipc(part := Path(folder, f"{position}.arrow"))
                    parts.append(pl.scan_ipc(part))
                pl.concat(parts, how="vertical_relaxed", parallel=False).sink_parquet(file)
        elif suffix == ".xlsx":
            from linbayes.io.write_xlsx import write_xlsx

            write_xlsx(frames, file)
        elif suffix == ".gz":
            with gzip.GzipFile("", "wb", 6, file) as packed:
                write_csv(frames, packed)
        else:
            write_csv(frames, file)
