"""This module finds the dates on which a series stands out year after year, or month after month.

A smooth season can't hold such a spike, and it is no outlier. So each gets a column of its own.
Dates are days since 1970.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import bdtrc

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.summaries.months import first_days, months_of

_SPIKE = 3.5  # robust sds
_MOSTLY = 0.6  # the share of its occasions on which a date must stand out
_BY_CHANCE = 0.05  # that any date would do so, if the spikes fell at random
_LEAST_DAYS = 90
_MOST_DATES = 40
_KEYS_A_WAY = 12 * 40
_DAYS_AROUND, _WEEKS_AROUND = 10, 3  # on each side, whose median is what a row is set against


def _keys(days: Indices, *, weekly: bool) -> Indices:
    """Number the ways in which each day may recur: (ways, days).

    They are as 14 February, the second Sunday of May, the last Monday of May, the 15th of any
    month, and so many days before any month's end.
    """
    months = months_of(days.astype(np.float64))
    since, until = days - first_days(months), first_days(months + 1) - 1 - days
    month, weekday = 40 * (months % 12), days % 7
    ways = [month + since, month + since // 7 * 7 + weekday, month + until // 7 * 7 + weekday]
    ways += [] if weekly else [since, until]
    return np.array(ways, np.intp) + _KEYS_A_WAY * np.arange(len(ways))[:, None]


def _keys_of_rows(days: Indices, span: int) -> Indices:
    """Return the keys of every day that each row covers: (any, rows)."""
    offsets = np.arange(abs(span)) * np.sign(span)
    return np.vstack([_keys(days + offset, weekly=span != 1) for offset in offsets])


def _scores(days: Indices, y: Vector, *, weekly: bool) -> Vector:
    """Return how far each value is from those around it and from its weekday's, in robust sds."""
    reach = _WEEKS_AROUND if weekly else _DAYS_AROUND
    gaps = y - np.median(sliding_window_view(np.pad(y, reach, "reflect"), 2 * reach + 1), axis=1)
    for weekday in np.unique(days % 7):
        gaps[days % 7 == weekday] -= np.median(gaps[days % 7 == weekday])
    spread = np.max(np.quantile(np.abs(gaps), [0.5, 0.8]) / [0.674, 1.282]) or gaps.std()
    return gaps / spread if spread > 1e-9 * np.abs(y).max() else np.zeros(len(y))


def _most_telling(keys: Indices, scores: Vector, is_new: Mask) -> Indices:
    """Return the keys of the rows whose spikes are the least likely to have met by chance."""
    occasions = np.bincount(keys.ravel())
    best, least = np.zeros(0, np.intp), _BY_CHANCE / np.count_nonzero(occasions)
    for signed in scores * is_new, -scores * is_new:
        hits = np.bincount(keys[:, signed > _SPIKE].ravel(), minlength=len(occasions))
        for key in np.flatnonzero((hits > 1) & (hits >= _MOSTLY * occasions)):
            is_on = (keys == key).any(axis=0)
            as_large = np.count_nonzero(signed[~is_on] >= signed[is_on & (signed > _SPIKE)].min())
            chance = bdtrc(hits[key] - 1, occasions[key], (as_large + 0.5) / len(scores))
            if chance < least:
                alike = np.bincount(keys[:, is_on].ravel(), minlength=len(occasions)) == is_on.sum()
                best, least = np.flatnonzero(alike & (occasions == is_on.sum())), chance
    return best


@dataclass(frozen=True)
class RecurringDates:
    """Some dates that recur. A row covers `span` days from its own, or up to it if negative."""

    keys: tuple[int, ...] = ()
    span: int = 1

    @staticmethod
    def of(times: Vector, y: Vector, span: int, favoured: Indices) -> RecurringDates:
        """Find them for rows by the week, the day or less.

        A few years can't always tell the fourth Monday from the last, or which day of a week
        matters. Each that could gets a column, so that the doubt is in the forecast, unless some
        are `favoured` days such as holidays.
        """
        days, day_of = np.unique(np.floor(times + 1e-9).astype(np.intp), return_inverse=True)
        if np.ptp(days) < _LEAST_DAYS:
            return RecurringDates()
        by_day = np.bincount(day_of, np.sqrt(y) if y.min() >= 0 else y) / np.bincount(day_of)
        scores, keys = _scores(days, by_day, weekly=span != 1), _keys_of_rows(days, span)
        known, counts = np.unique(_keys(favoured, weekly=True), return_counts=True)
        yearly = known[counts >= 0.9 * counts.max(initial=0)]
        found, is_new = list[int](), np.ones(len(days), bool)
        while len(found) < _MOST_DATES and len(best := _most_telling(keys, scores, is_new)):
            is_new &= ~(keys == best[0]).any(axis=0)
            if np.isin(best, yearly).any():
                best = best[np.isin(best, yearly)]
            if span != 1:  # where nearly every way fits, and the plainest will do
                best = best[best // _KEYS_A_WAY == best[0] // _KEYS_A_WAY]
            found += best.tolist()
        return RecurringDates(tuple(found), span)

    def at(self, times: Vector) -> Matrix:
        """Return a column for each date, which is 1 in the rows that cover it."""
        if not self.keys or not len(times):
            return np.zeros((len(times), len(self.keys)))
        keys = _keys_of_rows(np.floor(times + 1e-9).astype(np.intp), self.span)
        return np.array([(keys == key).any(axis=0) for key in self.keys], np.float64).T
