"""What moves with the time in a picture along it: calendar terms, and columns made from the time.

A user's own `month` is no other predictor to hold fixed, if the training rows show it to be a
function of the time. Having one row for each time shows nothing, so it must repeat in a cycle, or
be a straight line in the time or its year.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from linbayes.common.arrays import Mask, Vector
from linbayes.core.summaries.months import MonthlyDates
from linbayes.core.summaries.timeline import Timeline, as_points
from linbayes.formula import calendar_parts
from linbayes.formula.design import Design
from linbayes.formula.terms.holiday import Holiday
from linbayes.model.views.sample import Sample, Values
from linbayes.model.views.typical import TypicalRows

_LONGEST_CYCLE = 366  # steps
_LOG_CHANCE = math.log(1e-5)  # of repeating so by luck, allowing for the many cycles that are tried
_MOST_STEPS = 2000  # of a forecast

_Clock: TypeAlias = Callable[[Vector], Vector]
"""A function of the times, such as their month, or their place in a cycle of 12 steps."""
_Rule: TypeAlias = Callable[[Vector], tuple[Values, Mask]]
"""What gives a column's values at some times, and marks the times at which those are known."""


@dataclass(frozen=True)
class Following:
    """A column of times, and the rules of the other columns that follow it."""

    design: Design
    time: str
    step: float
    rules: Mapping[str, _Rule]

    @staticmethod
    def of(design: Design, sample: Sample, time: str) -> Following:
        """Find the columns that are functions of the time in these rows."""
        times, firsts, of_row = np.unique(sample[time], return_index=True, return_inverse=True)
        if len(times) < 3 or np.isnan(times[-1]):
            return Following(design, time, 1.0, {})
        step = Timeline.of(as_points(np.zeros(1, np.intp), times)).step
        is_date = design.kinds[time] == "date"
        rules: dict[str, _Rule] = {}
        for name in design.predictors.keys() & sample.keys() - {time}:
            values = sample[name][firsts]
            if (values[of_row] == sample[name]).all() and (values != values[0]).any():
                rule = _line(times, values, is_date) or _cycle(times, values, step, is_date)
                rules |= {name: rule} if rule else {}
        return Following(design, time, step, rules)

    @property
    def jumps(self) -> bool:
        """Whether the fit may jump from one step to the next, and means nothing between them."""
        parts = (part for node in self.design.factors for part in node.walk())
        cycles = (part for part in parts if part.is_calendar or part.is_season)
        return bool(self.rules) or any(self.time in part.columns() for part in cycles)

    def steps(self, seen: Vector, end: float) -> Vector:
        """Return the last seen time, and those that are whole steps after it, up to the end."""
        counts = np.arange(min((end - seen.max()) / self.step + 1e-9, _MOST_STEPS) // 1 + 1)
        is_monthly = self.design.kinds[self.time] == "date" and self.step >= 28
        if is_monthly and (dates := MonthlyDates.of(seen)):
            days = seen.max() + np.arange(counts[-1] * self.step + 4)
            steps = (dates.evened(days) - dates.evened(days[:1])) / self.step
            return days[np.abs(steps - np.rint(steps)) < 1e-6]
        return np.asarray(seen.max() + counts * self.step)

    def at(self, typical: TypicalRows, times: Vector) -> Sample:
        """Return the time and its followers, at those of the times that the model can answer for.

        So a model of working days is not asked about Sundays.
        """
        columns, known = {self.time: times}, np.ones(len(times), dtype=bool)
        for name, rule in self.rules.items():
            columns[name], is_known = rule(times)
            known &= is_known
        chunk = typical.chunk(columns)
        known &= self.design.knows(chunk)
        for term in (term for term in self.design.factors.values() if isinstance(term, Holiday)):
            known &= term.columns.calendar.covers(term.days(chunk))
        return {name: values[known] for name, values in columns.items()}


def _line(times: Vector, values: Values, is_date: bool) -> _Rule | None:
    """Return the rule of a number that is a straight line in the time, or in the year."""
    if values.dtype == object:
        return None
    clocks: list[_Clock] = [np.positive, *([calendar_parts.year] if is_date else [])]
    for clock in clocks:
        x = clock(times)
        if len(np.unique(x)) < 2:
            continue
        slope = (values[-1] - values[0]) / (x[-1] - x[0])
        rule = partial(_on_line, clock, x[0], values[0], slope)
        # Over two years, any switch at New Year is a line. Only the year itself goes on as one.
        goes_on = len(np.unique(x)) > 2 or values[0] == x[0]
        if goes_on and np.abs(rule(times)[0] - values).max() <= 1e-9 * np.ptp(values):
            return rule
    return None


def _on_line(clock: _Clock, x: float, y: float, slope: float, times: Vector) -> tuple[Values, Mask]:
    return y + slope * (clock(times) - x), np.ones(len(times), dtype=bool)


def _clocks(times: Vector, step: float, is_date: bool) -> Iterator[_Clock]:
    if is_date:
        yield from (calendar_parts.hour, calendar_parts.weekday, calendar_parts.month)
    for length in range(2, min(_LONGEST_CYCLE, round(np.ptp(times) / step)) + 1):
        yield partial(_place_in_cycle, times[0], step, length)


def _place_in_cycle(start: float, step: float, length: int, times: Vector) -> Vector:
    return np.rint((times - start) / step) % length


def _cycle(times: Vector, values: Values, step: float, is_date: bool) -> _Rule | None:
    """Return the rule of a column that repeats with some clock, more than luck would have it."""
    rounded = values if values.dtype == object else np.round(values / np.ptp(values), 9)
    _, codes, counts = np.unique(rounded, return_inverse=True, return_counts=True)
    log_shares = np.log(counts / len(codes))[codes]
    for clock in _clocks(times, step, is_date):
        keys, firsts, places = np.unique(clock(times), return_index=True, return_inverse=True)
        repeats = (codes[firsts][places] == codes).all()
        if repeats and log_shares.sum() - log_shares[firsts].sum() < _LOG_CHANCE:
            return partial(_looked_up, clock, keys, values[firsts])
    return None


def _looked_up(clock: _Clock, keys: Vector, values: Values, times: Vector) -> tuple[Values, Mask]:
    wanted = clock(times)
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return values[places], keys[places] == wanted
