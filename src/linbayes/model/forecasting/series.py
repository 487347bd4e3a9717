"""One series, checked and laid out: its schedule, and its columns at past and later times."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.forecasting import regression
from linbayes.core.forecasting.fitting import SeriesFit
from linbayes.core.forecasting.local_schedule import schedule_of
from linbayes.core.forecasting.mistyped import mistyped_values, stray_times
from linbayes.core.forecasting.recurring import RecurringDates
from linbayes.core.forecasting.rows import Rows
from linbayes.core.forecasting.schedule import WEEK, Schedule
from linbayes.core.forecasting.seasons import closed_places
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula import calendar_parts, evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.holiday_calendar import (
    DAYS_AROUND,
    HolidayCalendar,
    HolidayColumns,
    holiday_calendar,
)
from linbayes.formula.nulls import Nullable
from linbayes.model.forecasting.closures import Closure, closures_of
from linbayes.model.forecasting.histories import History, Question

LEAST_ROWS = 3
_LARGEST = 1e150  # whose square is finite
_SAME_TIME = 1e-6  # of a step
_FRIDAY = 5


class Regressor(NamedTuple):
    """How one regressor becomes columns: a number is standardised, and each level has its own."""

    node: Node
    levels: tuple[str, ...] | None
    centres: Vector
    spread: float  # which is 0 if it never changed


class Ahead(NamedTuple):
    """The later times of a series, as its outlook needs them."""

    steps: Vector
    x: Matrix
    is_open: Mask


@dataclass(frozen=True)
class Series:
    """A history that can be fitted. An `InputError` from it is about this series alone."""

    question: Question
    history: History
    calendar: HolidayCalendar | None

    @staticmethod
    def of(question: Question, history: History) -> Series:
        history = history[np.isfinite(history.times)]
        strays = stray_times(
            np.unique(history.times[~np.isnan(history.y)]), dated=question.clock.dated
        )
        history = history[~np.isin(history.times, strays)]
        series = Series(question, history, None)
        if (n := int(series.is_known.sum())) < LEAST_ROWS:
            raise InputError(
                f"it has {counted(n, 'complete row')}, and a forecast needs {LEAST_ROWS} or more."
            )
        times, y = series.known.times, series.known.y
        if (is_repeat := np.diff(times) == 0).any():
            raise InputError(
                f"it has two rows at {question.clock.text(times[is_repeat.argmax()])}. Add up the "
                "rows of each time, or name in by the column that tells them apart."
            )
        if (is_vast := np.abs(y) > _LARGEST).any():
            raise InputError(
                f"{question.response} is {y[is_vast][0]:g} at "
                f"{question.clock.text(times[is_vast][0])}. Correct it, or leave the cell empty."
            )
        if (n := int(series._may_be_open.sum())) < LEAST_ROWS:
            raise InputError(
                f"it is open in {counted(n, 'row')}, and a forecast needs {LEAST_ROWS} or more."
            )
        if question.holidays is None:
            return series
        if series.schedule.days > WEEK or 1 < series.schedule.days < WEEK:
            raise InputError(
                "holidays needs rows by the week, the day or less. Leave it out, as the season of "
                "longer steps holds the holidays."
            )
        return Series(question, history, holiday_calendar(question.holidays, times))

    def __getstate__(self) -> dict[str, object]:
        """Leave out what is cached, which a worker can make more quickly than receive."""
        return {"question": self.question, "history": self.history, "calendar": self.calendar}

    def _has_regressors(self, rows: Chunk) -> Mask:
        nodes = self.question.regressors
        return Nullable.of(nodes).complete(rows, (name for n in nodes for name in n.columns()))

    @cached_property
    def is_known(self) -> Mask:
        """Which rows of its history have the response and every regressor."""
        return ~np.isnan(self.history.y) & self._has_regressors(self.history.others)

    @cached_property
    def known(self) -> History:
        return self.history[self.is_known]

    @cached_property
    def schedule(self) -> Schedule:
        """Its schedule, which a row's time says something of even if its response is missing."""
        times = np.unique(self.history.times)
        first, last = self.known.times[0], self.history.times[~np.isnan(self.history.y)][-1]
        clock = self.question.clock
        return schedule_of(
            times[(first <= times) & (times <= last)], clock.offsets, dated=clock.dated
        )

    @cached_property
    def steps(self) -> Vector:
        """The position of each known row."""
        return self.schedule.positions(self.known.times)

    @property
    def end(self) -> float:
        """The last time that has a response."""
        return float(self.history.times[~np.isnan(self.history.y)][-1])

    @cached_property
    def closures(self) -> list[Closure]:
        return list(closures_of(self.question, self.history)) if self.question.regressors else []

    def _is_shut(self, rows: Chunk) -> Mask:
        """Mark the rows that a regressor closes."""
        is_shut = np.zeros(len(rows), bool)
        for closure in self.closures:
            is_shut |= closure.holds(self.question, rows)
        return is_shut

    @cached_property
    def _may_be_open(self) -> Mask:
        """Which known rows no regressor closes, without the second pass of a repeated hour."""
        is_again = self.schedule.on_grid & (self.steps % 1 > 0)
        return ~self._is_shut(self.known.others) & ~is_again

    @cached_property
    def closed(self) -> tuple[int, tuple[int, ...]]:
        rows = self._may_be_open
        return closed_places(self.schedule, self.steps[rows], self.known.y[rows])

    def is_open(self, steps: Vector) -> Mask:
        cycle, places = self.closed
        return ~np.isin(np.floor(steps) % cycle, places)

    @cached_property
    def open_rows(self) -> History:
        """The known rows, without those at which it is always closed."""
        return self.known[self._may_be_open & self.is_open(self.steps)]

    @cached_property
    def mistyped(self) -> dict[str, Mask]:
        """By regressor, which of the open rows have a value that is taken for a typing error."""
        rows, kinds = self.open_rows, self.question.kinds
        nodes = [n for n in self.question.regressors if not evaluate.is_categorical(n, kinds)]
        if not nodes:
            return {}
        x = np.hstack([self._raw(node, None, rows.others) for node in nodes])
        marks = zip(nodes, mistyped_values(x, rows.y).T, strict=True)
        return {node.name: is_mistyped for node, is_mistyped in marks if is_mistyped.any()}

    @cached_property
    def fitted_rows(self) -> History:
        if not self.mistyped:
            return self.open_rows
        return self.open_rows[~np.any(list(self.mistyped.values()), axis=0)]

    @cached_property
    def regressors(self) -> list[Regressor]:
        rows, regressors = self.fitted_rows.others, []
        for node in self.question.regressors:
            if evaluate.is_categorical(node, self.question.kinds):
                levels = sorted(evaluate.categories(node, rows, {}, self.question.kinds).present())
                shares = self._raw(node, tuple(levels), rows).mean(axis=0)
                regressors.append(Regressor(node, tuple(levels), shares, float(len(levels) > 1)))
            else:
                values = self._raw(node, None, rows)
                spread = float(values.std()) if np.ptp(values) else 0.0
                regressors.append(Regressor(node, None, values.mean(axis=0), spread))
        return regressors

    def _raw(self, node: Node, levels: tuple[str, ...] | None, rows: Chunk) -> Matrix:
        if levels is None:
            values = evaluate.numbers(node, rows, {})
            evaluate.require_finite(node, values, rows)
            return values[:, None]
        found = evaluate.categories(node, rows, {}, self.question.kinds)
        if unseen := sorted(found.present() - set(levels)):
            raise InputError(
                f"{node.name} has a level {quoted(unseen[0])} that its past never had, so the "
                f"effect is unknown. It knows {listing(levels)}."
            )
        return 1.0 * (np.array(found.labels, object)[found.codes, None] == np.array(levels, object))

    @cached_property
    def holiday_columns(self) -> HolidayColumns | None:
        if self.calendar is None:
            return None
        if self.schedule.days <= 1:
            return HolidayColumns(self.calendar)
        return HolidayColumns(self.calendar, before=0, after=0, span=self._span)

    @property
    def _span(self) -> int:
        """The days that a row covers. A week ends on its date if that is a Friday to a Sunday."""
        if self.schedule.days <= 1:
            return 1
        last = self.question.clock.for_calendar(self.known.times[-1:])
        return -7 if calendar_parts.weekday(last)[0] >= _FRIDAY else 7

    @cached_property
    def recurring(self) -> RecurringDates:
        """The dates on which it stands out again and again."""
        if not self.schedule.dated or (self.schedule.days > 1 and self.schedule.days != WEEK):
            return RecurringDates()
        rows, named = self.fitted_rows, self.calendar.holidays if self.calendar else {}
        holidays = np.array([day for days in named.values() for day in days], np.intp)
        near = np.unique(holidays[:, None] + np.arange(-DAYS_AROUND, DAYS_AROUND + 1))
        return RecurringDates.of(
            self.question.clock.for_calendar(rows.times), rows.y, self._span, near
        )

    @cached_property
    def kinds(self) -> Indices:
        """The kind of each of its columns."""
        n = sum(len(regressor.centres) for regressor in self.regressors if regressor.spread)
        roots = self.holiday_columns.roots if self.holiday_columns else ((), ())
        kinds = [
            regression.REGRESSOR,
            regression.HOLIDAY,
            regression.NEAR_HOLIDAY,
            regression.RECURRING,
        ]
        return np.repeat(kinds, [n, *map(len, roots), len(self.recurring.keys)])

    def columns(self, times: Vector, rows: Chunk) -> Matrix:
        """Return the columns of the regressors, holidays and recurring dates at these times."""
        parts = [np.zeros((len(times), 0))]
        for node, levels, centres, spread in self.regressors:
            centred = self._raw(node, levels, rows) - centres
            if spread:
                parts.append(centred / spread)
            elif (np.abs(centred) > 1e-12 * np.abs(centres)).any():
                raise InputError(
                    f"{node.name} never changed in its past, so the effect of a change is unknown. "
                    "Keep it as it was, or leave it out."
                )
        days = self.question.clock.for_calendar(times)
        if (holidays := self.holiday_columns) is not None:
            if not holidays.calendar.covers(days).all():
                year = holidays.calendar.last_year
                raise InputError(f"its holidays are known up to {year}. Look less far ahead.")
            parts.append(holidays.at(days) @ block_diag(*holidays.roots))
        return np.hstack([*parts, self.recurring.at(days)])

    def rows(self) -> Rows:
        """Return the rows to fit. They aren't kept, since the holidays' columns are many."""
        rows = self.fitted_rows
        x = self.columns(rows.times, rows.others)
        return Rows(self.schedule.positions(rows.times), rows.y, x, self.kinds)

    def places_in(self, history: History, steps: Vector) -> Indices:
        """Return the row of a history at each of these positions, or -1 where it has none."""
        dated = np.flatnonzero(np.isfinite(history.times))
        positions = self.schedule.positions(history.times[dated])
        reach = _SAME_TIME if self.schedule.on_grid else 0.5
        first, stop = np.searchsorted(positions, [steps - reach, steps + reach])
        if self.schedule.on_grid and (is_repeat := stop - first > 1).any():
            time = self.question.clock.text(self.schedule.times(steps[is_repeat])[0])
            raise InputError(f"it has two rows at {time}. Keep one.")
        return np.where(stop > first, np.append(dated, -1)[first], -1)

    def later_steps(self, ahead: int, after: float | None = None) -> Vector:
        """Return the next positions after a time, which by default is its own end."""
        return self.schedule.after(
            self.schedule.latest(self.end if after is None else after), ahead
        )

    def ahead(self, steps: Vector, later: History | None) -> Ahead:
        """Lay out later positions. Their regressors come from `later`, or from its own rows."""
        times, is_open = self.schedule.times(steps), self.is_open(steps)
        history = self.history if later is None else later
        places = np.zeros(len(steps), np.intp)
        if self.question.regressors:
            places = self.places_in(history, steps)
            is_open &= ~np.append(self._is_shut(history.others), False)[places]
            is_lacking = ~np.append(self._has_regressors(history.others), False)[places] & is_open
            if is_lacking.any():
                names = listing((node.name for node in self.question.regressors), last="or")
                raise InputError(
                    f"it has no future value of {names} at "
                    f"{self.question.clock.text(times[is_lacking][0])}. Give a row for each time "
                    f"ahead, with the regressors filled in and {self.question.response} empty."
                )
        x = np.zeros((len(steps), len(self.kinds)))
        x[is_open] = self.columns(times[is_open], history.others.take(places[is_open]))
        return Ahead(steps, x, is_open)


