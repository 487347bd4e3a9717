"""One sheet of an Excel workbook."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from functools import reduce
from typing import Any
from xml.etree import ElementTree

import fastexcel
import numpy as np
import polars as pl

from linbayes.core.common.notices import Notice
from linbayes.errors import InputError, listing, quoted, suggestion
from linbayes.sources.archives import require_bounded
from linbayes.sources.dates import days
from linbayes.sources.escaping import unescaped
from linbayes.sources.header import (
    TOP_ROWS,
    empty_rows,
    read_header,
    without_footer,
)
from linbayes.sources.reading import Reading

# The library knows only the error values of old versions of Excel.
_ERROR_CELL = re.compile(rb'(t="e"[^>/]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?<v>)#[^<]*')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"')


def read_sheet(name: str, content: bytes, reading: Reading) -> tuple[pl.DataFrame, list[Notice]]:
    try:
        content, parts = _checked(name, content)
        book = fastexcel.read_excel(content)
        sheet = _choose(name, book, reading.sheet)
        skipped = reading.skip_rows or 0
        # As text a number loses digits, and as a number a text like "1.234" is read silently.
        # Only true numbers and booleans convert to booleans, which tells the two apart.
        loaded = [_load(book, sheet, dtype, skipped) for dtype in ("string", "float", "boolean")]
        text, numbers, native = (each.to_polars() for each in loaded)
        blank = next(iter((~empty_rows(text)).arg_true()), 0) if reading.skip_rows is None else 0
        top = [[cell or "" for cell in row] for row in text.slice(blank, TOP_ROWS).rows()]
        header = read_header(top, reading, f"the sheet {quoted(sheet)} of {name}")
        start, columns = blank + header.n_rows, []
        for at, label in enumerate(header.names):
            values = _column(*(part.to_series(at).slice(start) for part in (text, numbers, native)))
            columns.append(_lengths_of_time(book, sheet, at, skipped + start, values).alias(label))
        left = loaded[0].selected_columns[0].absolute_index
        columns, notices = _fill_merged(columns, _merged(parts, sheet), skipped + start, left)
    except (
        fastexcel.FastExcelError,
        pl.exceptions.PanicException,
        ElementTree.ParseError,
    ) as error:
        raise InputError(
            f"{name} can't be read as an Excel workbook. It may be damaged or locked."
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{name} is a damaged Excel workbook: {error}.") from error
    frame, footer = without_footer(pl.DataFrame(list(map(unescaped, columns))), name)
    return frame, [*header.notices, *notices, *footer]


def _checked(name: str, content: bytes) -> tuple[bytes, dict[str, bytes]]:
    """The workbook and its parts. Reading them tests their checksums, which the library skips."""
    if not content.startswith(b"PK"):
        return content, {}
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        require_bounded(name, sum(part.file_size for part in archive.infolist()), len(content))
        parts = {path: archive.read(path) for path in archive.namelist()}
    if not any(b't="e"' in part for part in parts.values()):
        return content, parts
    with zipfile.ZipFile(mended := io.BytesIO(), "w") as archive:
        for path, part in parts.items():
            archive.writestr(
                path, _ERROR_CELL.sub(rb"\1#N/A", part) if path.endswith(".xml") else part
            )
    return mended.getvalue(), parts


def _load(
    book: Any, sheet: str, dtype: str | None, skip_rows: int | None = None, **more: Any
) -> Any:
    return book.load_sheet(sheet, header_row=None, dtypes=dtype, skip_rows=skip_rows, **more)


def _lengths_of_time(
    book: Any, sheet: str, column: int, start: int, values: pl.Series
) -> pl.Series:
    """In days, where the cells are durations or times of day, which as text are dates near 1900."""
    if (
        values.dtype != pl.String
        or not (early := values.str.contains(r"^(1899|19[0-4]\d)-\d\d-\d\d")).any()
    ):
        return values
    probe = _load(
        book, sheet, None, start + int(early.arg_true()[0]), n_rows=1, use_columns=[column]
    )
    if (
        probe.to_polars().dtypes != [pl.Duration]
        and not values.filter(early).str.starts_with("1899-12-31").all()
    ):
        return values
    spans = days(
        _load(book, sheet, "duration", start, use_columns=[column]).to_polars().to_series()
    )
    return (
        _column(values, spans, spans.is_not_null().replace(False, None))
        if spans.null_count() > values.null_count()
        else spans
    )


def _merged(parts: dict[str, bytes], sheet: str) -> list[tuple[bytes, ...]]:
    if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= parts.keys():
        return []
    sheets = ElementTree.fromstring(parts["xl/workbook.xml"]).iterfind(".//{*}sheet")
    ids = [
        v
        for each in sheets
        if each.get("name") == sheet
        for k, v in each.items()
        if k.endswith("}id")
    ]
    links = ElementTree.fromstring(parts["xl/_rels/workbook.xml.rels"])
    targets = (link.get("Target", "") for link in links if link.get("Id") in ids)
    return [
        r for t in targets for r in _MERGED.findall(parts.get("xl/" + t.removeprefix("/xl/"), b""))
    ]


def _fill_merged(
    columns: list[pl.Series], ranges: list[tuple[bytes, ...]], start: int, left: int
) -> tuple[list[pl.Series], list[Notice]]:
    """A cell merged down its column holds its value in each row. One merged across can't."""
    down, across = list[str](), list[str]()
    sources = [np.arange(len(values)) for values in columns]
    for first, top, last, bottom in ranges:
        at = reduce(lambda total, letter: 26 * total + letter - 64, first, 0) - 1 - left
        row, name = int(top) - 1 - start, (first + top + b":" + last + bottom).decode()
        if row >= 0 and 0 <= at < len(columns) and row < len(sources[at]):
            sources[at][row : int(bottom) - start] = row
            (down if first == last else across).append(name)
    if down or across:
        columns = [values.gather(rows) for values, rows in zip(columns, sources, strict=True)]
    texts = []
    if down:
        texts.append(
            f"Merged cells were filled down, with their value in each row: {listing(down, most=4)}."
        )
    if across:
        texts.append(
            "Cells merged across columns keep their value in the first alone: "
            f"{listing(across, most=4)}."
        )
    return columns, [Notice("data", text) for text in texts]


