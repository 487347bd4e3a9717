"""A file of JSON lines has one object for each row."""

from __future__ import annotations

import json
import re

import polars as pl

from linbayes.errors import InputError
from linbayes.io.csv.decode import TextFile
from linbayes.io.formats.whole import WholeFile
from linbayes.io.interop import with_tidy_names

_RUN_BYTES = 2**24
_START = re.compile(r'\s*(\[\s*)?\{\s*("([^"\\]|\\.)*"\s*:|\})')
# Python's json module writes these words, which JSON lacks. Strings are matched to pass over them.
_NOT_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*")|(NaN)|(-?Infinity)')


def is_json(text: TextFile) -> bool:
    """Say whether the text starts with a JSON object, or with an array of them."""
    return bool(_START.match("".join(text.lines[:20])))


def read_json_lines(text: TextFile) -> WholeFile:
    """Read a whole file of JSON lines. A key that a row lacks is a missing value."""
    frames: list[pl.DataFrame] = []
    try:
        for _, run, _ in text.runs(0, _RUN_BYTES):
            before = sum(frame.height for frame in frames)
            frames.append(_rows(text.name, run.removeprefix(b"\xef\xbb\xbf"), before))
        frame = pl.concat(frames, how="diagonal_relaxed")
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{text.name} can't be read as JSON lines: {error}.") from error
    hints = tuple(notice.text for notice in text.notices)
    return WholeFile(with_tidy_names(frame), ("encoding",), list(text.notices), hints=hints)


def _as_json(match: re.Match[bytes]) -> bytes:
    """Rewrite a match of `_NOT_FINITE`: a string stays, Infinity is quoted, and NaN is null."""
    string, _, infinity = match.groups()
    if string:
        return string
    return b'"%s"' % infinity if infinity else b"null"


def _rows(name: str, run: bytes, before: int) -> pl.DataFrame:
    """Parse a run of whole lines, which has `before` rows ahead of it in the file."""
    if b"NaN" in run or b"Infinity" in run:
        run = _NOT_FINITE.sub(_as_json, run)
    lines = [line for line in run.split(b"\n") if line.strip()]
    try:
        frame = pl.read_ndjson(run, infer_schema_length=None)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        _require_objects(name, lines, before)
        raise
    if frame.height != len(lines):
        _require_objects(name, lines, before)
    return frame


def _require_objects(name: str, lines: list[bytes], before: int) -> None:
    """Raise an error that names the first row that is no JSON object, which polars doesn't."""
    for number, line in enumerate(lines, before + 1):
        try:
            is_object = isinstance(json.loads(line), dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            raise InputError(
                f"In {name}, row {number} is not one whole JSON object. JSON is read with one "
                'object on each line, as to_json(orient="records", lines=True) writes it in pandas.'
            )
