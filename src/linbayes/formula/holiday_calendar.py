"""A country's public holidays as columns, with the prior that shrinks their effects.

The dates come from the package `holidays`, once. A model keeps them, so that its answers don't
change with that package's version.
"""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.errors import InputError, listing, quoted
from linbayes.formula import calendar_parts

if TYPE_CHECKING:
    from holidays import HolidayBase

DAYS_AROUND = 2  # on each side, which reaches the weekend before a Monday
BRIDGE, WORKING_WEEKEND = "Bridge day", "Working weekend day"

_YEARS_BEFORE, _YEARS_AFTER = 10, 30  # that are kept, around those of the rows
_EPOCH = date(1970, 1, 1).toordinal()
_REMARK = re.compile(r" \((?:observed|in lieu|estimated|substitute)[^()]*\)")
_OBSERVED = re.compile(r"\((?:observed|in lieu|substitute day)")
# Prior correlations. They are weak, since one holiday shuts a shop and another fills it.
_BETWEEN_HOLIDAYS, _WITH_OBSERVED_DAY, _BETWEEN_DAYS_AROUND = 0.3, 0.6, 0.3


@dataclass(frozen=True)
class HolidayCalendar:
    """The holidays of one place over some years. Days are counted from 1970-01-01."""

    place: str  # as in "US" or "DE-BY"
    first_year: int
    last_year: int
    holidays: dict[str, tuple[int, ...]]  # by English name
    observed: dict[str, tuple[int, ...]]  # the days off that stand in for them, likewise
    bridges: tuple[int, ...]  # lone working days between a holiday and another day off
    working_weekends: tuple[int, ...]

    def covers(self, days: Vector) -> Mask:
        """Mark the days that lie within its years."""
        first, last = _day(date(self.first_year, 1, 1)), _day(date(self.last_year, 12, 31))
        return (days >= first) & (days < last + 1)


@dataclass(frozen=True)
class HolidayColumns:
    """A column for each named holiday and its observed day, and then for the days around them.

    A row covers `span` days that start at its date or, if that is negative, end at it.
    """

    calendar: HolidayCalendar
    before: int = DAYS_AROUND
    after: int = DAYS_AROUND
    span: int = 1

    @cached_property
    def _days_off(self) -> dict[str, tuple[int, ...]]:
        calendar = self.calendar
        observed = {f"{name} (observed)": days for name, days in calendar.observed.items()}
        working = {WORKING_WEEKEND: calendar.working_weekends} if calendar.working_weekends else {}
        return calendar.holidays | observed | working

    @property
    def _offsets(self) -> list[int]:
        return [offset for offset in range(-self.before, self.after + 1) if offset]

    @cached_property
    def _days_around(self) -> dict[tuple[str, int], list[int]]:
        """The days at each offset from each holiday, but for those that are holidays themselves."""
        holidays = self.calendar.holidays
        taken = set().union(*holidays.values())
        around = {
            (name, offset): [day + offset for day in days if day + offset not in taken]
            for name, days in holidays.items()
            for offset in self._offsets
        }
        if self._offsets:
            # A day that is always a bridge, as the one after Thanksgiving is, has its own column.
            bridges = set(self.calendar.bridges)
            always = (days for days in around.values() if bridges.issuperset(days))
            around[BRIDGE, 0] = sorted(bridges.difference(*always))
        return {key: days for key, days in around.items() if days}

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The columns' names. Christmas Eve is "Christmas Day -1"."""
        around = (f"{name} {offset:+}" if offset else name for name, offset in self._days_around)
        return (*self._days_off, *around)

    @cached_property
    def roots(self) -> tuple[Matrix, Matrix]:
        """Roots of the prior covariances of the holidays' effects, and of the days' around them.

        Each is to be multiplied by a learned scale of its own. Holidays are a little alike, so one
        that the rows lack leans towards the others. Past two days, a variance falls as 1 / days.
        """
        owners = np.array([name.removesuffix(" (observed)") for name in self._days_off], object)
        days_off = np.where(owners[:, None] == owners, _WITH_OBSERVED_DAY, _BETWEEN_HOLIDAYS)
        is_off = owners != WORKING_WEEKEND
        days_off = days_off * np.outer(is_off, is_off)
        offsets = np.array([offset for _, offset in self._days_around], np.intp)
        around = _BETWEEN_DAYS_AROUND * (offsets[:, None] == offsets)
        for correlations in (days_off, around):
            np.fill_diagonal(correlations, 1.0)
        sds = np.maximum(np.abs(offsets) / DAYS_AROUND, 1) ** -0.5
        return np.linalg.cholesky(days_off), sds[:, None] * np.linalg.cholesky(around)

    @cached_property
    def _events(self) -> tuple[Indices, Indices]:
        """Each day that some column marks, in order, and that column."""
        by_column = [*self._days_off.values(), *self._days_around.values()]
        days = np.array([day for days in by_column for day in days], np.intp)
        columns = np.repeat(np.arange(len(by_column)), [len(days) for days in by_column])
        order = np.argsort(days, kind="stable")
        return days[order], columns[order]

    @cached_property
    def most_in_a_row(self) -> int:
        """The most columns that one row can fill."""
        days, _ = self._events
        counts = np.searchsorted(days, days + abs(self.span)) - np.arange(len(days))
        return min(int(counts.max(initial=0)), len(self.names))

    def at(self, days: Vector) -> Matrix:
        """Return how many of each row's days each column marks, as (rows, columns).

        The days must be ones that the calendar `covers`.
        """
        marked, columns = self._events
        starts = calendar_parts.whole_days(days) + min(self.span + 1, 0)
        first, stop = np.searchsorted(marked, [starts, starts + abs(self.span)])
        matrix = np.zeros((len(days), len(self.names)))
        for step in range((stop - first).max(initial=0)):
            rows = np.flatnonzero(first + step < stop)
            matrix[rows, columns[first[rows] + step]] += 1.0
        return matrix


