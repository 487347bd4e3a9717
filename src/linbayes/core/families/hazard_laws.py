"""Predictive distributions under proportional hazards. Past the last time, they are unknown."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.core.families.jet import Values
from linbayes.core.families.piecewise import survived
from linbayes.core.families.poisson import Poisson
from linbayes.core.integration.mixture import Mixture, t_quantile
from linbayes.core.integration.roots import rising_root
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    capped_exp,
    log_sum_exp,
    row_squares,
)
from linbayes.core.summaries.bounds import ROUNDING, Bounds, are_bounds, bounds_of, is_exact
from linbayes.core.summaries.clock import Pieces

_ALL_GONE = 1e-3  # a chance to outlast the last time that a cost may leave out
_AT_MEDIAN = np.log(np.log(2))  # the log of the cumulative hazard
_STEPS = 96  # of an integral over time
_MOST_PEAKS = 64  # times, in a stratum of `cox`, from which the end of an interval may fall
_MARGIN = 1.15  # by which an interval is widened to find those points


class Peaks(NamedTuple):
    """Points from which an end of some rows' intervals for the log cumulative hazard may fall.

    A cumulative hazard never falls, so neither do its quantiles. But the Gaussian that stands for
    its log forgets a long tail once better-known hazard is added, as happens after a stretch in
    which few rows were at risk. So each end is held at the highest that it has been.
    """

    rows: Indices
    points: Vector
    ends: Matrix  # the lower and the upper one, at each

    @staticmethod
    def joined(several: list[Peaks]) -> Peaks:
        several = [Peaks(np.zeros(0, np.intp), np.zeros(0), np.zeros((2, 0))), *several]
        return Peaks(
            rows=np.concatenate([peaks.rows for peaks in several]),
            points=np.concatenate([peaks.points for peaks in several]),
            ends=np.concatenate([peaks.ends for peaks in several], axis=1),
        )

    def held(self, ends: Matrix, points: Vector, rows: Indices) -> Matrix:
        """Return the ends of some rows, in rising order, raised to those at any earlier peak."""
        if not (len(self.rows) and len(rows)):
            return ends
        places = np.minimum(np.searchsorted(rows, self.rows), len(rows) - 1)
        passed = (rows[places] == self.rows) & (self.points <= points[places])
        for end, earlier in zip(ends, self.ends, strict=True):
            np.maximum.at(end, places[passed], earlier[passed])
        return ends


def _thinned(places: Indices) -> Indices:
    """Return at most `_MOST_PEAKS` places, preferring those early in a run of successive ones."""
    starts = np.diff(places, prepend=-2) > 1
    depths = np.arange(len(places)) - np.flatnonzero(starts)[starts.cumsum() - 1]
    # Far into a run, every second place comes first, or every fourth, and so on.
    spacings = np.maximum(depths & -depths, 1)
    return np.sort(places[np.argsort(depths / spacings, kind="stable")[:_MOST_PEAKS]])


class HazardLaw(ABC):
    """The distribution of a time of hazard baseline × exp(η). The median stands for the mean."""

    eta: Vector
    last: Vector  # the longest time that was watched, in each row's stratum

    @abstractmethod
    def _tails(self, time: Vector) -> tuple[Vector, Vector]:
        """Return P(T ≤ time) and P(T > time), whether or not that time was watched."""

    @abstractmethod
    def _log_hazard(self, since: Vector, time: Vector, level: float) -> Matrix:
        """Return the ends of the interval for the log of the hazard between two times."""

    @abstractmethod
    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the times at which the ends of the interval for survival pass a half."""

    @abstractmethod
    def quantile(self, probability: Values) -> Vector: ...

    def _watched(self, time: Vector | float) -> Mask:
        return np.less_equal(time, self.last * (1 + ROUNDING))

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        below, above = self._tails(y)
        return np.where(self._watched(y), below, np.nan), np.where(self._watched(y), above, np.nan)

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

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        ends = self._log_hazard(since, np.full(len(since), time), level)
        upper, lower = np.where(self._watched(time), np.exp(-capped_exp(ends)), np.nan)
        return lower, upper

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Integrate the two tails over time, by the midpoint rule.

        The upper one is unknown, unless next to no row outlasts the last time.
        """
        shares = (np.arange(_STEPS) + 0.5) / _STEPS
        known = np.where(self._watched(amount), amount, np.nan)
        start, rest = np.nan_to_num(known), self.last - np.nan_to_num(known)
        below = sum(self._tails(start * share)[0] for share in shares) * known / _STEPS
        above = sum(2 * share * self._tails(start + rest * share**2)[1] for share in shares)
        gone = self._tails(self.last)[1] < _ALL_GONE
        return below, np.where(gone, above * (self.last - known) / _STEPS, np.nan)


@dataclass(frozen=True)
class StepBaseline:
    """One stratum's cumulative baseline hazard in a Cox model, at each time of an event."""

    times: Vector
    hazards: Vector  # at the centre
    variances: Vector  # of those, given the coefficients
    slopes: Matrix  # minus their derivatives in the coefficients
    last: float
    rounding: float = 0.0  # the share by which a time may fall short of an event, and be tied to it

    def passed(self, times: Vector) -> Indices:
        """Return how many times of events come at or before each of these."""
        return np.searchsorted(self.times, times * (1 + self.rounding), side="right")

    def at(self, times: Vector) -> tuple[Vector, Vector, Matrix]:
        """Return the `hazards`, `variances` and `slopes` at any times."""
        places = self.passed(times)
        hazards, variances, slopes = self._padded
        return hazards[places], variances[places], slopes[places]

    def peaks(self, z: float, *, from_start: bool) -> Vector:
        """Return the times of events after which an end of an interval of z errors may fall."""
        if from_start:
            logs, errors = np.log(self.hazards), np.sqrt(self.variances) / self.hazards
            falls = _MARGIN * z * np.abs(np.diff(errors)) > np.diff(logs)
        else:  # wherever the rows at risk change in number by much
            steps = np.diff(self.variances, prepend=0.0) / np.diff(self.hazards, prepend=0.0)
            falls = np.abs(np.diff(np.log(steps))) > 0.3
        return self.times[_thinned(np.flatnonzero(falls))]

    @cached_property
    def _padded(self) -> tuple[Vector, Vector, Matrix]:
        slopes = np.pad(self.slopes, ((1, 0), (0, 0)))
        return np.append(0.0, self.hazards), np.append(0.0, self.variances), slopes


