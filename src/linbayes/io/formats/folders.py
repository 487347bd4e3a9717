"""A folder of Parquet files is one table, with the columns that its partitions' names give."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from linbayes.common.labels import label_of, sorted_labels
from linbayes.errors import InputError, listing, visible

_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class Partition(str):
    """A file's path, with the values that folders such as year=2024 give its rows."""

    keys: dict[str, pl.Series]


def parquet_files(folder: str) -> list[str]:
    """List every file that isn't hidden. One that isn't Parquet is refused, and never skipped."""
    try:
        paths = sorted(_visible_files(folder, set()))
        refuse_logged_table(paths)
        others = [path for path in paths if not _is_parquet(path)]
    except OSError as error:
        raise InputError(f"{error.filename} can't be read: {error.strerror}.") from error
    names = listing((f'"{os.path.relpath(path, folder)}"' for path in others), most=5)
    if len(others) == len(paths):
        contents = f", only {names}" if names else ""
        raise InputError(
            f'"{visible(folder)}" is a folder with no Parquet files{contents}. '
            f'Name a file, or a pattern such as "{visible(folder)}/*.csv".'
        )
    if others:
        raise InputError(
            f'The folder "{visible(folder)}" is read as one Parquet table, but it also holds '
            f"{names}. Move what isn't Parquet, start its name with _, or give a pattern such as "
            f'"{visible(folder)}/**/*.parquet".'
        )
    return with_partitions(paths, folder)


def _visible_files(folder: str, visited: set[str]) -> Iterator[str]:
    """Walk a folder. Links are followed, and a folder that several of them reach counts once."""
    if (real := os.path.realpath(folder)) in visited:
        return
    visited.add(real)
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        is_folder = os.path.isdir(path)
        # As in Spark, a partition's column may start with an underscore.
        if name.startswith(".") or (name.startswith("_") and not (is_folder and "=" in name)):
            continue
        if is_folder:
            yield from _visible_files(path, visited)
        else:
            yield path


def _is_parquet(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def refuse_logged_table(paths: list[str]) -> None:
    """Refuse Parquet files that belong to a Delta Lake or Hudi table.

    Such a folder keeps the files of deleted rows, and only its log tells which those are.
    """
    for folder in {parent for path in paths for parent in Path(os.path.abspath(path)).parents}:
        for log, kind in _LOGS.items():
            if os.path.isdir(folder / log) and any(map(_is_parquet, paths)):
                raise InputError(
                    f'"{folder}" is a {kind} table, whose files still hold its deleted rows. Read '
                    "it with its own library, and pass the frame or save that as Parquet."
                )


def with_partitions(paths: list[str], top: str) -> list[str]:
    """Attach to each path the keys of the folders such as year=2024 between `top` and the file.

    If no path has such a folder, the paths are returned as they are.
    """
    folders = (Path(os.path.relpath(path, top or ".")).parts[:-1] for path in paths)
    keys = [
        {
            unquote(folder.partition("=")[0]): unquote(folder.partition("=")[2])
            for folder in parts
            if "=" in folder
        }
        for parts in folders
    ]
    if not any(keys):
        return paths
    names = dict.fromkeys(name for file_keys in keys for name in file_keys)
    columns = [_typed([file_keys.get(name) for file_keys in keys]).alias(name) for name in names]
    parts = [Partition(path) for path in paths]
    for position, partition in enumerate(parts):
        partition.keys = {values.name: values[position : position + 1] for values in columns}
    return list(parts)


def _typed(keys: list[str | None]) -> pl.Series:
    """Type one column of keys, so that no two of them become one value or lose a digit."""
    text = pl.Series(keys, dtype=pl.String).replace("__HIVE_DEFAULT_PARTITION__", None)
    distinct = text.drop_nulls().unique()
    dtype = pl.Int64 if distinct.str.contains(r"^-?\d+$").all() else pl.Float64
    numbers = distinct.cast(dtype, strict=False)
    if numbers.null_count() == len(numbers):
        return text
    if numbers.null_count() or numbers.n_unique() < len(distinct):
        # These are labels, though a file that sees only its own would take it for a number.
        return text.cast(pl.Enum(sorted_labels(distinct)))
    spelled_plainly = all(
        key in (repr(number), label_of(number))
        for key, number in zip(distinct, numbers, strict=True)
    )
    return text.cast(dtype) if spelled_plainly else text
