"""What the predictive distributions of proportional hazards models share.

A row's cumulative hazard is H(t) = H₀(t) exp(η), and P(T > t) = exp(-H(t)). Intervals are made for
log H. Past the last time at which a row was watched, the baseline H₀ is unknown, and answers are
NaN.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, capped_exp
from linbayes.core.families.jet import Values
from linbayes.core.predictive.areas import SteppedHazard
from linbayes.core.summaries.bounds import ROUNDING

PEAK_MARGIN = 1.15  # the factor by which an interval is widened in the search for its `Peaks`
LOG_HAZARD_AT_MEDIAN = np.log(np.log(2))  # log H where P(T > t) is a half
LOWER, UPPER = 0, 1  # the rows of an array of intervals

_NEGLIGIBLE = 1e-3  # a probability of outlasting the last time that an expectation may leave out

RisingFunction = Callable[[Vector, Indices], Vector]
"""A function that rises with time in each row, given some times and the rows that they are for."""


def by_stratum(strata: Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each stratum that occurs, and the positions at which it does."""
    present = np.flatnonzero(np.bincount(strata))
    return ((int(stratum), np.flatnonzero(strata == stratum)) for stratum in present)


class Peaks(NamedTuple):
    """Times after which an end of a row's interval for the log cumulative hazard may fall.

    A cumulative hazard never falls, so neither do its quantiles. But the Gaussian that stands for
    its log forgets a long tail once better-known hazard is added, as happens after a stretch in
    which few rows were at risk. So each end is held at the highest that it has been.
    """

    rows: Indices  # the row of each peak
    times: Vector  # or readings of a clock
    ends: Matrix  # (2, peaks): the interval there

    @staticmethod
    def joined(several: list[Peaks]) -> Peaks:
        """Concatenate any number of sets of peaks."""
        several = [Peaks(np.zeros(0, np.intp), np.zeros(0), np.zeros((2, 0))), *several]
        return Peaks(
            rows=np.concatenate([peaks.rows for peaks in several]),
            times=np.concatenate([peaks.times for peaks in several]),
            ends=np.concatenate([peaks.ends for peaks in several], axis=1),
        )

    def twice(self, n_rows: int) -> Peaks:
        """Return the peaks of the rows, and of a second copy of the rows that follows them."""
        return Peaks.joined([self, self._replace(rows=self.rows + n_rows)])

    def held(self, ends: Matrix, times: Vector, rows: Indices) -> Matrix:
        """Return the intervals of some rows at `times`, each end raised to any earlier peak's.

        `rows` must be sorted, and `ends` has shape (2, rows).
        """
        if not (len(self.rows) and len(rows)):
            return ends
        places = np.minimum(np.searchsorted(rows, self.rows), len(rows) - 1)
        is_passed = (rows[places] == self.rows) & (self.times <= times[places])
        raised = ends.copy()
        for end, at_peaks in zip(raised, self.ends, strict=True):
            np.maximum.at(end, places[is_passed], at_peaks[is_passed])
        return raised


class HazardPredictive(ABC):
    """The distribution of a time whose hazard is a baseline times exp(η). It is a `Lifetime`.

    The mean and sd depend on the unknown tail. So `mean` is the median, and `std` is NaN.
    """

    eta: Vector
    last: Vector  # the longest time that was watched, in each row's stratum
    strata: Indices  # by row

    @abstractmethod
    def _stepped(self, stratum: int) -> SteppedHazard:
        """Return a stratum's estimated H₀, up to the last time that was watched."""

    def _areas(self, amount: Vector) -> Matrix:
        """Return the integrals of P(T ≤ t) up to the amount, and of P(T > t) from there to `last`.

        Here they are at the estimates.
        """
        areas = np.empty((2, len(amount)))
        for stratum, rows in by_stratum(self.strata):
            areas[:, rows] = self._stepped(stratum).areas(capped_exp(self.eta[rows]), amount[rows])
        return areas

    @abstractmethod
    def _tails(self, time: Vector) -> tuple[Vector, Vector]:
        """Return P(T ≤ time) and P(T > time), whether or not that time was watched."""

    @abstractmethod
    def _log_hazard_interval(self, since: Vector, time: Vector, level: float) -> Matrix:
        """Return the interval for log(H(time) - H(since)), with shape (2, rows)."""

    @abstractmethod
    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the median's interval: the times at which the ends of survival's pass a half."""

    @abstractmethod
    def quantile(self, probability: Values) -> Vector:
        """Return the first time by which an event has this probability, or NaN if past `last`."""

    def _is_watched(self, time: Vector | float) -> Mask:
        return np.less_equal(time, self.last * (1 + ROUNDING))

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        below, above = self._tails(y)
        is_watched = self._is_watched(y)
        return np.where(is_watched, below, np.nan), np.where(is_watched, above, np.nan)

    @cached_property
    def mean(self) -> Vector:
        return self.quantile(0.5)

    def std(self) -> Vector:
        return np.full(len(self.eta), np.nan)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.typical_interval(np.zeros(len(self.eta)), level)

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        """Return the median of T given that T > since, and NaN for its sd."""
        survival = np.where(since > 0, self.cdf_and_sf(since)[1], 1.0)
        return self.quantile(1 - survival / 2), self.std()

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        ends = self._log_hazard_interval(since, np.full(len(since), time), level)
        upper, lower = np.where(self._is_watched(time), np.exp(-capped_exp(ends)), np.nan)
        return lower, upper

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Return the two `_areas`. The second is unknown unless next to no row outlasts `last`."""
        is_watched = self._is_watched(amount)
        below, above = np.where(is_watched, self._areas(np.where(is_watched, amount, 0.0)), np.nan)
        return below, np.where(self._tails(self.last)[1] < _NEGLIGIBLE, above, np.nan)
