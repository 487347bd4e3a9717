"""This module finds the format of months, quarters, weeks, and dates written in digits alone.

A period stands for its first day. Formats are those of strptime, with %q for the quarter.
"""

from __future__ import annotations

import re
from typing import cast

import polars as pl

_YEAR, _MONTH = r"(?P<Y>(?:1[6-9]|2[01])\d\d)", r"(?P<m>0?[1-9]|1[0-2])"
_NAME = (
    r"(?P<B>(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?))"
)
_NAME_AND_TWO_DIGITS = rf"{_NAME}[-/ ]?(?P<y>\d\d)"
# Each group is named for its directive. Most cells must fit one of these, so that a stray is named.
_LETTERED = (
    rf"{_YEAR}[-/ :.]?[Qq](?P<q>[1-4])",
    rf"[Qq](?P<q>[1-4])[-/ ]?{_YEAR}",
    rf"{_YEAR}-?[Mm]{_MONTH}",
    rf"{_YEAR}年{_MONTH}月",
    r"(?P<G>(?:19|20)\d\d)[- ]?W(?P<V>[0-5]?\d)(?:-(?P<u>[1-7]))?",
    rf"{_NAME}[-/ ]?{_YEAR}",
    rf"{_YEAR}[-/ ]{_NAME}",
    _NAME_AND_TWO_DIGITS,
    rf"{_YEAR}-(?P<m>\d\d)-(?P<d>\d\d)/(?P<until>\d{{4}}-\d\d-\d\d)",
)
# Every cell must fit these, since 2011-12 may be a season and 12/2019 a case number.
_NUMERIC = (rf"{_YEAR}[-/](?P<m>0[1-9]|1[0-2])", rf"{_MONTH}[-/]{_YEAR}")
_ANY_PERIOD = re.compile(re.sub(r"\?P<\w+>", "?:", "|".join(_LETTERED + _NUMERIC)))
_MONTH_NUMBERS = {
    name: number
    for number, name in enumerate(re.findall("...", "JANFEBMARAPRMAYJUNJULAUGSEPOCTNOVDEC"), 1)
}
_DOTTED = r"^(0[1-9]|1[0-2])\.(19|20)\d\d$"

# What a column's name may end in. "time" and "period" could mean any unit, or an amount.
_UNITS = {
    "week": r"(year|yr|iso|epi)?(week|wk)|(kalender)?woche|yyyyww|\w*周",
    "quarter": r"(year|yr)?(quarter|qtr)|quartal|\w*(季|季度)",
    "month": r"(year|yr)?(month|mon|mth)|ym|yyyymm|monat|mois|mes|\w*(月|月份)",
    "day": r"(birth|start|end|order)?date|day|dob|ymd|yyyymmdd|datum|fecha|\w*(日|日期)",
}
_MONTH_DIGITS = r"^(19|20)\d\d(0[1-9]|1[0-2])"
# A format, what it looks like, and the units that the column's name may give.
_DIGITS = (
    ("%Y%m%d", _MONTH_DIGITS + r"(0[1-9]|[12]\d|3[01])$", tuple(_UNITS)),
    ("%G%V", r"^(19|20)\d\d(0[1-9]|[1-4]\d|5[0-3])$", ("week",)),
    ("%Y0%q", r"^(19|20)\d\d0[1-4]$", ("quarter",)),
    ("%Y%m", _MONTH_DIGITS + "$", ("month", "day")),
)


def named_unit(name: str) -> str | None:
    """Return the unit of time that a name such as order_month or date_of_sale stands for."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    if not words or {"per", "by", "to", "last", "this"} & set(words):  # as in sales_per_month
        return None
    head = words[0] if words[1:2] == ["of"] or words[0] == "date" else words[-1]
    return next((unit for unit, pattern in _UNITS.items() if re.fullmatch(pattern, head)), None)


def period_format(text: pl.Series, unit: str | None = None) -> str | None:
    """Return the format of filled cells such as 2005Q1, 2020-W01, Jan-19 or 01/2019."""
    first_cells = [cell for cell in text.head(20).to_list() if _ANY_PERIOD.fullmatch(cell)]
    for pattern in (*_LETTERED, *_NUMERIC):
        shape = next(filter(None, (re.fullmatch(pattern, cell) for cell in first_cells)), None)
        if shape is None:
            continue
        fits = text.str.contains(f"^{pattern}$")
        if not (fits.all() if pattern in _NUMERIC else 2 * fits.sum() > len(text)):
            continue
        if (
            pattern == _NAME_AND_TWO_DIGITS
            and unit != "month"
            and not _run_by_month(text.filter(fits))
        ):
            return None
        if pattern in _NUMERIC and unit == "week":  # which has several numberings
            return None
        # One cell becomes the format, as each of its parts is replaced by its directive.
        date_format = shape[0]
        for name, cell in reversed(shape.groupdict().items()):
            if cell is not None:
                directive = "" if name == "until" else f"%{name}"
                start, end = shape.span(name)
                date_format = date_format[:start] + directive + date_format[end:]
        if pattern == _NUMERIC[0] and unit == "quarter":
            return date_format.replace("%m", "0%q")
        return date_format
    return None


def _run_by_month(text: pl.Series) -> bool:
    """Say whether cells such as Jan-19 step by months or quarters, as days and codes don't."""
    cells = text.unique()
    years = cells.str.slice(-2).cast(pl.Int64)
    if years.is_between(1, 31).all() and (years <= 7).any() and (years >= 28).any():
        return False  # they run through a month's days
    months = cells.str.slice(0, 3).str.to_uppercase().replace_strict(_MONTH_NUMBERS)
    steps = (12 * years + months).unique().sort().diff().drop_nulls()
    return len(steps) > 1 and 2 * steps.is_in([1, 3]).sum() > len(steps)


