"""From text to a grid of cells: CSV and its relatives, a run of lines at a time."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import polars as pl

from linbayes.engine.threads import ordered_map
from linbayes.errors import InputError
from linbayes.sources.header import (
    TOP_ROWS,
    is_value,
    read_header,
    without_empty_rows,
    without_footer,
)
from linbayes.sources.reading import Reading
from linbayes.sources.text import TextFile, reading_errors

_SEPARATORS = "\t;,|"


@dataclass(frozen=True)
class Dialect:
    name: str
    separator: str
    n_lines_above: int  # the header included
    columns: tuple[str, ...]
    spaced_quotes: bool  # a space before an opening quote, which polars would keep

    def records(self, text: str) -> Any:
        lines = io.StringIO(text, newline=None)
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True)

    def by_polars(self, run: bytes, floats: set[str]) -> pl.DataFrame | None:
        """Numbers are typed if they are all plain. None if the rows are irregular."""
        for typed in () if self.spaced_quotes else (floats, set()) if floats else (floats,):
            schema = {name: pl.Float64 if name in typed else pl.String for name in self.columns}
            with suppress(pl.exceptions.PolarsError):
                return pl.read_csv(run, has_header=False, separator=self.separator, schema=schema)
        return None

    def finish(
        self, run: bytes, raw: pl.DataFrame | None, before: int, *, last: bool
    ) -> pl.DataFrame:
        raw = self.cells(run, raw, before, last=last)
        return without_footer(raw, self.name) if last else raw

    def cells(
        self, run: bytes, raw: pl.DataFrame | None, before: int, *, last: bool
    ) -> pl.DataFrame:
        """What polars refused goes to a slower reader, which forgives more and names the row."""
        if raw is None:
            with reading_errors(self.name, "UTF-8"):
                raw = self.frame(self._strictly(run.decode(), before), before)
        return without_empty_rows(raw, last=last)

    def _strictly(self, text: str, before: int) -> list[list[str]]:
        rows: list[list[str]] = []
        try:
            rows.extend(self.records(text))
            # A quote that never closes swallows the lines after it.
            if text.count('"') % 2 and any("\n" in cell for cell in rows[-1]):
                rows.pop()
                raise csv.Error
        except csv.Error as error:
            raise InputError(
                f'In {self.name}, row {before + len(rows) + 1} opens a quote (") that is never '
                "closed."
            ) from error
        return rows

    def frame(self, rows: list[list[str]], before: int) -> pl.DataFrame:
        width = len(self.columns)
        for at, row in enumerate(rows):
            if len(row) > width and any(cell.strip() for cell in row[width:]):
                raise InputError(
                    f"In {self.name}, row {before + at + 1} has {len(row)} fields, and the header "
                    "has "
                    f'{width}. A value that holds "{self.separator}" must be in quotes. '
                    "If that is not the separator, give --separator (separator in Python)."
                )
            row += [""] * (width - len(row))
        cells = zip(*rows, strict=False) if rows else [()] * width
        return pl.DataFrame(
            [
                pl.Series(name, [cell or None for cell in column], dtype=pl.String)
                for name, column in zip(self.columns, cells, strict=False)
            ]
        )


class DelimitedFile:
    """Its first run of rows is the sample that settles the types, and is not parsed again."""

    def __init__(self, text: TextFile, reading: Reading) -> None:
        self.text, self.dialect = text, _lay_out(text, reading)
        _, run, self._whole = next(self.runs(), (0, b"", True))
        parsed = self.dialect.by_polars(run, set()) if run else None
        self._first = self.dialect.cells(run, parsed, 0, last=self._whole)
        self.sample = (
            without_footer(self._first, text.name, quietly=True) if self._whole else self._first
        )

    def runs(self) -> Iterator[tuple[int, bytes, bool]]:
        return self.text.runs(self.dialect.n_lines_above, _run_size(len(self.dialect.columns)))

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        def parse(item: tuple[int, bytes, bool]) -> tuple[bytes, pl.DataFrame | None, bool]:
            return item[1], self.dialect.by_polars(item[1], floats), item[2]

        yield without_footer(self._first, self.text.name) if self._whole else self._first
        before, later = self._first.height, () if self._whole else islice(self.runs(), 1, None)
        for run, parsed, last in ordered_map(parse, later):
            raw = self.dialect.finish(run, parsed, before, last=last)
            before += raw.height
            yield raw


def _run_size(n_columns: int) -> int:
    """In bytes. A wide file needs longer runs to hold a useful number of rows."""
    return max(2**23, 4000 * n_columns)


def _lay_out(file: TextFile, reading: Reading) -> Dialect:
    """From the first lines: the separator, and then the header."""
    dialect = Dialect(file.name, ",", 0, (), False)
    stated = re.fullmatch(r'"?sep=([ -~\t])"?\s*', file.lines[0]) if file.lines else None
    skipped = reading.skip_rows
    if skipped is None:
        skipped = int(bool(stated) or "".join(file.lines[:1]).startswith("```"))
    text = "".join(file.lines[skipped:])
    try:
        separator = reading.separator or (stated and stated[1]) or _separator(dialect, text)
        reader = replace(dialect, separator=separator).records(text)
        top = [(row, reader.line_num) for row in islice(reader, TOP_ROWS)]
    except csv.Error as error:
        raise InputError(
            f"{file.name} is not a table, or it opens a quote that is never closed."
        ) from error
    at, names = read_header([row for row, _ in top], reading, file.name)
    spaced = bool(re.search(re.escape(separator) + ' +"', text))
    return Dialect(file.name, separator, skipped + top[at][1], tuple(names), spaced)


def _separator(dialect: Dialect, text: str) -> str:
    """The one that gives most rows the same number of fields, with words in one of those rows."""

    def regularity(separator: str) -> float:
        if separator not in text:
            return 0.0
        rows = [
            row for row in islice(replace(dialect, separator=separator).records(text), 200) if row
        ]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            return 0.0
        width, count = widths.most_common(1)[0]
        first = next(row for row in rows if len(row) == width)
        headed = len(rows[0]) > 1 or not all(is_value(cell.strip()) for cell in first)
        return headed * count / len(rows)

    scores = {separator: regularity(separator) for separator in _SEPARATORS}
    best = max(scores.values())
    # One column may hold decimal commas, so it is read with a separator that it lacks.
    if best < 0.25:
        return next((s for s in "\t|;" if s not in text), ",") if not scores[","] else ","
    return next(separator for separator, score in scores.items() if score >= 0.9 * best)
