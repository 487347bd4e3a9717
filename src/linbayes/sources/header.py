"""Finding the table among a sheet's cells: below any title, above any totals."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import polars as pl

from linbayes.core.common.labels import label_of
from linbayes.core.common.notices import Notice, announce
from linbayes.errors import InputError, quoted
from linbayes.sources.numbers import MISSING_WORDS, unnamed
from linbayes.sources.reading import Reading

Cells = Sequence[Sequence[str]]

UNNAMED = "unnamed_"
_VALUE = re.compile(r"[-+−(]?\W?[0-9][-+0-9.,/: eE%)]*")
_TOTAL = re.compile(
    r"(grand )?totals?|totaux|totale?|sum|summe|gesamt\w*|insgesamt|合计|总计|總計|合計|小计", re.I
)
TOP_ROWS, _MOST_TITLE_ROWS = 200, 30


def is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell)) or cell.casefold() in MISSING_WORDS


def read_header(top: Cells, reading: Reading, what: str) -> tuple[int, list[str]]:
    """Which of the first rows is the header, and the names in it."""
    at = _find_header(top) if reading.skip_rows is None or not top else 0
    if at is None:
        raise InputError(f"{what} is empty.")
    names = [
        " ".join(label_of(cell).split()) or f"{UNNAMED}{n}" for n, cell in enumerate(top[at], 1)
    ]
    require_distinct(names)
    return at, names


def _find_header(rows: Cells) -> int | None:
    """The first row that is as wide as the table, unless a truer header follows it."""
    filled = [{at for at, cell in enumerate(row) if cell.strip()} for row in rows]
    used = [at for at, cells in enumerate(filled) if cells]
    if not used:
        return None
    lower = used[len(used) // 2 :]
    counts = Counter(column for at in lower for column in filled[at])
    body = {column for column, count in counts.items() if count > 0.3 * len(lower)} or set(counts)

    def heads_numbers(at: int) -> bool:
        below = next((rows[later] for later in used if later > at), ())
        words = not any(is_value(rows[at][column].strip()) for column in filled[at])
        return words and any(_VALUE.fullmatch(cell.strip()) for cell in below)

    def could_head(at: int) -> bool:
        lacking = body - filled[at]
        return lacking <= {min(body)} or (heads_numbers(at) and 2 * len(lacking) < len(body))

    first, *later = [at for at in used[:_MOST_TITLE_ROWS] if could_head(at)] or used[:1]
    for at in later[:10]:
        # Export details can be as wide as a narrow table, and group names nearly as wide.
        fuller = at == later[0] and len(filled[at]) > len(filled[first])
        comment = (
            rows[first][0].startswith("# ") and not rows[at][0].startswith("#") and at == later[0]
        )
        if heads_numbers(at) and (fuller or comment or not filled[at - 1]):
            return at
    return first


def require_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(
                f"{count} columns are called {quoted(name)}. "
                "Rename them or, if that row is not the "
                "header, give --skip-rows (skip_rows in Python)."
            )


def _blank(values: pl.Series) -> pl.Series:
    if values.dtype != pl.String:
        return values.is_null()
    return (values.str.strip_chars() == "").fill_null(True)


def without_empty_rows(raw: pl.DataFrame, *, last: bool) -> pl.DataFrame:
    """In a table of one column, an empty row is a missing value, unless it comes at the end."""
    empty = pl.repeat(True, raw.height, eager=True)
    for values in raw.get_columns():
        empty &= _blank(unnamed(values))
        if not empty.any():
            return raw
    if raw.width > 1:
        return raw.filter(~empty)
    filled = (~empty).arg_true()
    return raw.head(filled[-1] + 1 if len(filled) else 0) if last else raw


def without_footer(raw: pl.DataFrame, where: str, *, quietly: bool = False) -> pl.DataFrame:
    """Drop a closing code fence, or a last row of totals, which would be fitted as data."""
    if raw.height < 2:
        return raw
    cells = ((at, str(cell).strip()) for at, cell in enumerate(raw.row(-1)) if cell is not None)
    at, first = next(((at, cell) for at, cell in cells if cell), (0, ""))
    if first == "```":
        return raw.head(-1)
    if (
        not _TOTAL.fullmatch(first.rstrip(":："))
        or (unnamed(raw.to_series(at)).head(-1) == raw[-1, at]).any()
    ):
        return raw
    if not quietly:
        announce(
            [
                Notice(
                    "data",
                    f"The last row of {where} is labelled {quoted(first)}, so it was left out.",
                )
            ]
        )
    return raw.head(-1)
