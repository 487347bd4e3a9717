"""CSV and its relatives, read a run of lines at a time."""

from __future__ import annotations

import csv
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Any

import polars as pl
from charset_normalizer import from_bytes

from linbayes.engine.threads import ordered_map
from linbayes.errors import InputError
from linbayes.sources.grid import (
    column_names,
    find_header,
    is_value,
    without_empty_rows,
    without_footer,
)
from linbayes.sources.progress import report_progress
from linbayes.sources.reading import Reading

SAMPLE_BYTES = 2**20
_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]
_SEPARATORS = "\t;,|"

Opener = Callable[[], IO[bytes]]


@dataclass(frozen=True)
class Dialect:
    name: str
    encoding: str
    separator: str
    n_lines_above: int  # the header included
    columns: tuple[str, ...]
    spaced_quotes: bool  # a space before an opening quote, which polars would keep
    as_is: bool  # the bytes can go to the parser untouched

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
        """What polars refused goes to a slower reader, which forgives more and names the row."""
        if raw is None:
            with reading_errors(self.name, self.encoding):
                raw = self.frame(self._strictly(run.decode(), before), before)
        raw = without_empty_rows(raw, last=last)
        return without_footer(raw, self.name) if last else raw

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


@contextmanager
def reading_errors(name: str, encoding: str = "text") -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{name} is not valid {encoding} throughout. Give its encoding with --encoding "
            "(encoding in Python), for example cp1252 or gb18030."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is a damaged or incomplete gzip file.") from error


class DelimitedFile:
    def __init__(self, name: str, opener: Opener, reading: Reading, *, gzipped: bool) -> None:
        self._opener, self._gzipped = opener, gzipped
        with reading_errors(name, reading.encoding or "text"), self._open() as (_, stream):
            head = stream.read(SAMPLE_BYTES)
            while (
                head.count(b"\n") + head.count(b"\r") < 20
                and len(head) < 64 * SAMPLE_BYTES
                and (more := stream.read(SAMPLE_BYTES))
            ):
                head += more
            whole = not stream.read(1)
            head = head if whole else _whole_characters(head)
            encoding = reading.encoding or _encoding(head)
            text = head.decode(encoding).removeprefix("\ufeff")
        as_is = not gzipped and encoding in ("utf_8", "utf-8") and not re.search("\r[^\n]", text)
        self.dialect, self.sample = _lay_out(
            Dialect(name, encoding, ",", 0, (), False, as_is), text, reading, whole
        )

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], Any]]:
        with self._opener() as file:
            yield file, gzip.GzipFile(fileobj=file) if self._gzipped else file

    def runs(self) -> Iterator[tuple[int, bytes, bool]]:
        """Whole rows as UTF-8, their offset (if read as is), and whether they are the last."""
        dialect = self.dialect
        with reading_errors(dialect.name, dialect.encoding), self._open() as (file, stream):
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            if not dialect.as_is:
                stream = io.TextIOWrapper(stream, dialect.encoding)
            offset = sum(len(stream.readline()) for _ in range(dialect.n_lines_above))

            def read() -> bytes:
                wanted = _run_size(len(dialect.columns))
                if dialect.as_is:  # finding the line's end first saves copying the run
                    start = file.tell()
                    file.seek(start + wanted)
                    wanted += len(file.readline())
                    file.seek(start)
                    run = file.read(wanted)
                else:
                    run = (stream.read(wanted) + stream.readline()).encode()
                # An odd number of quotes means that a value with a line break has been cut.
                open_quote = b'"' in run and run.count(b'"') % 2
                extra: list[bytes] = []
                while open_quote and len(extra) < 1000 and (line := stream.readline()):
                    extra.append(line if dialect.as_is else line.encode())
                    open_quote ^= extra[-1].count(b'"') % 2
                return b"".join([run, *extra]) if extra else run

            run = read()
            while run:
                following = read()
                report_progress(dialect.name, file.tell() / size)
                yield offset, run, not following
                offset, run = offset + len(run), following

    def frames(self, columns: list[str], floats: set[str]) -> Iterator[pl.DataFrame]:
        def parse(item: tuple[int, bytes, bool]) -> tuple[bytes, pl.DataFrame | None, bool]:
            return item[1], self.dialect.by_polars(item[1], floats), item[2]

        before = 0
        for run, parsed, last in ordered_map(parse, self.runs()):
            raw = self.dialect.finish(run, parsed, before, last=last)
            before += raw.height
            yield raw


def _run_size(n_columns: int) -> int:
    """In bytes. A wide file needs longer runs to hold a useful number of rows."""
    return max(2**23, 4000 * n_columns)


def _whole_characters(head: bytes) -> bytes:
    """Cut at a byte that can't be in the middle of a character."""
    return head[: next((at for at in range(len(head) - 2 & ~1, 0, -2) if head[at] < 0x30), None)]


def _encoding(head: bytes) -> str:
    # Tables look like noise beside prose, so the library's bar is lowered, and UTF-8 ranks first.
    fits = from_bytes(head, steps=1, chunk_size=2**14, threshold=0.9, cp_isolation=_ENCODINGS)
    if not fits:
        raise UnicodeError
    return min((fit.encoding for fit in fits), key=lambda encoding: encoding != "utf_8")


def _lay_out(
    dialect: Dialect, text: str, reading: Reading, whole: bool
) -> tuple[Dialect, pl.DataFrame]:
    lines = io.StringIO(text, newline=None).readlines()
    stated = re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0]) if lines else None
    skipped = reading.skip_rows
    if skipped is None:
        skipped = int(bool(stated) or text.startswith("```"))
    text = "".join(lines[skipped : None if whole else -1])
    try:
        separator = reading.separator or (stated and stated[1]) or _separator(dialect, text)
        dialect = replace(dialect, separator=separator)
        reader = dialect.records(text)
        rows, ends = [], []
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error as error:
        raise InputError(
            f"{dialect.name} is not a table, or it opens a quote that is never closed."
        ) from error
    header = find_header(rows) if reading.skip_rows is None or not rows else 0
    if header is None:
        raise InputError(f"{dialect.name} is empty.")
    dialect = replace(
        dialect,
        n_lines_above=skipped + ends[header],
        columns=tuple(column_names(rows[header], 1)),
        spaced_quotes=bool(re.search(re.escape(separator) + ' +"', text)),
    )
    sample = without_empty_rows(dialect.frame(rows[header + 1 :], 0), last=True)
    return dialect, without_footer(sample, dialect.name, quietly=True) if whole else sample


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
