"""The law of a time whose hazard is a baseline times exp(η). Past the last time, it is unknown."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.families.piecewise import exposures
from linbayes.core.families.poisson import Poisson
from linbayes.core.integration.mixture import Mixture, t_quantile
from linbayes.core.integration.roots import rising_root
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    capped_exp,
    log_sum_exp,
    row_squares,
)
from linbayes.core.summaries.bounds import Bounds, are_bounds, bounds_of, is_exact

_ALL_GONE = 1e-3  # a chance to outlast the last time that a cost may leave out
_STEPS = 96  # of an integral over time


class HazardLaw(ABC):
    """Its median stands in for its mean."""

    eta: Vector
    last: Vector  # the longest time that was watched, in each row's stratum

    @abstractmethod
    def _tails(self, time: Vector) -> tuple[Vector, Vector]: ...

    @abstractmethod
    def _log_hazard(self, since: Vector, time: Vector, level: float, rows: Indices) -> Matrix:
        """The ends of the interval for the log of the hazard between two times."""

    @abstractmethod
    def _first(self, miss: Callable[[Vector, Indices], Vector], since: Vector) -> Vector:
        """The time after `since` at which a rising function reaches 0."""

    @abstractmethod
    def quantile(self, probability: Any) -> Vector: ...

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        below, above = self._tails(y)
        return np.where(y <= self.last, below, np.nan), np.where(y <= self.last, above, np.nan)

    @property
    def mean(self) -> Vector:
        return self.quantile(0.5)

    def std(self) -> Vector:
        return np.full(len(self.eta), np.nan)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.typical_interval(np.zeros(len(self.eta)), level)

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        alive = np.where(since > 0, self.cdf_and_sf(since)[1], 1.0)
        return self.quantile(1 - alive / 2), self.std()

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """The times at which the ends of the interval for survival pass a half."""

        def passing(end: int) -> Vector:
            def miss(time: Vector, rows: Indices) -> Vector:
                return self._log_hazard(since[rows], time, level, rows)[end] - np.log(np.log(2))

            return self._first(miss, since)

        return passing(1), passing(0)

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        ends = self._log_hazard(since, np.full(len(since), time), level, np.arange(len(since)))
        upper, lower = np.where(time <= self.last, np.exp(-capped_exp(ends)), np.nan)
        return lower, upper

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """The second is unknown, unless next to no row outlasts the last time."""
        shares = (np.arange(_STEPS) + 0.5) / _STEPS
        known = np.where(amount <= self.last, amount, np.nan)
        start, rest = np.nan_to_num(known), self.last - np.nan_to_num(known)
        below = sum(self._tails(start * share)[0] for share in shares) * known / _STEPS
        above = sum(2 * share * self._tails(start + rest * share**2)[1] for share in shares)
        gone = self._tails(self.last)[1] < _ALL_GONE
        return below, np.where(gone, above * (self.last - known) / _STEPS, np.nan)


@dataclass(frozen=True)
class StepBaseline:
    """Of one stratum, at each time of an event. Each is a running total."""

    times: Vector
    hazards: Vector  # at the centre
    variances: Vector  # of those, given the coefficients
    slopes: Matrix  # minus their derivatives in the coefficients
    last: float

    def at(self, times: Vector) -> tuple[Vector, Vector, Matrix]:
        places = np.searchsorted(self.times, times, side="right")
        hazards, variances, slopes = self._padded
        return hazards[places], variances[places], slopes[places]

    @cached_property
    def _padded(self) -> tuple[Vector, Vector, Matrix]:
        slopes = np.pad(self.slopes, ((1, 0), (0, 0)))
        return np.append(0.0, self.hazards), np.append(0.0, self.variances), slopes


def _by_stratum(strata: Indices) -> Iterator[tuple[int, Indices]]:
    return ((int(each), np.flatnonzero(strata == each)) for each in np.unique(strata))


@dataclass(frozen=True)
class CoxLaw(HazardLaw):
    """Its probabilities are at the estimates, and its intervals by the delta method."""

    eta: Vector
    last: Vector
    baselines: tuple[StepBaseline, ...]
    strata: Indices
    x: Matrix  # less the centre
    root: Matrix  # of the slopes' covariance
    dof: float

    def _tails(self, time: Vector) -> tuple[Vector, Vector]:
        hazard = capped_exp(self.eta)
        for stratum, rows in _by_stratum(self.strata):
            hazard[rows] *= self.baselines[stratum].at(time[rows])[0]
        return -np.expm1(-hazard), np.exp(-hazard)

    def _log_hazard(self, since: Vector, time: Vector, level: float, rows: Indices) -> Matrix:
        found, z = np.empty((2, len(rows))), t_quantile((1 + level) / 2, self.dof)
        for stratum, at in _by_stratum(self.strata[rows]):
            own = self.baselines[stratum]
            before, after = own.at(np.where(since[at] > 0, since[at], -1.0)), own.at(time[at])
            hazard, variance, slopes = (b - a for a, b in zip(before, after, strict=True))
            hazard, some = np.maximum(hazard, 1e-150), hazard > 0
            moves = (self.x[rows[at]] - slopes / hazard[:, None]) * some[:, None] @ self.root
            sd = np.sqrt(row_squares(moves) + np.where(some, variance, 0.0) / hazard**2)
            found[:, at] = self.eta[rows[at]] + np.log(hazard) + np.outer([-z, z], sd)
        return found

    def _first(self, miss: Callable[[Vector, Indices], Vector], since: Vector) -> Vector:
        found = np.full(len(since), np.nan)
        for stratum, rows in _by_stratum(self.strata):
            times = np.append(self.baselines[stratum].times, np.nan)
            low, high = np.zeros(len(rows), np.intp), np.full(len(rows), len(times) - 1)
            while len(at := np.flatnonzero(low < high)):
                middle = (low[at] + high[at]) // 2
                reached = miss(times[middle], rows[at]) >= 0
                high[at[reached]], low[at[~reached]] = middle[reached], middle[~reached] + 1
            found[rows] = times[low]
        return found

    def quantile(self, probability: Any) -> Vector:
        with np.errstate(divide="ignore"):
            found = -np.log1p(-probability) * capped_exp(-self.eta) * (1 - 1e-12)
        for stratum, rows in _by_stratum(self.strata):
            own = self.baselines[stratum]
            found[rows] = np.append(own.times, np.nan)[np.searchsorted(own.hazards, found[rows])]
        return found

    def log_density(self, y: Vector) -> Vector:
        return np.full(len(y), np.nan)


@dataclass(frozen=True)
class PiecewiseLaw(HazardLaw):
    """In each component, the log of a cumulative hazard is taken as Gaussian."""

    eta: Vector
    last: Vector
    spread: Mixture  # of η
    breaks: Vector
    strata: Indices
    means: Array  # of the pieces' constants: (components, strata, pieces)
    among: Array  # their covariances: (components, strata, pieces, pieces)
    mixed: Array  # and those with each row's η: (components, rows, pieces)

    def _moments(self, since: Vector, time: Vector, rows: Indices) -> tuple[Matrix, Matrix, Array]:
        """Of the log of the hazard between two times, and its covariance with each piece's own."""
        strata, spent = self.strata[rows], exposures(self.breaks, since, time)
        shares = np.exp(self.means)[:, strata] * spent
        totals = np.maximum(shares.sum(axis=2), 1e-300)
        shares /= totals[:, :, None]
        with_pieces = np.empty_like(shares)
        for stratum, at in _by_stratum(strata):
            with_pieces[:, at] = shares[:, at] @ self.among[:, stratum]
        each, mixed = np.einsum("nskk->nsk", self.among)[:, strata], self.mixed[:, rows]
        own = np.einsum("nrk,nrk->nr", shares, with_pieces)
        # A sum of log-normals has a mean that this keeps.
        rise = (np.einsum("nrk,nrk->nr", shares, each) - own) / 2
        means = self.eta[rows] + self.spread.offsets[rows].T + np.log(totals) + rise
        shared, with_eta = self.spread.squares[rows].T, np.einsum("nrk,nrk->nr", shares, mixed)
        with_pieces += mixed + (shared + with_eta)[:, :, None]
        return means, np.maximum(shared + own + 2 * with_eta, 0.0), with_pieces

    def _below(self, time: Vector, rows: Indices) -> tuple[Vector, Vector]:
        means, variances, _ = self._moments(np.zeros(len(rows)), time, rows)
        tails = np.empty((2, *means.shape))
        for n, at in (9, variances < 0.3), (48, ~(variances < 0.3)):
            nodes, weights = hermite(n)
            hazards = capped_exp(means[at] + nodes[:, None] * np.sqrt(variances[at]))
            tails[:, at] = weights @ -np.expm1(-hazards), weights @ np.exp(-hazards)
        below, above = self.spread.weights @ tails
        return below, above

    def _tails(self, time: Vector) -> tuple[Vector, Vector]:
        return self._below(time, np.arange(len(time)))

    def _log_hazard(self, since: Vector, time: Vector, level: float, rows: Indices) -> Matrix:
        means, variances, _ = self._moments(since, time, rows)
        centre = self.spread.weights @ means
        found = Mixture(self.spread.weights, (means - centre).T, variances.T, np.inf)
        return np.array(found.interval(level, centre))

    def _first(self, miss: Callable[[Vector, Indices], Vector], since: Vector) -> Vector:
        found, rows = np.full(len(since), np.nan), np.flatnonzero(since < self.last)
        rows = rows[miss(self.last[rows], rows) >= 0]
        start, length = since[rows], (self.last - since)[rows]

        def in_logs(z: Vector, at: Indices) -> Vector:
            return miss(start[at] + length[at] * np.exp(np.clip(z, -600.0, 5.0)), rows[at])

        found[rows] = start + length * np.exp(
            np.minimum(rising_root(in_logs, np.full(len(rows), -1.0)), 0.0)
        )
        return found

    def quantile(self, probability: Any) -> Vector:
        with np.errstate(divide="ignore"):
            target = np.broadcast_to(np.log(-np.log1p(-probability)), len(self.eta))

        def miss(time: Vector, rows: Indices) -> Vector:
            below, above = self._below(time, rows)
            hazard = np.where(
                below < 0.5, -np.log1p(-np.minimum(below, 0.5)), -np.log(above + 1e-300)
            )
            return np.log(hazard + 1e-300) - target[rows]

        return self._first(miss, np.zeros(len(target)))

    def log_density(self, y: Bounds) -> Vector:
        """Past the last time, the last piece goes on, so that every row has a score."""
        y = y if are_bounds(y) else bounds_of(y, y)
        rows, seen, pieces = np.arange(len(y)), is_exact(y), np.searchsorted(self.breaks, y["low"])
        means, variances, with_pieces = self._moments(y["entry"], y["low"], rows)
        # An event multiplies the chance of lasting by the hazard, which tilts the Gaussian.
        shared, mixed = self.spread.squares.T, self.mixed[:, rows, pieces]
        own = shared + 2 * mixed + self.among[:, self.strata, pieces, pieces]
        log_hazard = self.eta + self.spread.offsets.T + self.means[:, self.strata, pieces] + own / 2
        tilt = with_pieces[:, rows, pieces]
        lasting = Poisson().tilted(np.zeros(len(y)), means + seen * tilt, variances, 1.0)[0]
        return log_sum_exp((lasting + seen * log_hazard).T + np.log(self.spread.weights))
