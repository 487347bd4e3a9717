"""Dates and times, as days since 1970-01-01 (in UTC, if they have a time zone)."""

from __future__ import annotations

import re

import polars as pl

from linbayes.errors import InputError, quoted

_TIME = r"(?:[T ]+\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:Z|[-+]\d\d:?\d\d|[AaPp][Mm])?)?"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)|\d{4}年\d\d?月\d\d?日"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ](?:\d{4}|\d\d)|[A-Za-z]{3,9} \d\d?, \d{4}"
)
DATE_PATTERN = rf"^(?:{_DAY}){_TIME}$"
_TIMES = (" %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %I:%M:%S %p", " %I:%M %p", "")


def days(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Date:
        return values.cast(pl.Int32).cast(pl.Float64)
    if values.dtype == pl.Duration:
        return values.dt.total_microseconds() / 86_400e6
    if values.dtype == pl.Time:
        return values.cast(pl.Int64) / 86_400e9
    return values.dt.epoch("us") / 86_400e6


def _parse(text: pl.Series, day_format: str, times: tuple[str, ...] = _TIMES) -> pl.Series:
    found = pl.Series([None] * len(text), dtype=pl.Float64)
    for time in times:
        if found.null_count() > text.null_count():
            try:
                parsed = text.str.to_datetime(day_format + time, strict=False, time_unit="us")
            except pl.exceptions.PolarsError as error:
                raise InputError(f"The date format {quoted(day_format)} can't be used.") from error
            found = found.zip_with(found.is_not_null(), days(parsed))
    return found


def _tidy(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.replace(r"(\d)T(\d)", "${1} ${2}")


def day_formats(text: pl.Series) -> list[str]:
    """The formats that read the most of these cells: two, if day and month could swap."""
    text = _tidy(text).drop_nulls()
    text = text.filter(text.str.contains(DATE_PATTERN))
    if text.is_empty():
        return ["%Y-%m-%d"]
    first: str = text[0]
    if shape := re.match(r"\d{4}([-/.])", first):
        return [shape[1].join(["%Y", "%m", "%d"])]
    if "年" in first:
        return ["%Y年%m月%d日"]
    if first[0].isalpha():
        return ["%B %d, %Y"]
    shape = re.match(r"\d+(.)(\w+).(\d+)", first)
    assert shape is not None
    mark, year = shape[1], "%Y" if len(shape[3]) == 4 else "%y"
    if shape[2].isalpha():
        return [mark.join(["%d", "%B", year])]
    # Nobody writes the month first with points.
    orders = [["%d", "%m", year]] + [["%m", "%d", year]] * (mark != ".")
    read = {mark.join(order): _parse(text, mark.join(order)) for order in orders}
    fewest = min(values.null_count() for values in read.values())
    return [name for name, values in read.items() if values.null_count() == fewest]


def parse_dates(name: str, text: pl.Series, formats: list[str]) -> pl.Series:
    """Null where a cell doesn't read."""
    text = text if "T" in formats[0] else _tidy(text)
    times = ("",) if "%H" in formats[0] or "%I" in formats[0] else _TIMES
    first, *others = (_parse(text, day_format, times) for day_format in formats)
    for other in others:
        if (differ := first != other).any():
            raise InputError(
                f"{name} has the date {quoted(text.filter(differ)[0])}, which could have the day "
                f"or the month first. Give --date-format (date_format in Python) as {formats[0]} "
                f"or {formats[1]}."
            )
    return first
