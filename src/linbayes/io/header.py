"""This module finds the table among a sheet's cells, below any title and above any totals."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from linbayes.common.labels import label_of
from linbayes.common.notices import Notice
from linbayes.errors import InputError, quoted
from linbayes.io.columns.numbers import MISSING_WORDS, unnamed
from linbayes.io.escaping import unescaped
from linbayes.io.options import Reading

Cells = Sequence[Sequence[str]]

UNNAMED, ROW_NAMES = "unnamed_", "row_names"
_VALUE = re.compile(r"[-+−(]?\W?[0-9][-+0-9.,/: eE%)]*")
_TOTAL = re.compile(
    r"(grand )?totals?|totaux|totale?|sum|summe|gesamt\w*|insgesamt|合计|总计|總計|合計|小计", re.I
)
TOP_ROWS, _MOST_TITLE_ROWS = 200, 30


def is_value(cell: str) -> bool:
    """Say whether a cell looks like data and not a name: a number, a date or a missing value."""
    return bool(_VALUE.fullmatch(cell)) or cell.casefold() in MISSING_WORDS


class Header(NamedTuple):
    """A header gives the columns' names, with a notice if its row looks like data."""

    n_rows: int  # above the data, the header's own included
    names: list[str]
    notices: list[Notice]


_NO_HEADER = "If there is no header, give the names with --names (names in Python)."


def read_header(top: Cells, reading: Reading, what: str) -> Header:
    """Find the header among the `top` rows, or take the names that the user gave.

    `what` names the file or the sheet in messages.
    """
    start = _find_header(top) if reading.skip_rows is None or not top else 0
    if start is None:
        raise InputError(f"{what.replace('the sheet', 'The sheet')} is empty.")
    if reading.names is not None:
        start = next(start for start, row in enumerate([*top, "."]) if any(map(str.strip, row)))
        # A separator at the end of a line adds no column.
        width = max(
            len(row) if row[-1].strip() else len(row) - 1 for row in top[start:] or [[""]] if row
        )
        if len(reading.names) < width or len(reading.names) > max(map(len, top)):
            raise InputError(f"{what} has {width} columns, and names has {len(reading.names)}.")
    cells = top[start] if reading.names is None else reading.names
    cells = unescaped(pl.Series(cells, dtype=pl.String)).to_list()
    names = [
        " ".join(label_of(cell).split()) or f"{UNNAMED}{number}"
        for number, cell in enumerate(cells, 1)
    ]
    require_distinct(names)
    if reading.names is not None:
        return Header(start, names, [])
    if not _looks_like_data(top[start], top[start + 1 :]):
        return Header(start + 1, names, [])
    text = (
        f"The first row of {what}, {quoted(', '.join(names))}, looks like data, but it was taken "
        f"as the header. {_NO_HEADER}"
    )
    return Header(start + 1, names, [Notice("data", text)])


def _looks_like_data(header: Sequence[str], rows: Cells) -> bool:
    """Say whether a supposed header looks like one more row of data.

    It does if numbers head all the columns of numbers or, where there are no such columns, if a
    name recurs in its own column. The names 0, 1, 2, ..., which pandas writes, are a header.
    """
    headed_by_number = []
    repeated = False
    for column, name in enumerate(map(str.strip, header)):
        below = [row[column].strip() for row in rows if len(row) > column and row[column].strip()]
        if below and all(map(is_value, below)):
            headed_by_number.append(bool(_VALUE.fullmatch(name)))
        repeated |= below.count(name) > 1
    counting = [cell.strip() for cell in header] == list(map(str, range(len(header))))
    return not counting and (all(headed_by_number) if headed_by_number else repeated)


def _find_header(rows: Cells) -> int | None:
    """Return the position of the header, or None if every row is empty.

    It is the first row that is as wide as the table, unless a likelier header follows it.
    """
    filled = [{column for column, cell in enumerate(row) if cell.strip()} for row in rows]
    used = [row for row, columns in enumerate(filled) if columns]
    if not used:
        return None
    # The table's columns are those that are often filled in the lower half, clear of any title.
    lower = used[len(used) // 2 :]
    counts = Counter(column for row in lower for column in filled[row])
    body = {column for column, count in counts.items() if count > 0.3 * len(lower)} or set(counts)

    def heads_numbers(row: int) -> bool:
        below = next((rows[later] for later in used if later > row), ())
        all_words = not any(is_value(rows[row][column].strip()) for column in filled[row])
        return all_words and any(_VALUE.fullmatch(cell.strip()) for cell in below)

    def could_head(row: int) -> bool:
        lacking = body - filled[row]
        return lacking <= {min(body)} or (heads_numbers(row) and 2 * len(lacking) < len(body))

    first, *later = [row for row in used[:_MOST_TITLE_ROWS] if could_head(row)] or used[:1]
    for row in later[:10]:
        # Export details can be as wide as a narrow table, and group names nearly as wide.
        fuller = row == later[0] and len(filled[row]) > len(filled[first])
        follows_comment = (
            rows[first][0].startswith("# ") and not rows[row][0].startswith("#") and row == later[0]
        )
        if heads_numbers(row) and (fuller or follows_comment or not filled[row - 1]):
            return row
    return first


def require_distinct(names: Sequence[str]) -> None:
    """Refuse a header in which two columns have the same name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{count} columns are called {quoted(name)}. "
                "Rename them or, if that row is not the "
                f"header, give --skip-rows (skip_rows in Python). {_NO_HEADER}"
            )


def is_blank(values: pl.Series) -> pl.Series:
    """Mark the cells that are null or hold only white space."""
    if values.dtype != pl.String:
        return values.is_null()
    return (values.str.strip_chars() == "").fill_null(True)


def empty_rows(raw: pl.DataFrame) -> pl.Series:
    """Mark the rows in which every cell is blank."""
    for values in raw.iter_columns():
        if values.dtype != pl.String and not values.null_count():  # numbers with no gap settle it
            return is_blank(unnamed(values))
    empty = pl.repeat(True, raw.height, eager=True)
    for values in raw.get_columns():
        if not (empty := empty & is_blank(unnamed(values))).any():
            break
    return empty


def _without_empty_end(raw: pl.DataFrame) -> pl.DataFrame:
    if not raw.height or not empty_rows(raw.tail(1))[0]:
        return raw
    filled = (~empty_rows(raw)).arg_true()
    return raw.head(filled[-1] + 1 if len(filled) else 0)


def without_footer(raw: pl.DataFrame, where: str) -> tuple[pl.DataFrame, list[Notice]]:
    """Drop what ends a table: empty rows, a code fence, or totals that would pass for data."""
    if (raw := _without_empty_end(raw)).height < 2:
        return raw, []
    cells = (
        (column, str(cell).strip()) for column, cell in enumerate(raw.row(-1)) if cell is not None
    )
    column, first_cell = next(((column, cell) for column, cell in cells if cell), (0, ""))
    if first_cell == "```":
        return _without_empty_end(raw.head(-1)), []
    if (
        not _TOTAL.fullmatch(first_cell.rstrip(":："))
        or (unnamed(raw.to_series(column)).head(-1) == raw[-1, column]).any()
    ):
        return raw, []
    text = f"The last row of {where} is labelled {quoted(first_cell)}, so it was left out."
    return _without_empty_end(raw.head(-1)), [Notice("data", text)]
