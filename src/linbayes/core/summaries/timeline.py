"""This module holds the times at which some series were seen, and places other times among them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from linbayes.common.arrays import Array, Indices, Mask, Vector
from linbayes.core.summaries.months import MEAN_MONTH, MonthlyDates

_NEARLY_WHOLE = 0.1  # of a step, which allows for summer time and for rounded fractions of a year

_ROUNDING = 1e-6  # of a step. Hours are counted in days, so equal gaps differ by rounding.

Points = NDArray[np.complex128]
"""A series' number and a time, as one complex number: NumPy sorts those by their first part."""


def as_points(series: Indices, times: Vector) -> Points:
    return np.asarray(series + 1j * times)


def in_whole_steps(steps: Array) -> Array:
    """Return numbers of steps, with those that only rounding keeps from being whole made so."""
    whole = np.maximum(np.rint(steps), 1.0)
    return np.where(np.isclose(steps, whole, rtol=_ROUNDING, atol=0.0), whole, steps)


def gaps_between(points: Points) -> Vector:
    """Return the time from each sorted point back to the last, or inf where a series starts."""
    changes = np.diff(points, prepend=-1)
    return np.where(changes.real == 0, changes.imag, np.inf)


@dataclass(frozen=True)
class NewPoints:
    """Sorted points that were not seen. Distances are in steps, and infinite if there is none."""

    points: Points
    neighbours: Indices  # the seen points before and after each; where it has one, that twice
    since: Vector
    until: Vector
    gaps: Vector  # back to the last new point, where no seen one lies between
    phases: Vector  # on from the first of its neighbours, or from the start of a new series
    ages: Vector  # that a new series would have, if it began when the first seen one did

    def __len__(self) -> int:
        return len(self.points)


@dataclass(frozen=True)
class Timeline:
    """The points that are a series term's levels, in the order of their series and their times."""

    series: Indices
    times: Vector
    step: float  # the unit of time in which a process's gaps and hyperparameters are stated
    end: float | None = None  # of a forecaster's series, past which only that forecaster may answer

    @staticmethod
    def of(points: Points, step: float | None = None) -> Timeline:
        """Make it from sorted, distinct points. By default, the step is their median gap."""
        return Timeline(points.real.astype(np.intp), points.imag.copy(), step or _step(points))

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def points(self) -> Points:
        return as_points(self.series, self.times)

    @cached_property
    def gaps(self) -> Vector:
        """The steps from each point back to the last, which are infinite where a series starts."""
        return in_whole_steps(gaps_between(self._evened(self.points)) / self.step)

    @cached_property
    def has_whole_steps(self) -> bool:
        """Whether every gap is a whole number of steps."""
        gaps = self.gaps[np.isfinite(self.gaps)]
        return bool((np.abs(gaps - np.maximum(np.rint(gaps), 1)) < _NEARLY_WHOLE).all())

    @cached_property
    def _dates(self) -> MonthlyDates | None:
        """Its calendar, if its step is in months. A median of those may end in a half."""
        halves = 2 * self.step / MEAN_MONTH
        is_in_months = abs(halves / max(round(halves), 1) - 1) < 1e-12
        return MonthlyDates.of(self.times) if is_in_months else None

    def _evened(self, points: Points) -> Points:
        """Move the points to a clock on which its steps are equally long."""
        return points if self._dates is None else points.real + 1j * self._dates.evened(points.imag)

    @cached_property
    def span(self) -> float:
        """The length of its longest series, in steps."""
        return float(np.bincount(self.series, np.nan_to_num(self.gaps, posinf=0.0)).max())

    @cached_property
    def _ends(self) -> Vector:
        return np.array([self.times.min(), self.times.max()])

    @property
    def typical_time(self) -> float:
        """The time at which a new series is half as old as the longest."""
        return float(self._ends[0] + self.span * self.step / 2)

    def find(self, points: Points) -> tuple[Indices, Mask]:
        """Return the place of each point among its own, and whether it is there at all."""
        order = np.argsort(points, kind="stable")  # a search in order stays in the cache
        places = np.empty(len(points), np.intp)
        places[order] = np.minimum(np.searchsorted(self.points, points[order]), len(self) - 1)
        return places, self.points[places] == points

    def beside(self, points: Points) -> NewPoints:
        """Place sorted, distinct points that were not seen among its own."""
        after = np.searchsorted(self.points, points)
        neighbours = np.clip([after - 1, after], 0, len(self) - 1)
        evened = self._evened(points)
        away = (evened - self._evened(self.points[neighbours])) * [[1], [-1]]
        has_neighbour = (away.real == 0) & (away.imag > 0)
        since, until = np.where(has_neighbour, away.imag / self.step, np.inf)
        gaps = np.where(np.diff(after, prepend=-1) == 0, gaps_between(evened) / self.step, np.inf)
        starts = evened.imag[np.searchsorted(points.real, points.real)]
        phases = np.select(list(has_neighbour), [since, -until], (evened.imag - starts) / self.step)
        neighbours = np.where(has_neighbour, neighbours, neighbours[::-1])
        first, last = self._evened(as_points(np.zeros(2, np.intp), self._ends)).imag / self.step
        steps = evened.imag / self.step
        # Where the series began at different times, none is older than the longest.
        ages = np.clip(steps - first, 0, self.span) + np.maximum(steps - last, 0)
        return NewPoints(points, neighbours, since, until, gaps, phases, ages)


def _step(points: Points) -> float:
    """Return the median gap, in mean months where only the calendar makes the gaps uneven."""
    gaps = gaps_between(points)
    within = np.isfinite(gaps)
    step = float(np.median(gaps[within]))
    if step < 28 or not (gaps[within] % step).any():
        return step
    if (dates := MonthlyDates.of(points.imag)) is None:
        return step
    months = np.diff(np.rint(dates.evened(points.imag) / MEAN_MONTH), prepend=0)
    return float(np.median(months[within])) * MEAN_MONTH


@dataclass(frozen=True)
class Neighbours:
    """The seen points that arranged rows at new times of one series term follow from."""

    levels: Indices  # (2, rows)
    weights: Array  # (2, nodes, terms, rows), and 0 for the other rows
    starts: Indices | None  # of each term's columns in the arranged rows, if the series has any
    block: int = 0  # otherwise, its place among the eliminated groupings

    def __getitem__(self, rows: slice | Indices | Mask) -> Neighbours:
        return replace(self, levels=self.levels[:, rows], weights=self.weights[..., rows])

    def of_terms(self, kept: Mask) -> Neighbours:
        return replace(self, weights=self.weights * kept[:, None])

    @property
    def columns(self) -> Indices:
        """The arranged columns of those points, in the shape (terms, 2, rows)."""
        assert self.starts is not None
        return self.starts[:, None, None] + self.levels

    def weighted(self, values: Array) -> Array:
        """Sum values of shape (nodes, terms, 2, rows, ...) over the terms and the two points."""
        return np.einsum("sntr,ntsr...->nr...", self.weights, values)
