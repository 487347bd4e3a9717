"""CSV and its relatives are parsed into a grid of cells, one run at a time.

A run is a block of bytes that holds whole rows. Polars parses the regular runs, and Python's csv
module the others. Throughout, `before` is the number of rows ahead of a run.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices
from linbayes.common.notices import Notice
from linbayes.errors import InputError, counted, quoted
from linbayes.io.columns.infer import Schema, infer_schema
from linbayes.io.csv.decode import TextFile, count_byte, reading_errors
from linbayes.io.csv.short_rows import example_rows, first_unsound_row
from linbayes.io.escaping import unescaped
from linbayes.io.header import ROW_NAMES, empty_rows, without_footer
from linbayes.io.options import Reading
from linbayes.parallel.threads import ordered_map

if TYPE_CHECKING:
    from _csv import Reader

csv.field_size_limit(2**31 - 1)  # polars has no such limit, and the two must read alike

_QUOTED = rb'("[^"]*")'


@dataclass(frozen=True)
class Dialect:
    """A dialect says how one delimited file is written, and parses runs of its rows."""

    name: str  # the file's, for messages
    separator: str = ","
    n_lines_above: int = 0  # the header included
    columns: tuple[str, ...] = ()
    spaced_quotes: bool = False  # a space before an opening quote, which polars would keep
    comment: str | None = None
    quotes_text: bool = False  # as R does, so that a bare NA is no label
    examples: pl.DataFrame | None = field(default=None, compare=False)  # to judge short rows by

    def records(self, text: str, *, strict: bool = False) -> Reader:
        """Return a reader of the csv module that splits this text into rows of fields."""
        lines = io.StringIO(text, newline=None)
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)

    def _uncommented(self, run: bytes) -> bytes:
        """Remove the lines that start with the comment mark."""
        if self.comment is None or (mark := self.comment.encode()) not in run:
            return run
        line = rb"(?m)^(?:\xef\xbb\xbf)? *" + re.escape(mark) + rb".*\n?"
        return re.sub(line, b"", run)

    def _without_bare_na(self, run: bytes) -> bytes:
        """Empty each field that is an unquoted NA, which is how R writes a missing value."""
        inside = b"[^" + re.escape(self.separator.encode()) + rb"\r\n]"
        return re.sub(_QUOTED + rb"|(?<!" + inside + rb")NA(?!" + inside + rb")", rb"\1", run)

    def by_polars(
        self, run: bytes, floats: set[str], only: list[str] | None = None
    ) -> pl.DataFrame | None:
        """Parse a run with polars, or return None if its rows are irregular.

        The columns in `floats` come as floats if all their cells are plain numbers, and otherwise
        as text. With `only`, just those columns are parsed, and the rows aren't checked.
        """
        run = self._uncommented(run)
        aligned = self.separator == " " and any(s in b"\n" + run for s in (b"  ", b"\n "))
        if self.spaced_quotes or aligned or not run:
            return None
        nulls = None
        if self.quotes_text and b'"NA"' in run:  # polars would take the quoted label for null too
            run = self._without_bare_na(run)
        elif self.quotes_text:
            nulls = "NA"
        quote = '"' if b'"' in run else None  # polars is faster when it needn't look for any
        positions = sorted(map(self.columns.index, only)) if only else None
        # Polars refuses a run whose first row is short, so a full one goes ahead of it.
        full_row = self.separator.encode() * (len(self.columns) - 1)
        starts_short = run.count(self.separator.encode(), 0, run.find(b"\n")) < len(full_row)
        source = full_row + b"\n" + run if starts_short else run
        for as_floats in (floats, set()) if floats else (floats,):
            schema = {name: pl.Float64 if name in as_floats else pl.String for name in self.columns}
            with suppress(pl.exceptions.PolarsError):
                raw = pl.read_csv(
                    source,
                    has_header=False,
                    schema=schema,
                    columns=positions,
                    separator=self.separator,
                    quote_char=quote,
                    null_values=nulls,
                )
                raw = raw.slice(1) if starts_short else raw
                return raw if only else self._by_lines(run, raw, quoted=bool(quote))
        return None

    def _by_lines(self, run: bytes, raw: pl.DataFrame, *, quoted: bool) -> pl.DataFrame | None:
        """Drop the rows that polars made of blank lines.

        Return None unless each line gave one row, since stray quotes may have joined some.
        """
        has_empty_rows = raw.width > 1 and empty_rows(raw).any()
        if not has_empty_rows and not quoted:
            return raw
        n_lines = count_byte(run, b"\n")
        if not run.endswith(b"\n"):
            n_lines += 1
        if raw.height != n_lines or count_byte(run, b'"') % 2:
            return None
        if not has_empty_rows:
            return raw
        blank = self._blanks.encode()
        return raw.filter([bool(line.strip(blank)) for line in run.split(b"\n")[: raw.height]])

    def cells(
        self, run: bytes, raw: pl.DataFrame | None, before: int, *, last: bool
    ) -> tuple[pl.DataFrame, list[Notice]]:
        """Return a run's checked cells, with any notices about them.

        `raw` is the result of `by_polars`. If that is None, the run goes to a slower parser, which
        forgives more and names the row at fault. The `last` run loses any footer.
        """
        notices: list[Notice] = []
        run = self._uncommented(run)
        if raw is None:
            with reading_errors(self.name, "UTF-8"):
                text = (self._without_bare_na(run) if self.quotes_text else run).decode()
            rows, notices = self._rows(text.removeprefix("\ufeff"), before)
            n_fields: Indices | None = np.array(list(map(len, rows)), np.intp)
            raw = self.frame(rows, before)
        else:
            n_fields = self._field_counts(run, raw)
        n_rows = raw.height
        raw, footer_notices = without_footer(raw, self.name) if last else (raw, [])
        if n_fields is not None and raw.width > 1:
            cut = last and raw.height == n_rows and not run.rstrip(b" \t").endswith((b"\n", b"\r"))
            self._refuse_short_rows(raw, n_fields[: raw.height], before, cut=cut)
        if b"'" in run:
            raw = pl.DataFrame(list(map(unescaped, raw)))
        return raw, notices + footer_notices

    def _field_counts(self, run: bytes, raw: pl.DataFrame) -> Indices | None:
        """Count each row's fields, since polars pads a short row. None if no row is short."""
        if raw.width < 2 or not raw.to_series(raw.width - 1).null_count():
            return None
        separator = self.separator.encode()
        n_separators = count_byte(run, separator)
        if has_quotes := b'"' in run:
            within = pl.col(pl.String).str.count_matches(self.separator, literal=True).sum()
            n_separators -= sum(values.item() for values in raw.select(within))
        # A spare separator at the very end, which polars allows, could make up for a lost one.
        if n_separators == raw.height * (raw.width - 1) and not run.endswith(separator):
            return None
        lines = pl.Series(run.split(b"\n")).cast(pl.String)
        lines = lines.filter(lines.str.strip_chars(self._blanks) != "")
        if has_quotes:
            start = f"(^|\\x{separator.hex()})"
            lines = lines.str.replace_all(start + r'(?:"[^"]*")+', "${1}")
        return lines.str.count_matches(self.separator, literal=True).to_numpy().astype(np.intp) + 1

    @property
    def _blanks(self) -> str:
        """Return the characters that a line can hold and still be no row."""
        return " \r" if self.separator == "\t" else " \r\t"

    def _refuse_short_rows(
        self, raw: pl.DataFrame, n_fields: Indices, before: int, *, cut: bool
    ) -> None:
        """Raise an error for the first short row whose values may be in the wrong columns.

        `cut` says that the last row ends the file and has no line end.
        """
        if (row := first_unsound_row(raw, n_fields, self.examples, cut=cut)) is None:
            return
        usual = (
            f"the header has {raw.width}" if n_fields[row] < raw.width else "the others have more"
        )
        if cut and row == raw.height - 1:
            remedy = "It is the last, and has no line end, so the file may have been cut off."
        elif n_fields[row] == 1:
            remedy = (
                f"It holds {quoted(raw[row, 0])}. Complete it or remove it. If such lines are "
                "remarks, give their first mark to --comment (comment in Python)."
            )
        else:
            remedy = (
                "Its values may have moved to the wrong columns. Write every cell, with a "
                "separator for each empty one."
            )
        raise InputError(
            f"In {self.name}, row {before + row + 1} has {counted(n_fields[row], 'field')}, and "
            f"{usual}. {remedy}"
        )

    def _rows(self, text: str, before: int) -> tuple[list[list[str]], list[Notice]]:
        """Split text into rows of fields with the csv module, leaving out blank lines.

        The notices name the first row, if any, whose lines quotes may have joined by mistake.
        """
        if text and not text.endswith(("\n", "\r")):
            text += "\n"  # which a quote that is left open then swallows
        lines = io.StringIO(text, newline=None).readlines()
        reader = self.records(text)
        width = len(self.columns)
        n_lines_read = 0
        rows: list[list[str]] = []
        notices: list[Notice] = []
        for row in reader:
            row_lines = lines[n_lines_read : reader.line_num]
            n_lines_read = reader.line_num
            if len(row_lines) > 1 or (n_lines_read == len(lines) and "\n" in "".join(row[-1:])):
                joined = self.check_joined(row_lines, before + len(rows) + 1)
                notices = notices or joined
            if width == 1 or len(row) > 1 or row_lines[0].strip():
                rows.append(row)
        return rows, notices

    def check_joined(self, lines: list[str], number: int) -> list[Notice]:
        """Check a row that spans several lines. Its `number` is 0 if it is the header.

        An unclosed quote is an error. A notice is returned if each line could be a row by itself.
        """
        text = "".join(lines)
        place = f"In {self.name}, row {number}" if number else f"In {self.name}, the header"
        try:
            if text.count('"') % 2:
                raise csv.Error
            list(self.records(re.sub(r'" +(?=[,;|\t\n])', '"', text), strict=True))
        except csv.Error as error:
            raise InputError(
                f'{place} opens a quote (") that is never closed where it should be, and it would '
                "swallow the rows after it. Remove the quote, or double it."
            ) from error
        if (
            len(self.columns) < 2
            or min(line.count(self.separator) for line in lines) < len(self.columns) - 1
        ):
            return []
        warning = (
            f"{place} has a quoted value of {len(lines)} lines, each of which could be a row. "
            "If they are rows, remove the quotes."
        )
        return [Notice("data", warning)]

    def frame(self, rows: list[list[str]], before: int) -> pl.DataFrame:
        """Make a frame of text from rows of fields, padding short rows and refusing long ones."""
        width = len(self.columns)
        for position, row in enumerate(rows):
            if len(row) > width and any(cell.strip() for cell in row[width:]):
                raise InputError(
                    f"In {self.name}, row {before + position + 1} has {len(row)} fields, and the "
                    f'header has {width}. A value that holds "{self.separator}" must be in quotes. '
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
    """A reader of a delimited text file.

    Its first run of rows is the sample that settles the types, and is not parsed again. The
    `notices` that it is given tell of guesses at the encoding and the header, and serve as hints.
    """

    options = ("skip_rows", "names", "encoding", "separator", "comment")
    typed = False

    def __init__(self, text: TextFile, dialect: Dialect, notices: list[Notice]) -> None:
        self.text, self.dialect = text, dialect
        self.hints = tuple(notice.text for notice in notices)
        _, run, self._is_one_run = next(self.runs(), (0, b"", True))
        self.sample, sample_notices = dialect.cells(
            run, dialect.by_polars(run, set()), 0, last=self._is_one_run
        )
        self.notices = notices + sample_notices
        if not self._is_one_run:
            self.dialect = replace(dialect, examples=example_rows(self.sample))

    def schema(self, reading: Reading) -> Schema:
        """Infer the schema from the sample, and mark R's row names as row labels."""
        schema = infer_schema(self.sample, reading, typed=False, separator=self.dialect.separator)
        if self.sample.columns[:1] == [ROW_NAMES]:
            schema.row_labels.add(ROW_NAMES)
        return schema

    def glance(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        """Yield the cells of a few columns, faster than `frames` and with no check of the rows."""
        yield self.sample
        for _, run, last in self._later_runs():
            raw = self.dialect.by_polars(run, set(), columns)
            yield self.dialect.cells(run, None, 0, last=last)[0] if raw is None else raw

    def runs(self) -> Iterator[tuple[int, bytes, bool]]:
        """Yield each run below the header, as (offset, bytes, whether it is the last)."""
        return self.text.runs(self.dialect.n_lines_above, _run_size(len(self.dialect.columns)))

    def _later_runs(self) -> Iterable[tuple[int, bytes, bool]]:
        """Return the runs that follow the sample."""
        return () if self._is_one_run else islice(self.runs(), 1, None)

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        """Yield every column's checked cells, a run at a time. Threads parse the runs ahead."""

        def parse(item: tuple[int, bytes, bool]) -> tuple[bytes, pl.DataFrame | None, bool]:
            _, run, last = item
            return run, self.dialect.by_polars(run, floats), last

        yield self.sample
        before = self.sample.height
        for run, parsed, last in ordered_map(parse, self._later_runs()):
            raw, notices = self.dialect.cells(run, parsed, before, last=last)
            self.notices += notices
            before += raw.height
            yield raw


def _run_size(n_columns: int) -> int:
    """Return a run's size in bytes. A wide file needs longer runs to hold enough rows."""
    return max(2**23, 4000 * n_columns)
