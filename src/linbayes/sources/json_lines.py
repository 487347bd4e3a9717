"""JSON lines: one object for each row."""

from __future__ import annotations

import json
import re

import polars as pl

from linbayes.errors import InputError
from linbayes.sources.frames import with_tidy_names
from linbayes.sources.text import TextFile
from linbayes.sources.whole import WholeFile

_RUN_BYTES = 2**24
_START = re.compile(r'\s*(\[\s*)?\{\s*("([^"\\]|\\.)*"\s*:|\})')
# Python's json module writes these words, which JSON lacks. Strings are matched to pass over them.
_NOT_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*")|(NaN)|(-?Infinity)')


def is_json(text: TextFile) -> bool:
    return bool(_START.match("".join(text.lines[:20])))


def read_json_lines(text: TextFile) -> WholeFile:
    frames: list[pl.DataFrame] = []
    try:
        for _, run, _ in text.runs(0, _RUN_BYTES):
            before = sum(frame.height for frame in frames)
            frames.append(_rows(text.name, run.removeprefix(b"\xef\xbb\xbf"), before))
        frame = pl.concat(frames, how="diagonal_relaxed")
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{text.name} can't be read as JSON lines: {error}.") from error
    return WholeFile(with_tidy_names(frame), ("encoding",), list(text.notices))


def _rows(name: str, run: bytes, before: int) -> pl.DataFrame:
    if b"NaN" in run or b"Infinity" in run:
        run = _NOT_FINITE.sub(
            lambda word: word[1] or (b'"%s"' % word[3] if word[3] else b"null"), run
        )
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
    """Name the row at fault, which polars doesn't."""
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