def _column(text: pl.Series, numbers: pl.Series, native: pl.Series) -> pl.Series:
    is_number = native.is_not_null() & ~text.is_in(["true", "false"]).fill_null(False)
    if is_number.sum() == len(text) - text.null_count():
        whole = ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all()
        return numbers.cast(pl.Int64) if whole and is_number.any() else numbers
    # With an exponent, a number reads the same under either decimal mark.
    exact = numbers.cast(pl.String).str.strip_suffix(".0").str.replace(r"^(-?\d+\.\d+)$", "${1}e0")
    return exact.zip_with(is_number, text.str.strip_suffix(" 00:00:00"))


def _choose(name: str, book: Any, sheet: str | int | None) -> str:
    sheets: list[str] = book.sheet_names
    if sheet is not None:
        fits = [s for s in sheets if s == sheet] or [
            s for s in sheets if s.casefold() == str(sheet).casefold()
        ]
        if fits:
            return fits[0]
        if str(sheet).isdecimal() and 1 <= int(sheet) <= len(sheets):
            return sheets[int(sheet) - 1]
        raise InputError(f"{name} has no sheet {quoted(sheet)}. {suggestion(str(sheet), sheets)}")
    tables = [s for s in sheets if _holds_numbers(book, s)] if len(sheets) > 1 else sheets
    if len(tables) != 1:
        raise InputError(
            f"{name} has the sheets {listing(map(quoted, tables or sheets))}. Choose one with "
            "--sheet (sheet in Python)."
        )
    return tables[0]


def _holds_numbers(book: Any, sheet: str) -> bool:
    cells = _load(book, sheet, "float", n_rows=100).to_polars()
    return any(len(values) - values.null_count() > 1 for values in cells.get_columns())
