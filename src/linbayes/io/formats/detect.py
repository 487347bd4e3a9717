"""Formats are told apart by their first bytes. Those that aren't read or written are refused."""

from __future__ import annotations

import os
import re
import zipfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from linbayes.errors import InputError
from linbayes.io.formats.archives import Content

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "parquet": rb"PAR1",
    "feather": rb"ARROW1\0\0",
    "arrow stream": rb"\xff{4}..\0\0",
    "dta": rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01",
    "sav": rb"\$FL[23]",
    "por": rb".{40}ASCII SPSS PORT FILE",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{7}",
    "r": rb"X\n\0\0\0|B\n[\2\3]\0\0\0|A\r?\n[23]\r?\n\d{6}\r?\n|RD[XAB][23]\n",
}
_UNPACK, _EXPORT = "Unpack it first.", "Save the table as CSV or Parquet."
# The formats that aren't read, each as its signature, its name and a remedy.
_FOREIGN = (
    (rb"FEA1", "a Feather file of version 1", "Save it again with a current Arrow."),
    (rb"\0{12}\xc2\xea\x81\x63", "a SAS catalog of formats", "Name the .sas7bdat file beside it."),
    (rb"\*\*COMPRESSED\*\* ", "a SAS CPORT file", "Save the table as .sas7bdat or .xpt."),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb"SQLite format 3\0", "an SQLite database", _EXPORT),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard file", _UNPACK),
    (rb"7z\xbc\xaf", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb".{257}ustar[\0 ]", "a tar archive", _UNPACK),
)
_NOT_CSV = {
    *(".tsv", ".tab", ".psv", ".json", ".jsonl", ".ndjson", ".html", ".xml", ".md", ".tex", ".pdf"),
    *(".xls", ".xlsm", ".xlsb", ".ods", ".feather", ".arrow", ".ipc", ".orc", ".avro"),
    *(".dta", ".sav", ".sas7bdat", ".xpt", ".rds", ".rda", ".rdata", ".mat", ".npy", ".npz"),
    *(".pkl", ".pickle", ".h5", ".hdf5", ".nc", ".db", ".sqlite", ".duckdb"),
    *(".zip", ".bz2", ".xz", ".zst", ".lz4", ".7z", ".tar", ".tgz"),
}
PARQUET_SUFFIXES = (".parquet", ".pq")


def format_of(content: Content) -> str:
    """Return the content's format, as a key of `_SIGNATURES` or "text"."""
    head = content.head()
    for signature, kind, remedy in _FOREIGN:
        if re.match(signature, head, re.DOTALL):
            raise InputError(f"{content.name} is {kind}, which can't be read. {remedy}")
    fits = (kind for kind, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL))
    kind = next(fits, "text")
    return "workbook" if kind == "zip" and not content.packing and _is_workbook(content) else kind


def _is_workbook(content: Content) -> bool:
    """Say whether a zip archive is an Excel or OpenDocument workbook."""
    with content.open() as (file, _), suppress(zipfile.BadZipFile, NotImplementedError):
        parts = zipfile.ZipFile(file).namelist()
        return any(part.startswith("xl/") or part == "content.xml" for part in parts)
    return not content.name.lower().endswith(".zip")  # its name decides which damage to report


def import_reader(module: str, name: str, kind: str) -> ModuleType:
    """Import a library of the "formats" extra, for the file of this name and kind."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'{name} is {kind}, which needs the "formats" extra. From a copy of linbayes, run: '
            'pip install ".[formats]"'
        ) from error


def require_writable(output: str | os.PathLike[str]) -> None:
    """Refuse an output whose extension promises a format that isn't written."""
    name = Path(output).name.lower()
    inner = Path(name.removesuffix(".gz")).suffix
    if inner in _NOT_CSV or (inner in (*PARQUET_SUFFIXES, ".xlsx") and name.endswith(".gz")):
        ending = name[name.rindex(inner) :]
        raise InputError(f"Tables are written as .csv, .csv.gz, .parquet or .xlsx, not {ending}.")
