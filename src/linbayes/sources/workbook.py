"""One sheet of an Excel workbook."""

from __future__ import annotations

from typing import Any

import fastexcel
import polars as pl

from linbayes.errors import InputError, listing, quoted, suggestion
from linbayes.sources.header import TOP_ROWS, read_header, without_empty_rows, without_footer
from linbayes.sources.reading import Reading


def read_sheet(name: str, content: bytes, reading: Reading) -> pl.DataFrame:
    try:
        book = fastexcel.read_excel(content)
        sheet = _choose(name, book, reading.sheet)
        # As text a number loses digits, and as a number a text like "1.234" is read silently.
        # Only true numbers and booleans convert to booleans, which tells the two apart.
        text, numbers, native = (
            _load(book, sheet, dtype, reading.skip_rows) for dtype in ("string", "float", "boolean")
        )
    except fastexcel.FastExcelError as error:
        raise InputError(
            f"{name} can't be read as an Excel workbook. It may be damaged or locked."
        ) from error
    top = [[cell or "" for cell in row] for row in text.head(TOP_ROWS).rows()]
    header, names = read_header(top, reading, f"The sheet {quoted(sheet)} of {name}")
    below = zip(*(part.slice(header + 1) for part in (text, numbers, native)), strict=True)
    columns = [_column(*parts).alias(label) for label, parts in zip(names, below, strict=True)]
    return without_footer(without_empty_rows(pl.DataFrame(columns), last=True), name)


def _load(
    book: Any, sheet: str, dtype: str, skip_rows: int | None = None, n_rows: int | None = None
) -> pl.DataFrame:
    frame: pl.DataFrame = book.load_sheet(
        sheet, header_row=None, dtypes=dtype, skip_rows=skip_rows, n_rows=n_rows
    ).to_polars()
    return frame


def _column(text: pl.Series, numbers: pl.Series, native: pl.Series) -> pl.Series:
    is_number = native.is_not_null() & ~text.is_in(["true", "false"]).fill_null(False)
    if is_number.sum() == len(text) - text.null_count():
        return numbers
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
    cells = _load(book, sheet, "float", n_rows=100)
    return any(len(values) - values.null_count() > 1 for values in cells.get_columns())
