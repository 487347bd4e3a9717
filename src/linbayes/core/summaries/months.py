"""This module recognises monthly dates, and puts them on a clock whose months are equally long.

Dates are counted in days since 1970, and months since January 1970.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Indices, Vector

MEAN_MONTH = 365.2425 / 12  # days, in the Gregorian calendar
_FARTHEST = 1e9  # days from 1970, beyond which a number is no date


def months_of(days: Vector) -> Indices:
    """Return the month that each date falls in."""
    whole_days = np.floor(np.clip(days, -_FARTHEST, _FARTHEST)).astype(np.int64)
    return whole_days.astype("datetime64[D]").astype("datetime64[M]").astype(np.intp)


def first_days(months: Indices) -> Vector:
    """Return the date on which each month starts."""
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.float64)


@dataclass(frozen=True)
class MonthlyDates:
    """A schedule with one moment in each month. A month too short for it has it on its last day."""

    offset: float  # in days, from the start of the month

    @staticmethod
    def of(days: Vector) -> MonthlyDates | None:
        """Find the moment that all these days since 1970 fall on, if there is one."""
        months = months_of(days)
        dates = MonthlyDates(float((days - first_days(months)).max()))
        on_time = np.abs(dates.days_in(months) - days) < 1e-6
        return dates if dates.offset < 31 and on_time.all() else None

    def days_in(self, months: Indices) -> Vector:
        """Return the date of the scheduled moment in each of these months."""
        last = first_days(months + 1) - 1 + self.offset % 1
        return np.minimum(first_days(months) + self.offset, last)

    def evened(self, days: Vector) -> Vector:
        """Convert days to a clock on which these moments are a mean month apart."""
        months = months_of(days)
        months = months - (days < self.days_in(months))
        start, end = self.days_in(months), self.days_in(months + 1)
        return (months + (days - start) / (end - start)) * MEAN_MONTH
