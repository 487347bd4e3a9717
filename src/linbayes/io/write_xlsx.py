"""A table is written as an Excel workbook, in which text is never a formula, a link or a number."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable
from datetime import date
from typing import IO, TYPE_CHECKING

import polars as pl
import xlsxwriter

from linbayes.errors import InputError
from linbayes.io.columns.numbers import unnamed
from linbayes.io.escaping import escaped

if TYPE_CHECKING:
    from xlsxwriter.format import Format
    from xlsxwriter.worksheet import Worksheet

# These are Excel's limits. The header takes one more row.
_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 1_048_575, 16_384, 32_767
_MOST_DIGITS = 15  # that Excel keeps of a number
_FIRST_YEAR = 1901  # Excel has no dates before 1900, and miscounts that year
_REMEDY = "Write a .csv or .parquet file."
_SHOWN_AS = {
    pl.Date: "yyyy-mm-dd",
    pl.Datetime: "yyyy-mm-dd hh:mm:ss",
    pl.Time: "hh:mm:ss",
    pl.Duration: "[h]:mm:ss",
}


def write_xlsx(frames: Iterable[pl.DataFrame], file: IO[bytes]) -> None:
    """Write frames to one sheet, a row at a time, under the header of the first."""
    with (
        tempfile.TemporaryDirectory(prefix="linbayes-") as folder,
        xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": folder}) as book,
    ):
        sheet = book.add_worksheet()
        n_rows = 0
        sheet.freeze_panes(1, 0)
        # A cell in the text format stays text when it is edited, too.
        as_text = book.add_format({"num_format": "@"})
        styles = {
            dtype: book.add_format({"num_format": number_format})
            for dtype, number_format in _SHOWN_AS.items()
        }
        for position, frame in enumerate(frames):
            if n_rows + frame.height > _MOST_ROWS or frame.width > _MOST_COLUMNS:
                raise InputError(
                    f"A sheet holds {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,} columns, and this "
                    f"table has more. {_REMEDY}"
                )
            if position == 0:
                for column, name in enumerate(map(str, _cells(pl.Series("header", frame.columns)))):
                    least_width = 19 if frame.dtypes[column] == pl.Datetime else 11
                    sheet.set_column(column, column, min(max(len(name) + 1, least_width), 40))
                    _write_text(sheet, 0, column, name, as_text)
            column_styles = [styles.get(dtype.base_type()) for dtype in frame.dtypes]
            for cells in zip(*map(_cells, frame), strict=True):
                n_rows += 1
                for column, cell in enumerate(cells):
                    if isinstance(cell, str):
                        _write_text(sheet, n_rows, column, cell, as_text)
                    elif cell is not None:
                        sheet.write(n_rows, column, cell, column_styles[column])


def _write_text(sheet: Worksheet, row: int, column: int, text: str, style: Format) -> None:
    if text.startswith("<r>"):  # the library would take it for its own markup, and not escape it
        sheet.write_rich_string(row, column, text[0], text[1], text[2:], style)
    else:
        sheet.write_string(row, column, text, style)


def _cells(column: pl.Series) -> list[object]:
    """List a column's values, as text where Excel's numbers and dates can't hold them."""
    values, dtype = unnamed(column), column.dtype
    if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
        raise InputError(f"A sheet can't hold the column {column.name}. Write a .parquet file.")
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        text = values.cast(pl.String)
        if (text.str.len_chars() > _MOST_CHARACTERS).any():
            raise InputError(f"{column.name} has text too long for a cell of a sheet. {_REMEDY}")
        # No quote is needed here, but reading removes one, so text that has one gets another.
        return escaped(text).zip_with(text.str.starts_with("'").fill_null(False), text).to_list()
    if dtype.is_float():
        return [x if x is None or math.isfinite(x) else str(x) for x in values.fill_nan(None)]
    if dtype.is_numeric():
        return [x if x is None or abs(x) < 10**_MOST_DIGITS else str(x) for x in values]
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        values = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    return [str(x) if isinstance(x, date) and x.year < _FIRST_YEAR else x for x in values]
