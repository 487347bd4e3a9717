"""A text file's first lines give its dialect: the separator, any comments, and the header."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import replace
from itertools import islice, takewhile

import polars as pl

from linbayes.common.notices import Notice
from linbayes.errors import InputError
from linbayes.io.columns.dates import DATE_PATTERN
from linbayes.io.columns.numbers import Spelling
from linbayes.io.csv.decode import TextFile
from linbayes.io.csv.parse import Dialect
from linbayes.io.header import ROW_NAMES, TOP_ROWS, is_value, read_header
from linbayes.io.options import Reading

_SEPARATORS = "\t;,|"
# The only words that R's write.csv leaves unquoted. "e" is that of an exponent.
_BARE_IN_R = {"NA", "NaN", "Inf", "TRUE", "FALSE", "e", "E"}


def lay_out(file: TextFile, reading: Reading) -> tuple[Dialect, list[Notice]]:
    """Work out a file's dialect. Return it with the notices of a guessed encoding or header."""
    lines = file.lines
    dialect = Dialect(file.name, comment=reading.comment)
    stated = re.fullmatch(r'"?sep=([ -~\t])"?\s*', lines[0]) if lines else None
    n_skipped = reading.skip_rows
    if n_skipped is None:
        n_skipped = 1 if stated or "".join(lines[:1]).startswith("```") else 0
        n_comments = len(list(takewhile(lambda line: line.startswith("#"), lines)))
        if 0 < n_comments < len(lines) and _is_prose(lines[:n_comments]):
            # The last line of an opening comment may be the header, which the search below decides.
            n_skipped += n_comments - 1 if reading.names is None else n_comments
    numbered_lines = [
        (number, line)
        for number, line in enumerate(lines[n_skipped:], n_skipped)
        if not (reading.comment and line.lstrip(" ").startswith(reading.comment))
    ]
    text = "".join(line for _, line in numbered_lines)
    try:
        separator = reading.separator or (stated[1] if stated else _separator(dialect, text))
        dialect = replace(dialect, separator=separator)
        reader = dialect.records(text)
        top = [(row, reader.line_num) for row in islice(reader, TOP_ROWS)]
    except csv.Error as error:
        raise InputError(f"{file.name} is not a table.") from error
    rows = [row[:-1] if separator == " " and row[-1:] == [""] else row for row, _ in top]
    if reading.names is None and _has_row_names(rows, text, separator):
        rows[0] = [ROW_NAMES, *rows[0]]
    header = read_header(rows, reading, file.name)
    # A quoted value can make one row span several lines.
    n_lines = top[header.n_rows - 1][1] if header.n_rows else 0
    n_title_lines = top[header.n_rows - 2][1] if header.n_rows > 1 else 0
    if n_lines - n_title_lines > 1:
        dialect.check_joined([line for _, line in numbered_lines[:n_lines]], 0)
    unquoted = re.sub(r'"[^"]*"', "", text[:100_000].rpartition("\n")[0])
    bare_words = set(re.findall(r"[^\W\d_]+", unquoted))
    dialect = replace(
        dialect,
        n_lines_above=numbered_lines[n_lines - 1][0] + 1 if n_lines else n_skipped,
        columns=tuple(header.names),
        spaced_quotes=separator != " " and bool(re.search(re.escape(separator) + ' +"', text)),
        quotes_text=text.startswith('"') and bare_words <= _BARE_IN_R,
    )
    return dialect, [*file.notices, *header.notices]


def _is_prose(lines: list[str]) -> bool:
    """Say whether lines that start with # are comments, and not rows such as "#,x" and "#1,2"."""
    return not any(re.match(r"#\w*[,;|\t]", line) for line in lines[:1])


def _has_row_names(rows: list[list[str]], text: str, separator: str) -> bool:
    """Say whether the rows start with R's row names, for which the header has no cell.

    A header is also one cell short where commas both separate and mark decimals, so a file with
    commas must start with a quote.
    """
    body = [row for row in rows[1:] if row]
    longer = bool(body) and all(len(row) == len(rows[0]) + 1 for row in body)
    if not longer or not any(row[-1].strip() for row in body) or any(map(is_value, rows[0])):
        return False
    named = len({row[0] for row in body}) == len(body) > 1 and any(
        is_value(cell) for cell in body[0]
    )
    return named and (text.startswith('"') or separator != ",")


def _separator(dialect: Dialect, text: str) -> str:
    """Choose the separator that gives the most rows the same number of fields.

    Of those that do nearly as well as the best, the first in `_SEPARATORS` wins. A space is the
    last resort.
    """

    def split(separator: str) -> list[list[str]]:
        rows = islice(replace(dialect, separator=separator).records(text), TOP_ROWS)
        return [row[:-1] if separator == " " and not row[-1] else row for row in rows if row]

    def regularity(separator: str) -> float:
        rows = split(separator) if separator in text else []
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            return 0.0
        width, count = widths.most_common(1)[0]
        first = next(row for row in rows if len(row) == width)
        headed = len(rows[0]) > 1 or not all(is_value(cell.strip()) for cell in first)
        return count / len(rows) if headed else 0.0

    scores = {separator: regularity(separator) for separator in _SEPARATORS}
    if (best := max(scores.values())) >= 0.25:
        return next(separator for separator, score in scores.items() if score >= 0.9 * best)
    if regularity(" ") >= 0.6 and _is_spaced_table(split(" ")):
        return " "
    # One column may hold decimal commas, so it is read with a separator that it lacks.
    if scores[","]:
        return ","
    return next((separator for separator in "\t|;" if separator not in text), ",")


def _is_spaced_table(rows: list[list[str]]) -> bool:
    """Say whether spaces separate columns, and don't just fall within dates or thousands."""
    lines = pl.Series([" ".join(row) for row in rows[1:]], dtype=pl.String)
    is_one_value = lines.str.contains(DATE_PATTERN) | Spelling.of(lines).readable
    return len(rows[0]) > 1 and any(map(is_value, rows[-1])) and not is_one_value.all()
