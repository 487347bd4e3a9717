"""`holiday(date, "US")` has an effect for each public holiday, and for the days around it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.summaries.layout import SmoothColumns
from linbayes.errors import InputError
from linbayes.formula import calendar_parts, evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.holiday_calendar import DAYS_AROUND, HolidayColumns
from linbayes.formula.terms.term import Entries, Term, whole

ORDINARY = "ordinary day"
_MOST_DAYS = 31  # of a row's span, and on each side of a holiday


class Holiday(Term):
    """Holidays are columns that are shrunk by two learned scales: theirs, and the days' around."""

    arguments = ("country", "before", "after", "span")
    basis = indexed = True

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(options.get("country"), str):
            raise InputError('holiday() needs a country in quotes, as in holiday(date, "US").')
        span = options.get("span", 1)
        whole(span, "span, the days that a row covers,", _MOST_DAYS, -_MOST_DAYS)
        if not span:
            raise InputError("span, the days that a row covers, can't be 0.")
        # The days around a holiday mostly lie in the same week as it does.
        options = dict.fromkeys(("before", "after"), DAYS_AROUND if abs(span) == 1 else 0) | options
        for side in "before", "after":
            whole(options[side], f"{side}, a number of days,", _MOST_DAYS, 0)
        return options

    def range_checked_columns(self) -> list[str]:
        return []

    def argument(self) -> None:
        return None

    @property
    def date(self) -> Node:
        return self.node.children[0]

    def measured(self) -> list[Node]:
        return [self.date, *super().measured()]

    @cached_property
    def columns(self) -> HolidayColumns:
        options = self.node.options
        calendar = self.learned.calendars[self.node.text]
        return HolidayColumns(calendar, options["before"], options["after"], options.get("span", 1))

    @property
    def width(self) -> int:
        return len(self.columns.names)

    @property
    def filled(self) -> int:
        return max(self.columns.most_in_a_row, 1)

    def names(self) -> list[str]:
        return [f"{self.node.name}[{name}]" for name in self.columns.names]

    def smooths(self, start: int) -> list[SmoothColumns]:
        priors = []
        names = self.node.name, f"{self.node.name}[around]"
        for name, root in zip(names, self.columns.roots, strict=True):
            if len(root):
                columns = range(start, start + len(root))
                priors.append(SmoothColumns(name, columns, root, (name,), (), kind="holidays"))
            start += len(root)
        return priors

    def days(self, chunk: Chunk) -> Vector:
        """Return each row's day, counted from 1970."""
        return calendar_parts.whole_days(evaluate.numbers(self.date, chunk, self.learned.extents))

    def _distinct_rows(self, chunk: Chunk) -> tuple[Matrix, Indices]:
        """Return the columns on each distinct day, and each row's place among those days."""
        if (chosen := chunk.columns.get(evaluate.shifted_name(self.node))) is not None:
            return np.eye(self.width + 1)[:, 1:], np.asarray(chosen).astype(np.intp)
        days, calendar = self.days(chunk), self.columns.calendar
        if not (known := calendar.covers(days)).all():
            raise InputError(
                f"{self.node.name} has the holidays of {calendar.first_year} to "
                f"{calendar.last_year}, and {self.date.name} is outside them in "
                f"{chunk.row(known.argmin())}. Correct the date, or refit on rows nearer to it."
            )
        distinct, places = np.unique(days, return_inverse=True)
        return self.columns.at(distinct), places

    def entries(self, chunk: Chunk) -> Entries:
        matrix, rows = self._distinct_rows(chunk)
        places = np.argsort(-matrix, axis=1, kind="stable")[:, : self.filled]
        return Entries(np.take_along_axis(matrix, places, axis=1)[rows], places[rows])

    def kinds_of_day(self, chunk: Chunk) -> Indices:
        """Return the number, from 1, of the first column that marks each row, or else 0."""
        matrix, rows = self._distinct_rows(chunk)
        return np.where(matrix.any(axis=1), 1 + matrix.argmax(axis=1), 0)[rows]
