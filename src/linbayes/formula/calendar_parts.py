"""The year, month, weekday and hour of dates, which are counted in days from 1970-01-01."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Vector

_MILLISECONDS = 86_400_000  # of a day
_FARTHEST = 1e9  # days, which NumPy's dates still hold


def _milliseconds(days: Vector) -> Vector:
    """Round away the error of a fraction of a day, or 9:00 could fall in the hour before."""
    return np.rint(days * _MILLISECONDS)


def whole_days(days: Vector) -> Vector:
    return _milliseconds(days) // _MILLISECONDS


def _months(days: Vector) -> Vector:
    """Return the whole months since January 1970."""
    dates = np.nan_to_num(whole_days(days)).clip(-_FARTHEST, _FARTHEST).astype(np.int64)
    months = np.asarray(dates).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    return np.where(np.isfinite(days), months, np.nan)


def year(days: Vector) -> Vector:
    return 1970 + _months(days) // 12


def month(days: Vector) -> Vector:
    """Return 1 for January, up to 12 for December."""
    return 1 + _months(days) % 12


def weekday(days: Vector) -> Vector:
    """Return 1 for Monday, up to 7 for Sunday, as ISO 8601 does."""
    return 1 + (whole_days(days) + 3) % 7


def hour(days: Vector) -> Vector:
    return _milliseconds(days) % _MILLISECONDS // (_MILLISECONDS // 24)


class CalendarPart(NamedTuple):
    """A function of a date. If it is a category, its values from `first` on have these labels."""

    value: Callable[[Vector], Vector]
    labels: tuple[str, ...] = ()
    first: int = 1


_MONTHS = "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"

PARTS: Mapping[str, CalendarPart] = {
    "year": CalendarPart(year),
    "month": CalendarPart(month, _MONTHS),
    "weekday": CalendarPart(weekday, ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")),
    "hour": CalendarPart(hour, tuple(map(str, range(24))), first=0),
}
"""Each is under the name that a formula calls it."""