def _before(values: Array) -> Array:
    """Return the sum of the values before each, along the last axis."""
    sums = np.zeros_like(values)
    np.cumsum(values[..., :-1], axis=-1, out=sums[..., 1:])
    return sums


def _by_stratum(strata: Indices) -> Iterator[tuple[int, Indices]]:
    return ((int(stratum), np.flatnonzero(strata == stratum)) for stratum in np.unique(strata))


@dataclass(frozen=True)
class CoxLaw(HazardLaw):
    """A Cox model's prediction: probabilities at the estimates, intervals by the delta method."""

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

    def _peaks(self, since: Vector, level: float) -> Peaks:
        """Return the times from which an end of the interval may fall, and the ends there."""
        z = float(t_quantile((1 + level) / 2, self.dof))
        peaks = []
        for stratum, rows in _by_stratum(self.strata):
            baseline = self.baselines[stratum]
            with np.errstate(divide="ignore", invalid="ignore"):
                early = baseline.peaks(z, from_start=True)
                later = baseline.peaks(z, from_start=False) if since.any() else early
            for time in np.union1d(early, later):
                started = rows[(since[rows] < time) & ((since[rows] > 0) | (time in early))]
                times = np.full(len(started), time)
                peaks.append(
                    Peaks(started, times, self._interval(since[started], times, level, started))
                )
        return Peaks.joined(peaks)

    def _log_hazard(self, since: Vector, time: Vector, level: float) -> Matrix:
        rows = np.arange(len(since))
        return self._peaks(since, level).held(self._interval(since, time, level, rows), time, rows)

    def _interval(self, since: Vector, time: Vector, level: float, rows: Indices) -> Matrix:
        """Return the interval for the log hazard between two times, with shape (2, rows)."""
        ends = np.empty((2, len(rows)))
        z = t_quantile((1 + level) / 2, self.dof)
        for stratum, chosen in _by_stratum(self.strata[rows]):
            baseline = self.baselines[stratum]
            before, after = (
                baseline.at(np.where(since[chosen] > 0, since[chosen], -1.0)),
                baseline.at(time[chosen]),
            )
            hazard, variance, slopes = (b - a for a, b in zip(before, after, strict=True))
            hazard, any_hazard = np.maximum(hazard, 1e-150), hazard > 0
            moves = (
                (self.x[rows[chosen]] - slopes / hazard[:, None]) * any_hazard[:, None] @ self.root
            )
            sd = np.sqrt(row_squares(moves) + np.where(any_hazard, variance, 0.0) / hazard**2)
            ends[:, chosen] = self.eta[rows[chosen]] + np.log(hazard) + np.outer([-z, z], sd)
        return ends

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        peaks = self._peaks(since, level)

        def passing(end: int) -> Vector:
            def miss(time: Vector, rows: Indices) -> Vector:
                ends = self._interval(since[rows], time, level, rows)
                return peaks.held(ends, time, rows)[end] - _AT_MEDIAN

            return self._first(miss)

        return passing(1), passing(0)

    def _first(self, miss: Callable[[Vector, Indices], Vector]) -> Vector:
        """Return the first time of an event at which a rising function reaches 0."""
        passed_at = np.full(len(self.eta), np.nan)
        for stratum, rows in _by_stratum(self.strata):
            times = np.append(self.baselines[stratum].times, np.nan)
            low, high = np.zeros(len(rows), np.intp), np.full(len(rows), len(times) - 1)
            while len(active := np.flatnonzero(low < high)):
                middle = (low[active] + high[active]) // 2
                reached = miss(times[middle], rows[active]) >= 0
                high[active[reached]], low[active[~reached]] = middle[reached], middle[~reached] + 1
            passed_at[rows] = times[low]
        return passed_at

    def quantile(self, probability: Values) -> Vector:
        with np.errstate(divide="ignore"):
            values = -np.log1p(-probability) * capped_exp(-self.eta) * (1 - 1e-12)
        for stratum, rows in _by_stratum(self.strata):
            baseline = self.baselines[stratum]
            values[rows] = np.append(baseline.times, np.nan)[
                np.searchsorted(baseline.hazards, values[rows])
            ]
        return values

    def log_density(self, y: Vector) -> Vector:
        return np.full(len(y), np.nan)


