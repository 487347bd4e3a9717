"""Formats that are not read or written, so that each can be refused by its name."""

from __future__ import annotations

import gzip
import os
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from linbayes.errors import InputError

_UNPACK = "Unpack it first: of the packed files, only a CSV under gzip is read."
_EXPORT = "Save the table as CSV or Parquet."
_SIGNATURES = (
    (rb"ARROW1\0\0|FEA1|\xff{4}..\0\0", "a Feather or Arrow file", _EXPORT),
    (rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01", "a Stata file", _EXPORT),
    (rb"X\n\0\0\0|A\n[23]\n\d{6}\n|RD[XA][23]\n", "an RDS or RData file from R", _EXPORT),
    (rb"\$FL[23]", "an SPSS file", _EXPORT),
    (rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}", "a SAS file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"SQLite format 3\0", "an SQLite database", _EXPORT),
    (rb"BZh[1-9]1AY&SY", "a bz2 file", _UNPACK),
    (rb"\xfd7zXZ\0", "an xz file", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard file", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb".{257}ustar[\0 ]", "a tar archive", _UNPACK),
)
_NOT_CSV = {
    *(".tsv", ".tab", ".psv", ".json", ".jsonl", ".ndjson", ".html", ".xml", ".md", ".tex", ".pdf"),
    *(".xlsx", ".xls", ".xlsm", ".xlsb", ".ods", ".feather", ".arrow", ".ipc", ".orc", ".avro"),
    *(".dta", ".sav", ".sas7bdat", ".xpt", ".rds", ".rda", ".rdata", ".mat", ".npy", ".npz"),
    *(".pkl", ".pickle", ".h5", ".hdf5", ".nc", ".db", ".sqlite", ".duckdb"),
    *(".zip", ".bz2", ".xz", ".zst", ".lz4", ".7z", ".tar", ".tgz"),
}
PARQUET_SUFFIXES = (".parquet", ".pq")
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def refuse_foreign(name: str, file: IO[bytes]) -> None:
    """It leaves the file at its start. Damage is for the reader of its format to name."""
    head = file.read(512)
    file.seek(0)
    if head.startswith(b"\x1f\x8b"):
        with suppress(EOFError, zlib.error, gzip.BadGzipFile):
            if (head := gzip.GzipFile(fileobj=file).read(512)).startswith((b"PAR1", b"PK\3\4")):
                raise InputError(f"{name} is a Parquet or Excel file under gzip. {_UNPACK}")
    elif head.startswith(b"PK\3\4"):
        with suppress(zipfile.BadZipFile, NotImplementedError):
            parts = zipfile.ZipFile(file).namelist()
            if not any(part.startswith("xl/") or part == "content.xml" for part in parts):
                raise InputError(f"{name} is a zip archive, and not an Excel workbook. {_UNPACK}")
    file.seek(0)
    for signature, kind, remedy in _SIGNATURES:
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"{name} is {kind}, which can't be read. {remedy}")


def refuse_logged_table(paths: list[str]) -> None:
    """Such a folder keeps the files of deleted rows, and only its log tells which those are."""
    for folder in {own for path in paths for own in Path(os.path.abspath(path)).parents}:
        for log, kind in _LOGS.items():
            if os.path.isdir(folder / log) and any(path.endswith(".parquet") for path in paths):
                raise InputError(
                    f'"{folder}" is a {kind} table, whose files still hold its deleted rows. Read '
                    "it with its own library, and pass the frame or save that as Parquet."
                )


def require_writable(output: str | os.PathLike[str]) -> None:
    name = Path(output).name.lower()
    inner = Path(name.removesuffix(".gz")).suffix
    if inner in _NOT_CSV or (inner in PARQUET_SUFFIXES and name.endswith(".gz")):
        ending = name[name.rindex(inner) :]
        raise InputError(f"Tables are written as .csv, .csv.gz or .parquet, not {ending}.")
