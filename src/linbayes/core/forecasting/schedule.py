"""This module finds a series' step from its times, and gives the times that come next.

Dates are days since 1970. A position is a number of steps from the first time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.core.summaries.months import MEAN_MONTH, MonthlyDates, first_days, months_of

YEAR, WEEK = 12 * MEAN_MONTH, 7.0

_NEARLY_WHOLE = 0.1  # of a step, which allows for summer time and for rounded fractions of a year
_LEAST_FILL = 0.2  # of a grid that is finer than the median gap
_LOOSE_MONTH = 6  # days, by which the last working day of a month, say, may move
_MILLISECONDS = 86_400_000  # in a day


@dataclass(frozen=True)
class Schedule:
    """The times at which a series is seen."""

    origin: float  # its first time, or with a `month_day` its first month
    step: float  # in the times' unit, or with a `month_day` in months
    dated: bool
    on_grid: bool = True  # whether every time is a whole number of steps from the first
    month_day: float | None = None  # days from the start of a month, where the step is in months
    roll: Literal["forward", "backward"] | None = (
        None  # from a weekend, where the step is in months
    )
    is_whole: bool = False  # whether times that are off any grid are whole numbers all the same
    cycle: int = 1
    skipped: tuple[int, ...] = ()  # the places in the cycle that have no rows, such as weekends

    @staticmethod
    def of(times: Vector, *, dated: bool) -> Schedule:
        """Find it from at least two times, which are distinct and in order."""
        gaps = np.sort(np.diff(times))
        usual = gaps[(len(gaps) - 1) // 2]
        if dated and gaps[0] > 21 and (monthly := _monthly(times)) is not None:
            return monthly
        for rough in (usual, gaps[0], *([1.0] if dated and usual > 1 else [])):
            if (step := _exact_step(times, rough, dated=dated)) is not None:
                is_filled = len(times) > _LEAST_FILL * (times[-1] - times[0]) / step
                schedule = Schedule(float(times[0]), step, dated)._with_skips(times)
                if rough == usual or schedule.skipped or (is_filled and usual < 4 * step):
                    return schedule
        step = float(gaps[np.abs(gaps / usual - 1) < 0.5].mean())
        return Schedule(float(times[0]), step, dated, on_grid=False, is_whole=not (times % 1).any())

    @property
    def days(self) -> float:
        """The length of a step of dates."""
        return self.step if self.month_day is None else self.step * MEAN_MONTH

    def steps_in(self, days: float) -> float:
        """Return the steps in so many days, as a whole number if it is one but for rounding."""
        steps = days / self.days
        return float(round(steps)) if math.isclose(steps, round(steps)) else steps

    def positions(self, times: Vector) -> Vector:
        """Return the position of each time. On a grid, one that is nearly whole is rounded."""
        if self.month_day is not None:
            return (months_of(times) - self.origin) / self.step
        positions = (times - self.origin) / self.step
        whole = np.rint(positions)
        return np.where(
            self.on_grid & (np.abs(positions - whole) < _NEARLY_WHOLE), whole, positions
        )

    def times(self, positions: Vector) -> Vector:
        times = self.origin + self.step * positions
        if self.month_day is None:
            return np.rint(times) if self.is_whole else times
        days = MonthlyDates(self.month_day).days_in(times.astype(np.intp))
        if self.roll is None:
            return days
        return np.busday_offset(_dates(days), 0, self.roll).astype(np.float64) + days % 1

    def latest(self, time: float) -> float:
        """Return the last position that is no later than a time."""
        position = self.positions(np.array([time]))[0]
        return float(np.floor(position) if self.on_grid else position)

    def after(self, last: float, ahead: int) -> Vector:
        """Return the next positions after the last one, without those that it skips."""
        cycles = math.ceil(ahead / (self.cycle - len(self.skipped)))
        positions = last + np.arange(1.0, cycles * self.cycle + 1)
        return positions[~np.isin(positions % self.cycle, self.skipped)][:ahead]

    def n_missing(self, positions: Vector) -> int:
        """Count the times of its grid that have no row, between the first position and the last."""
        if not self.on_grid:
            return 0
        chances = _chances(positions, self.cycle)
        seen = np.count_nonzero(~np.isin(positions % self.cycle, self.skipped))
        return int(np.delete(chances, self.skipped).sum() - seen)

    def _with_skips(self, times: Vector) -> Schedule:
        """Find the hours of the day or the days of the week that are not, or hardly ever, seen."""
        positions = self.positions(times)
        for days in (WEEK, 1.0) if self.dated else ():
            cycle = self.steps_in(days)
            if cycle % 1 or not 1 < cycle <= positions[-1] + 1:
                continue
            seen = np.bincount((positions % cycle).astype(np.intp), minlength=int(cycle))
            chances = _chances(positions, int(cycle))
            is_skipped = seen <= chances / 10
            if is_skipped.any() and not is_skipped.all():
                missed = 1 - seen[~is_skipped].sum() / chances[~is_skipped].sum()
                fewest = chances[is_skipped].min()
                # Two days in a row, such as a weekend, are no accident even the first time.
                if fewest * is_skipped.sum() > 1 and missed**fewest < 0.01:
                    return replace(self, cycle=int(cycle), skipped=_places(is_skipped))
        return self


def _dates(days: Vector) -> NDArray[np.datetime64]:
    return np.floor(days).astype(np.int64).astype("datetime64[D]")


def _places(mask: Mask) -> tuple[int, ...]:
    return tuple(np.flatnonzero(mask).tolist())


def _chances(positions: Vector, cycle: int) -> Indices:
    """Count how often each place in a cycle comes, from the first position to the last."""
    places = np.arange(cycle)
    return ((positions[-1] - places) // cycle - (positions[0] - 1 - places) // cycle).astype(
        np.intp
    )


def _exact_step(times: Vector, rough: float, *, dated: bool) -> float | None:
    """Return the step of about this size on whose grid all the times lie, if there is one."""
    counts = np.rint(np.diff(times) / rough)
    step = float((times[-1] - times[0]) / counts.sum()) if counts.all() else 0.0
    if dated:  # summer time moves a daily series by an hour, and its step stays a day
        is_in_days = step > 0.9 and abs(step - round(step)) < 1 / 24
        step = float(round(step)) if is_in_days else round(step * _MILLISECONDS) / _MILLISECONDS
    if not step:
        return None
    misses = (times[1:] - times[0]) / step - counts.cumsum()
    return step if np.abs(misses).max() < _NEARLY_WHOLE else None


def _monthly(days: Vector) -> Schedule | None:
    """Return the schedule of dates that fall at about one moment of their months, if they do."""
    months = months_of(days)
    gaps, offsets = np.diff(months), days - first_days(months)
    to_end = (first_days(months + 1) - days).max()
    if not gaps.all():
        return None
    schedule = Schedule(float(months[0]), float(np.gcd.reduce(gaps)), dated=True)
    if (dates := MonthlyDates.of(days)) is not None:
        return replace(schedule, month_day=30 + dates.offset % 1 if to_end <= 1 else dates.offset)
    if not np.ptp(np.diff(days)) or np.ptp(offsets) > _LOOSE_MONTH:  # as every four weeks would be
        return None
    usual = float(np.sort(offsets)[len(days) // 2])
    is_at_end = to_end <= _LOOSE_MONTH
    schedule = replace(schedule, month_day=30 + usual % 1 if is_at_end else usual)
    if not np.is_busday(_dates(days)).all():
        return schedule
    return replace(schedule, roll="backward" if is_at_end or offsets.min() < usual else "forward")