def could_be_dates(values: pl.Series) -> bool:
    """Say whether every value looks like 202312, 20231201 or Jan-19. Then so does any subset."""
    if values.is_empty():
        return False
    # The first value settles most columns, so the gaps go only if it is one of them.
    if (first := values[0]) is None or first != first:
        values = _without_gaps(values)
    pattern = rf"{_MONTH_DIGITS}(0[1-9]|[12]\d|3[01])?(\.0*)?$|^{_NAME_AND_TWO_DIGITS}$"
    if values.is_empty() or not re.match(pattern, str(values[0])):
        return False
    return _without_gaps(values).unique().cast(pl.String).str.contains(pattern).all()


def _without_gaps(values: pl.Series) -> pl.Series:
    return (values.drop_nans() if values.dtype.is_float() else values).drop_nulls()


def overlooked_format(cells: pl.Series) -> str | None:
    """Return the format of a whole column's distinct cells, if they may be dates and it matters."""
    if len(cells) < 3 or not could_be_dates(cells):
        return None
    if not cells.str.contains(r"^\d").all():
        return period_format(cells)
    if cells.str.head(-2).n_unique() == 1:  # within one year or month, the gaps are true
        return None
    return "%Y%m" if len(cells[0]) == 6 else "%Y%m%d"


def dotted_months(text: pl.Series) -> str | None:
    """Return the format of months such as 01.2019, whose leading zero no number has."""
    if not re.match(_DOTTED, text[0] or ""):
        return None
    return "%m.%Y" if text.str.contains(_DOTTED).all() and text.str.starts_with("0").any() else None


def digits_format(name: str, values: pl.Series) -> str | None:
    """Return the format of dates such as 202312 or 20231201, whose gaps as numbers are false."""
    if (unit := named_unit(name)) is None:
        return None
    if values.dtype != pl.String and not cast(float, values.max() or 0) >= 190_001:
        return None
    values = values.drop_nulls() if values.null_count() else values
    if not any(re.match(r"(19|20)\d{4}(\d\d)?(\.0)?$", str(x)) for x in values.head(10).to_list()):
        return None
    numbers = values.cast(pl.Float64, strict=False).drop_nans().drop_nulls()
    text = numbers.cast(pl.String).str.strip_suffix(".0")
    for date_format, pattern, units in _DIGITS:
        # A stray such as 99999999 is then an error that names its row.
        dates = text.filter(text.str.contains(pattern))
        if unit in units and len(dates) > 0.9 * len(text):
            return date_format
    return None


def from_ordinals(ordinals: pl.Series, frequency: str) -> pl.Series:
    """Spell periods as pandas does, from its count since 1970. Years become plain numbers."""
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit in ("Y", "A"):
        return ordinals + 1970
    if unit == "Q" and anchor not in ("", "DEC"):  # a fiscal year is named for its end
        return from_ordinals(3 * ordinals + _MONTH_NUMBERS[anchor] - 12, "M") + "-01"
    if unit == "Q":
        return (ordinals // 4 + 1970).cast(pl.String) + "Q" + (ordinals % 4 + 1).cast(pl.String)
    if unit == "M":
        months = (ordinals % 12 + 1).cast(pl.String).str.zfill(2)
        return (ordinals // 12 + 1970).cast(pl.String) + "-" + months
    if unit == "W":
        # Week 1 is the one that ends on the first anchor day from Sunday, 4 January 1970.
        ends = 7 * ordinals - 4 + "SUNMONTUEWEDTHUFRISAT".index(anchor or "SUN") // 3
        return _as_text(ends - 6) + "/" + _as_text(ends)
    if unit == "B":  # business days, of which the first is a Thursday
        return _as_text((ordinals + 3) // 5 * 7 + (ordinals + 3) % 5 - 3)
    if unit == "D":
        return _as_text(ordinals)
    if unit in ("h", "H", "min", "T"):
        minutes = ordinals * (60 if unit in "hH" else 1)
        return (minutes * 60_000).cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%d %H:%M")
    nanoseconds = {"s": 10**9, "ms": 10**6, "l": 10**6, "us": 1000, "u": 1000}.get(unit.lower(), 1)
    return (ordinals * nanoseconds).cast(pl.Datetime("ns"))


def _as_text(days: pl.Series) -> pl.Series:
    """Spell days since 1970 as ISO dates."""
    return days.cast(pl.Int32).cast(pl.Date).cast(pl.String)
