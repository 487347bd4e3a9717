"""One sheet of an Excel workbook is read as a table."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from xml.etree import ElementTree

import fastexcel
import numpy as np
import polars as pl

from linbayes.common.notices import Notice
from linbayes.errors import InputError, listing, quoted, suggestion
from linbayes.io.columns.dates import days
from linbayes.io.escaping import unescaped
from linbayes.io.formats.archives import require_bounded
from linbayes.io.formats.whole import WholeFile
from linbayes.io.header import (
    TOP_ROWS,
    empty_rows,
    read_header,
    without_footer,
)
from linbayes.io.options import Reading

# The library knows only the error values of old versions of Excel.
_ERROR_CELL = re.compile(rb'(t="e"[^>/]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?<v>)#[^<]*')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"')
_LOADED_AS: tuple[fastexcel.DType, ...] = ("string", "float", "boolean")


def read_sheet(name: str, content: bytes, reading: Reading) -> WholeFile:
    """Read the table on the chosen sheet, or on the only sheet that holds one."""
    try:
        content, parts = _checked(name, content)
        book = fastexcel.read_excel(content)
        sheet = _choose(name, book, reading.sheet)
        skipped = reading.skip_rows or 0
        # As text a number loses digits, and as a number a text like "1.234" is read silently.
        # Only true numbers and booleans convert to booleans, which tells the two apart.
        loaded = [_load(book, sheet, dtype, skipped) for dtype in _LOADED_AS]
        text, numbers, booleans = (cells.to_polars() for cells in loaded)
        n_blank_rows = (
            next(iter((~empty_rows(text)).arg_true()), 0) if reading.skip_rows is None else 0
        )
        top = [[cell or "" for cell in row] for row in text.slice(n_blank_rows, TOP_ROWS).rows()]
        header = read_header(top, reading, f"the sheet {quoted(sheet)} of {name}")
        start = n_blank_rows + header.n_rows
        columns = []
        for column, label in enumerate(header.names):
            values = _column(
                *(part.to_series(column).slice(start) for part in (text, numbers, booleans))
            )
            columns.append(
                _lengths_of_time(book, sheet, column, skipped + start, values).alias(label)
            )
        first_column = loaded[0].selected_columns[0].absolute_index
        columns, notices = _fill_merged(
            columns, _merged(parts, sheet), skipped + start, first_column
        )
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
    return WholeFile(
        frame,
        ("sheet", "skip_rows", "names"),
        [*header.notices, *notices, *footer],
        typed=False,
        hints=tuple(notice.text for notice in header.notices),
    )


def _checked(name: str, content: bytes) -> tuple[bytes, dict[str, bytes]]:
    """Return the workbook, with its error cells rewritten as #N/A, and its parts by path.

    Reading the parts tests their checksums, which the library skips. A file that is no zip archive
    has no parts.
    """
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
    book: fastexcel.ExcelReader,
    sheet: str,
    dtype: fastexcel.DType | None,
    skip_rows: int | None = None,
    *,
    n_rows: int | None = None,
    use_columns: list[int] | None = None,
) -> fastexcel.ExcelSheet:
    """Load a sheet's cells, with no header, all as `dtype` or else as the library infers."""
    return book.load_sheet(
        sheet,
        header_row=None,
        dtypes=dtype,
        skip_rows=skip_rows,
        n_rows=n_rows,
        use_columns=use_columns,
    )


def _lengths_of_time(
    book: fastexcel.ExcelReader, sheet: str, column: int, start: int, values: pl.Series
) -> pl.Series:
    """Convert a column of durations or times of day to days, and return any other as it is.

    Read as text, such cells look like dates near 1900.
    """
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
    if spans.null_count() > values.null_count():  # some cells hold text
        return _column(values, spans, spans.is_not_null().replace(False, None))
    return spans