def holiday_calendar(place: str, days: Vector) -> HolidayCalendar:
    """Return the calendar of a country or a part of one, for these days and the years around."""
    first, last = calendar_parts.year(np.array([days.min(), days.max()]))
    return _calendar(place, int(first), int(last))


def _day(moment: date) -> int:
    return moment.toordinal() - _EPOCH


@lru_cache(maxsize=32)
def _calendar(place: str, first: int, last: int) -> HolidayCalendar:
    source = _source(place)
    start = max(first - _YEARS_BEFORE, source.start_year)
    stop = min(last + _YEARS_AFTER, source.end_year) + 1
    years = [year for year in range(start, stop) if _fill(source, year)]
    for year in (first, last):
        if year not in years:
            raise InputError(
                f"The holidays of {place} are not known for {year}. Leave out the rows of such "
                "years, or mark their holidays in a column of your own."
            )
    holidays: dict[str, list[int]] = defaultdict(list)
    observed: dict[str, list[int]] = defaultdict(list)
    for moment in sorted(moment for moment in source if years[0] <= moment.year <= years[-1]):
        for name in source.get_list(moment):
            by_name = observed if _OBSERVED.search(name) else holidays
            by_name[_REMARK.sub("", name)].append(_day(moment))
    if not holidays:
        raise InputError(f"{place} has no public holidays. Leave that term out.")
    working = tuple(sorted(map(_day, source.weekend_workdays)))
    days_off = set().union(*holidays.values(), *observed.values())
    return HolidayCalendar(
        place,
        years[0],
        years[-1],
        {name: tuple(days) for name, days in sorted(holidays.items())},
        {name: tuple(days) for name, days in sorted(observed.items())},
        _bridges(days_off, source.weekend, set(working)),
        working,
    )


def _source(place: str) -> HolidayBase:
    """Return the package's empty calendar of a place, in English whatever the locale."""
    import holidays

    country, _, part = place.strip().partition("-")
    try:
        whole = holidays.country_holidays(country.upper())
    except NotImplementedError:
        raise InputError(
            f"No holidays are known for {quoted(place)}. Give a country's two-letter ISO code, "
            'such as "US" or "GB", or one with a subdivision, such as "DE-BY".'
        ) from None
    parts = {name.upper(): name for name in (*whole.subdivisions, *whole.subdivisions_aliases)}
    if part and part.upper() not in parts:
        known = f"It has {listing(whole.subdivisions)}" if whole.subdivisions else "It has none"
        raise InputError(f"{country.upper()} has no subdivision {quoted(part)}. {known}.")
    language = "en_US" if "en_US" in whole.supported_languages else whole.default_language
    return holidays.country_holidays(
        country.upper(), parts.get(part.upper()), language=language or "en_US"
    )


def _fill(source: HolidayBase, year: int) -> bool:
    """Add a year's holidays, and say whether all are known. A lunar table that ends warns."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        source.get(date(year, 1, 1))
    return not any("available only" in str(warning.message) for warning in caught)


def _bridges(days_off: set[int], weekend: set[int], working: set[int]) -> tuple[int, ...]:
    """Return the working days that lie between a holiday and another day off."""

    def is_off(day: int) -> bool:
        return day in days_off or ((day + 3) % 7 in weekend and day not in working)

    beside = {day + step for day in days_off for step in (-1, 1)}
    return tuple(
        sorted(day for day in beside if not is_off(day) and is_off(day - 1) and is_off(day + 1))
    )
