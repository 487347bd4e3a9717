"""Dates and times are read as days since 1970-01-01, in UTC if they have a time zone."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime

import polars as pl

from linbayes.errors import InputError, quoted
from linbayes.io.columns.numbers import is_missing
from linbayes.io.columns.periods import period_format

_TIME = r"(?:[T ]+\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:Z|[-+]\d\d:?\d\d|[AaPp][Mm])?)?"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)|\d{4}年\d\d?月\d\d?日"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ](?:\d{4}|\d\d)|[A-Za-z]{3,9} \d\d?, \d{4}"
    r"|\d\d(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\d{4}"
)
DATE_PATTERN = rf"^(?:{_DAY}){_TIME}$"
_TIMES = (" %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %I:%M:%S %p", " %I:%M %p", "")
_DIGITS_IN = {"%Y%m": 6, "%G%V": 6, "%Y0%q": 6, "%Y%m%d": 8}
_BIRTH = re.compile(r"birth|born|dob\b|bday|gebur|naiss|nacim|nasc|出生|生日|生年", re.IGNORECASE)
_YEARS_AHEAD = 5  # how far ahead a year of two digits may lie, as in a forecast


def from_days(days: pl.Series) -> pl.Series:
    """Convert days since 1970 to dates."""
    return days.floor().cast(pl.Int32, strict=False).cast(pl.Date)


def from_seconds(seconds: pl.Series) -> pl.Series:
    """Convert seconds since 1970 to times."""
    return (seconds * 1e6).round().cast(pl.Int64, strict=False).cast(pl.Datetime("us"))


def from_months(months: pl.Series) -> pl.Series:
    """Convert months since January 1970 to their first days."""
    whole_months = pl.lit(months.floor().cast(pl.Int32, strict=False))
    return pl.select(pl.date(1970 + whole_months // 12, whole_months % 12 + 1, 1)).to_series()


def days(values: pl.Series) -> pl.Series:
    """Convert dates and datetimes to days since 1970, and durations and times of day to days."""
    if values.dtype == pl.Date:
        return values.cast(pl.Int32).cast(pl.Float64)
    if values.dtype == pl.Duration:
        return values.dt.total_microseconds() / 86_400e6
    if values.dtype == pl.Time:
        return values.cast(pl.Int64) / 86_400e9
    return values.dt.epoch("us") / 86_400e6


def _parse(text: pl.Series, day_format: str, times: tuple[str, ...] = _TIMES) -> pl.Series:
    """Parse text as days since 1970, with null where a cell doesn't read.

    Each format in `times` is tried after `day_format`, until every cell has been read.
    """
    # Polars takes a bare %f for a count of nanoseconds, where Python takes it for a fraction.
    if "%f" in day_format.replace(".%f", ""):
        distinct = text.drop_nulls().unique()
        moments = pl.Series(
            [_moment(cell, day_format) for cell in distinct], dtype=pl.Datetime("us", "UTC")
        )
        return text.replace_strict(distinct, days(moments), default=None, return_dtype=pl.Float64)
    day_format = day_format.replace(".%f", "%.f")
    if "%Y" in day_format:  # or a year of two digits would be in the first century
        text = text.set(~text.str.contains(r"\d{4}").fill_null(False), None)
    if day_format in _DIGITS_IN:  # or 202312 would be the second of January
        text = as_text(text)
        text = text.set((text.str.len_bytes() != _DIGITS_IN[day_format]).fill_null(False), None)
    if "%q" in day_format:
        quarters = (
            _parse(
                f"{3 * quarter - 2}|" + text, "%m|" + day_format.replace("%q", str(quarter)), ("",)
            )
            for quarter in range(1, 5)
        )
        return pl.select(pl.coalesce(quarters)).to_series()
    if re.search("%[VW]", day_format) and not re.search("%[uaAw]", day_format):  # from Monday
        text, day_format = "1|" + text, "%u|" + day_format
    elif not re.search("%[djeFDsVWU]", day_format):  # a month stands for its first day
        text, day_format = "1|" + text, "%d|" + day_format
    day_numbers = pl.Series([None] * len(text), dtype=pl.Float64)
    for time in times:
        if day_numbers.null_count() > text.null_count():
            try:
                parsed = text.str.to_datetime(day_format + time, strict=False, time_unit="us")
            except pl.exceptions.PolarsError as error:
                raise InputError(f"The date format {quoted(day_format)} can't be used.") from error
            day_numbers = day_numbers.zip_with(day_numbers.is_not_null(), days(parsed))
    return day_numbers


def _moment(cell: str, date_format: str) -> datetime | None:
    """Parse one cell with Python's strptime, as a time in UTC. Return None if it doesn't read."""
    if "%V" in date_format and not re.search("%[uaAw]", date_format):  # Python needs a weekday
        cell, date_format = f"1|{cell.strip()}", f"%u|{date_format}"
    try:
        moment = datetime.strptime(cell.strip(), date_format)
    except (ValueError, re.error):
        return None
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def as_text(values: pl.Series) -> pl.Series:
    """Spell numbers such as 20211230 as they were typed, with no trailing .0 on them."""
    return values.cast(pl.String).str.replace(r"^(\d+)\.0$", "${1}")


def _split_century(date_format: str) -> tuple[str, int | None]:
    """Split a format such as "%d/%m/%y from 1930", which gives the first of its hundred years."""
    stated = re.fullmatch(r"(.*%[yD].*) from (\d{4})", date_format)
    return (stated[1], int(stated[2])) if stated else (date_format, None)


def _from_year(day_numbers: pl.Series, first_year: int) -> pl.Series:
    """Move days by whole centuries, into the hundred years that start with `first_year`."""
    dates = from_days(day_numbers)
    shift = -((dates.dt.year() - first_year) // 100) * 100
    return day_numbers + days(dates.dt.offset_by(shift.cast(pl.String) + "y")) - days(dates)


def has_format(values: pl.Series, date_format: str | None) -> bool:
    """Say whether a column's first 200 cells look like dates in the user's format.

    Any one date is enough, but where the cells are digits alone over 90% must read, and be spelled
    the same when written back. Otherwise any number would pass for a date.
    """
    if not date_format:
        return False
    date_format = _split_century(date_format)[0]
    text = as_text(values.head(200))
    cells = text.filter(~is_missing(text)).str.strip_chars().to_list()
    moments = [(cell, _moment(cell, date_format)) for cell in cells]
    readable = [
        moment
        for cell, moment in moments
        if moment and (not cell.isdecimal() or f"{moment:{date_format}}" == cell)
    ]
    return len(readable) > (0.9 if cells and cells[0].isdecimal() else 0.0) * len(cells)


def day_first(date_format: str) -> bool:
    return date_format.find("%d") < date_format.find("%m")


def _tidy(text: pl.Series) -> pl.Series:
    """Strip the cells, and put a space for the T between an ISO date and its time."""
    return text.str.strip_chars().str.replace(r"(\d)T(\d)", "${1} ${2}")


def day_formats(text: pl.Series) -> list[str]:
    """List the formats that read the most of these cells: two, if day and month could swap."""
    text = _tidy(text).drop_nulls()
    if period := period_format(text):
        return [period]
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
    if first[2].isalpha() and first[1].isdigit():
        return ["%d%B%Y"]
    shape = re.match(r"\d+(.)(\w+).(\d+)", first)
    assert shape is not None
    mark = shape[1]
    year = "%Y" if len(shape[3]) == 4 else "%y"
    if shape[2].isalpha():
        return [mark.join(["%d", "%B", year])]
    orders = [["%d", "%m", year]]
    if mark != ".":  # nobody writes the month first with points
        orders.append(["%m", "%d", year])
    parsed_by_format = {mark.join(order): _parse(text, mark.join(order)) for order in orders}
    fewest_unread = min(values.null_count() for values in parsed_by_format.values())
    return [
        day_format
        for day_format, values in parsed_by_format.items()
        if values.null_count() == fewest_unread
    ]


def parse_dates(name: str, text: pl.Series, formats: list[str]) -> pl.Series:
    """Parse the column `name` as days since 1970, with null where a cell doesn't read.

    If there are two formats, a cell that they read as different days is an error.
    """
    first_year = _split_century(formats[0])[1]
    formats = [_split_century(date_format)[0] for date_format in formats]
    text = text if "T" in formats[0] else _tidy(text)
    if formats[0].endswith("/"):  # a week of pandas, from one date to another
        text = text.str.replace(r"/[-0-9]+$", "/")
    elif "%B" in formats[0]:
        text = text.str.replace(r"(?i)\bSept\b", "Sep")
    times = ("",) if "%H" in formats[0] or "%I" in formats[0] else _TIMES
    first, *others = (_parse(text, day_format, times) for day_format in formats)
    for other in others:
        if (differ := first != other).any():
            raise InputError(
                f"{name} has the date {quoted(text.filter(differ)[0])}, which could have the day "
                f"or the month first. Give --date-format (date_format in Python) as {formats[0]} "
                f"or {formats[1]}."
            )
    if first_year is not None:
        return _from_year(first, first_year)
    if re.search("%[yD]", formats[0]):
        _require_century(name, text, first, formats[0])
    return first


def _require_century(name: str, text: pl.Series, day_numbers: pl.Series, date_format: str) -> None:
    """Refuse a year of two digits that was read as lying too far in the future.

    Years up to 68 are read in this century, so such a date may belong to the last. A date of birth
    may not lie ahead at all.
    """
    days_allowed = 0 if _BIRTH.search(name) else _YEARS_AHEAD * 365
    if (late := day_numbers > (date.today() - date(1970, 1, 1)).days + 1 + days_allowed).any():
        year = from_days(day_numbers.filter(late)).dt.year()[0]
        raise InputError(
            f"{name} has the date {quoted(text.filter(late)[0])}, whose year could be "
            f"{year - 100} or {year}. Give --date-format (date_format in Python) with the "
            f'earliest year that it could hold: "{date_format} from {date.today().year - 99}" for '
            f'dates in the past, or "{date_format} from 2000".'
        )