def _merged(parts: dict[str, bytes], sheet: str) -> list[tuple[bytes, ...]]:
    """List a sheet's merged ranges, each as (first column, top row, last column, bottom row)."""
    if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= parts.keys():
        return []
    sheets = ElementTree.fromstring(parts["xl/workbook.xml"]).iterfind(".//{*}sheet")
    ids = [
        value
        for element in sheets
        if element.get("name") == sheet
        for attribute, value in element.items()
        if attribute.endswith("}id")
    ]
    links = ElementTree.fromstring(parts["xl/_rels/workbook.xml.rels"])
    targets = (link.get("Target", "") for link in links if link.get("Id") in ids)
    return [
        merged_range
        for target in targets
        for merged_range in _MERGED.findall(parts.get("xl/" + target.removeprefix("/xl/"), b""))
    ]


def _column_index(letters: bytes) -> int:
    """Convert a column's letters to its position: A is 0, and AA is 26."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number - 1


def _fill_merged(
    columns: list[pl.Series], ranges: list[tuple[bytes, ...]], start: int, left: int
) -> tuple[list[pl.Series], list[Notice]]:
    """Repeat each merged cell's value down the first column of its range, with notices of it.

    `start` and `left` are the sheet's row and column, from 0, of the table's first cell.
    """
    down: list[str] = []
    across: list[str] = []
    source_rows = [np.arange(len(values)) for values in columns]
    for first, top, last, bottom in ranges:
        column = _column_index(first) - left
        row = int(top) - 1 - start
        name = (first + top + b":" + last + bottom).decode()
        if row >= 0 and 0 <= column < len(columns) and row < len(source_rows[column]):
            source_rows[column][row : int(bottom) - start] = row
            (down if first == last else across).append(name)
    if down or across:
        columns = [values.gather(rows) for values, rows in zip(columns, source_rows, strict=True)]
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


def _column(text: pl.Series, numbers: pl.Series, booleans: pl.Series) -> pl.Series:
    """Combine a column's readings as text, numbers and booleans into one series.

    It holds numbers if every filled cell is a true number, and otherwise text.
    """
    is_number = booleans.is_not_null() & ~text.is_in(["true", "false"]).fill_null(False)
    if is_number.sum() == len(text) - text.null_count():
        are_integers = ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all()
        return numbers.cast(pl.Int64) if are_integers and is_number.any() else numbers
    # With an exponent, a number reads the same under either decimal mark.
    exact = numbers.cast(pl.String).str.strip_suffix(".0").str.replace(r"^(-?\d+\.\d+)$", "${1}e0")
    return exact.zip_with(is_number, text.str.strip_suffix(" 00:00:00"))


def _choose(name: str, book: fastexcel.ExcelReader, sheet: str | int | None) -> str:
    """Return the name of the sheet asked for, or else of the only one that could hold a table."""
    sheets: list[str] = book.sheet_names
    if sheet is not None:
        fits = [title for title in sheets if title == sheet] or [
            title for title in sheets if title.casefold() == str(sheet).casefold()
        ]
        if fits:
            return fits[0]
        if str(sheet).isdecimal() and 1 <= int(sheet) <= len(sheets):
            return sheets[int(sheet) - 1]
        raise InputError(f"{name} has no sheet {quoted(sheet)}. {suggestion(str(sheet), sheets)}")
    tables = (
        [title for title in sheets if _holds_numbers(book, title)] if len(sheets) > 1 else sheets
    )
    if len(tables) != 1:
        raise InputError(
            f"{name} has the sheets {listing(map(quoted, tables or sheets))}. Choose one with "
            "--sheet (sheet in Python)."
        )
    return tables[0]


def _holds_numbers(book: fastexcel.ExcelReader, sheet: str) -> bool:
    """Say whether some column has two or more numbers in a sheet's first 100 rows."""
    cells = _load(book, sheet, "float", n_rows=100).to_polars()
    return any(len(values) - values.null_count() > 1 for values in cells.get_columns())