@dataclass(frozen=True)
class PiecewiseLaw(HazardLaw):
    """The prediction of a piecewise exponential model, whose posterior is a Gaussian mixture.

    In each component, the log of a cumulative hazard is taken as Gaussian. Times are converted to
    readings of the baseline's clock, in which the cumulative hazard is continuous.
    """

    eta: Vector
    last: Vector
    spread: Mixture  # of η
    pieces: Pieces
    strata: Indices
    means: Array  # of the pieces' constants: (components, strata, pieces)
    among: Array  # their covariances: (components, strata, pieces, pieces)
    mixed: Array  # and those with each row's η: (components, rows, pieces)

    def _read(self, time: Vector, rows: Indices | slice = slice(None)) -> Vector:
        return self.pieces.clock.read(time, self.strata[rows])

    def _start(self, since: Vector, rows: Indices | slice = slice(None)) -> Vector:
        """Return the reading at `since`, where 0 comes before any event at time 0."""
        return np.where(since > 0, self._read(since, rows), 0.0)

    def _moments(self, start: Vector, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix, Array]:
        """Return the mean and variance of the log of the hazard between two readings.

        They have shape (components, rows). The third result is that log's covariance with each
        piece's log hazard. The log of the sum over the pieces is expanded about their means.
        """
        strata = self.strata[rows]
        spent = np.ascontiguousarray(self.pieces.exposures(start, stop, strata))
        shares = np.exp(self.means)[:, strata] * spent
        totals = np.maximum(shares.sum(axis=2), 1e-300)
        shares /= totals[:, :, None]
        with_pieces = np.empty_like(shares)
        for stratum, chosen in _by_stratum(strata):
            with_pieces[:, chosen] = shares[:, chosen] @ self.among[:, stratum]
        piece_variances, mixed = np.einsum("nskk->nsk", self.among)[:, strata], self.mixed[:, rows]
        baseline_variance = np.einsum("nrk,nrk->nr", shares, with_pieces)
        # A sum of log-normals has a mean that this keeps.
        rise = (np.einsum("nrk,nrk->nr", shares, piece_variances) - baseline_variance) / 2
        means = self.eta[rows] + self.spread.offsets[rows].T + np.log(totals) + rise
        eta_variance, with_eta = (
            self.spread.squares[rows].T,
            np.einsum("nrk,nrk->nr", shares, mixed),
        )
        with_pieces += mixed + (eta_variance + with_eta)[:, :, None]
        return means, np.maximum(eta_variance + baseline_variance + 2 * with_eta, 0.0), with_pieces

    @cached_property
    def _running(self) -> tuple[Matrix, Array, Array]:
        """Return the pieces' first readings by stratum, and `_moments`'s sums up to each of them.

        The last of those sums is by row. The others are by component, stratum and piece.
        """
        edges = np.array(
            [self.pieces.edges(stratum)[:-1] for stratum in range(self.means.shape[1])]
        )
        rates, variances = np.exp(self.means), np.einsum("nskk->nsk", self.among)
        whole = rates * np.diff(edges, append=edges[:, -1:])
        with_earlier = np.einsum("nsj,nsjk->nsk", whole, np.triu(self.among, 1))
        squares = _before(whole * (2 * with_earlier + whole * variances))
        sums = rates, variances, _before(whole), _before(whole * variances), with_earlier, squares
        return edges, np.array(sums), _before(whole[:, self.strata] * self.mixed)

    def _from_start(self, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix]:
        """Return the mean and variance of `_moments` from 0, by running totals."""
        edges, sums, with_rows = self._running
        strata = self.strata[rows]
        piece = (edges[strata, 1:] < stop[:, None]).sum(axis=1)
        rate, variance, total, weighted_variances, with_earlier, squares = sums[:, :, strata, piece]
        part = rate * (stop - edges[strata, piece])
        total = np.maximum(total + part, 1e-300)
        baseline_variance = (squares + part * (2 * with_earlier + part * variance)) / total / total
        rise = ((weighted_variances + part * variance) / total - baseline_variance) / 2
        with_eta = (with_rows[:, rows, piece] + part * self.mixed[:, rows, piece]) / total
        means = self.eta[rows] + self.spread.offsets[rows].T + np.log(total) + rise
        return means, np.maximum(
            self.spread.squares[rows].T + baseline_variance + 2 * with_eta, 0.0
        )

    def _below(self, reading: Vector, rows: Indices) -> tuple[Vector, Vector]:
        """Return the probabilities of an event by a reading, and of none."""
        means, variances = self._from_start(reading, rows)
        tails = np.empty((2, *means.shape))
        for n, chosen in (9, variances < 0.3), (48, ~(variances < 0.3)):
            nodes, weights = hermite(n)
            hazards = capped_exp(means[chosen] + nodes[:, None] * np.sqrt(variances[chosen]))
            tails[:, chosen] = weights @ -np.expm1(-hazards), weights @ np.exp(-hazards)
        below, above = self.spread.weights @ tails
        return below, above

    def _tails(self, time: Vector) -> tuple[Vector, Vector]:
        return self._below(self._read(time), np.arange(len(time)))

    def _log_hazard(self, since: Vector, time: Vector, level: float) -> Matrix:
        start, stop, rows = self._start(since), self._read(time), np.arange(len(since))
        return self._peaks(start, level).held(self._interval(start, stop, level, rows), stop, rows)

    def _peaks(self, start: Vector, level: float) -> Peaks:
        """Return the points from which an end may fall, which are where a new piece begins."""
        z = float(t_quantile((1 + level) / 2, np.inf))
        last = self._read(self.last)
        peaks = []
        for stratum, rows in _by_stratum(self.strata):
            edges = np.minimum(self.pieces.edges(stratum), last[rows[0]])
            falling = self._falling(stratum, edges, start[rows], _MARGIN * z, rows)
            for piece in np.flatnonzero(falling.any(axis=0)):
                chosen = rows[falling[:, piece]]
                stop = np.full(len(chosen), edges[piece])
                peaks.append(
                    Peaks(chosen, stop, self._interval(start[chosen], stop, level, chosen))
                )
        return Peaks.joined(peaks)

    def _falling(self, stratum: int, edges: Vector, start: Vector, z: float, rows: Indices) -> Mask:
        """Say, by row and piece, whether an end of an interval of z errors falls as it begins.

        These are the derivatives of `_moments` in the log hazard, for components taken as one.
        """
        weights, offsets = self.spread.weights, self.spread.offsets[rows]
        means = weights @ self.means[:, stratum]
        gaps = self.means[:, stratum] - means
        among = np.tensordot(weights, self.among[:, stratum], 1) + (gaps.T * weights) @ gaps
        mixed = np.tensordot(weights, self.mixed[:, rows], 1) + (offsets * weights) @ gaps
        eta_variance = ((self.spread.squares[rows] + offsets**2) @ weights)[:, None]
        hazards = np.exp(means) * np.maximum(
            edges[1:] - np.maximum(edges[:-1], start[:, None]), 0.0
        )
        totals, piece_variances = _before(hazards), np.diag(among)
        useful, totals = (totals > 0) & (hazards > 0), np.maximum(totals, 1e-150)
        with_earlier = hazards @ np.triu(among, 1)
        baseline_variance = (
            _before(hazards * (2 * with_earlier + hazards * piece_variances)) / totals**2
        )
        with_eta = _before(hazards * mixed) / totals
        sd = np.sqrt(np.maximum(eta_variance + baseline_variance + 2 * with_eta, 1e-150))
        variance_slope = with_earlier / totals - baseline_variance
        mean_slope = (
            1 + (piece_variances - _before(hazards * piece_variances) / totals) / 2 - variance_slope
        )
        return np.asarray(
            useful & (z * np.abs(variance_slope + mixed - with_eta) > sd * mean_slope)
        )

    def _interval(self, start: Vector, stop: Vector, level: float, rows: Indices) -> Matrix:
        """Return the interval for the log hazard between two readings, with shape (2, rows)."""
        if start.any():
            means, variances, _ = self._moments(start, stop, rows)
        else:
            means, variances = self._from_start(stop, rows)
        centre = self.spread.weights @ means
        mixture = Mixture(self.spread.weights, (means - centre).T, variances.T, np.inf)
        return np.array(mixture.interval(level, centre))

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        start = self._start(since)
        peaks = self._peaks(start, level)

        def passing(end: int) -> Vector:
            def miss(reading: Vector, rows: Indices) -> Vector:
                ends = self._interval(start[rows], reading, level, rows)
                return peaks.held(ends, reading, rows)[end] - _AT_MEDIAN

            return self._first(miss, start)

        return passing(1), passing(0)

    def _first(self, miss: Callable[[Vector, Indices], Vector], since: Vector) -> Vector:
        """Return the time at which a rising function of the readings after `since` reaches 0."""
        last = self._read(self.last)
        readings = np.full(len(since), np.nan)
        rows = np.flatnonzero(since < last)
        rows = rows[miss(last[rows], rows) >= 0]
        start, length = since[rows], (last - since)[rows]

        def in_logs(z: Vector, active: Indices) -> Vector:
            return miss(
                start[active] + length[active] * np.exp(np.clip(z, -600.0, 5.0)), rows[active]
            )

        readings[rows] = start + length * np.exp(
            np.minimum(rising_root(in_logs, np.full(len(rows), -1.0)), 0.0)
        )
        return self.pieces.clock.time_at(readings, self.strata)

    def quantile(self, probability: Values) -> Vector:
        with np.errstate(divide="ignore"):
            target = np.broadcast_to(np.log(-np.log1p(-probability)), len(self.eta))

        def miss(reading: Vector, rows: Indices) -> Vector:
            below, above = self._below(reading, rows)
            hazard = np.where(
                below < 0.5, -np.log1p(-np.minimum(below, 0.5)), -np.log(above + 1e-300)
            )
            return np.log(hazard + 1e-300) - target[rows]

        return self._first(miss, np.zeros(len(target)))

    def log_density(self, y: Bounds) -> Vector:
        """Return log densities. The last piece goes on for ever, so that every row has one."""
        y = y if are_bounds(y) else bounds_of(y, y)
        rows, pieces = np.arange(len(y)), self.pieces.of_events(y["low"])
        start, stop, lengths = survived(self.pieces, y, self.strata)
        seen = is_exact(y) & (lengths == 0)
        means, variances, with_pieces = self._moments(start, stop, rows)
        # An event multiplies the chance of lasting by the hazard, which tilts the Gaussian.
        eta_variance, mixed = self.spread.squares.T, self.mixed[:, rows, pieces]
        hazard_variance = eta_variance + 2 * mixed + self.among[:, self.strata, pieces, pieces]
        log_hazard = (
            self.eta
            + self.spread.offsets.T
            + self.means[:, self.strata, pieces]
            + hazard_variance / 2
        )
        tilt = with_pieces[:, rows, pieces]
        lasting = Poisson().tilted(np.zeros(len(y)), means + seen * tilt, variances, 1.0)[0]
        if len(in_step := np.flatnonzero(lengths)):
            # An event within a step has the chance of reaching it, less that of outlasting it.
            means, variances, _ = self._moments(start[in_step], (stop + lengths)[in_step], in_step)
            outlasting = Poisson().tilted(np.zeros(len(in_step)), means, variances, 1.0)[0]
            chances = -np.expm1(np.minimum(outlasting - lasting[:, in_step], -1e-12))
            lasting[:, in_step] += np.log(chances / lengths[in_step])
        return log_sum_exp((lasting + seen * log_hazard).T + np.log(self.spread.weights))