@dataclass(frozen=True)
class FittedSeries:
    series: Series
    fit: SeriesFit

    @property
    def is_constant(self) -> bool:
        """Whether it is of amounts that never change, but for outliers and closed times."""
        y = self.series.fitted_rows.y
        return not self.fit.structure.counts and not np.ptp(y[self.fit.kept(len(y))])

    @property
    def shift_times(self) -> Vector:
        """The first time at each new level."""
        of_sizes = np.zeros(0) if self.fit.sizes is None else self.fit.sizes.shifts
        return self.series.schedule.times(np.union1d(self.fit.shifts, of_sizes))

    @property
    def naive_period(self) -> int:
        """The steps in its shortest season, or 1 if it has none."""
        return round(min((season.period for season in self.fit.structure.seasons), default=1))

    def naive(self, steps: Vector) -> Vector:
        """Return the latest value at the same place in that season or, failing that, the latest."""
        period, y = self.naive_period, self.series.known.y
        latest = np.full(period, -1)
        np.maximum.at(
            latest, np.rint(self.series.steps).astype(np.intp) % period, np.arange(len(y))
        )
        return y[latest[np.rint(steps).astype(np.intp) % period]]

    @property
    def naive_error(self) -> float:
        """The mean absolute error of that forecast within its rows, which is the unit of MASE."""
        steps, y = np.rint(self.series.steps), self.series.known.y
        earlier = np.searchsorted(steps, steps - self.naive_period)
        errors = np.abs(y - y[earlier])[steps[earlier] == steps - self.naive_period]
        return float(errors.mean()) if errors.any() else np.nan
