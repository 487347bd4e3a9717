"""The posterior predictive distribution of a piecewise exponential model.

The hazard in piece k is exp(η + γₖ). Over a span with the exposure eₖ in each piece, the cumulative
hazard is H = exp(η) Σ eₖ exp(γₖ). In each component of the posterior, η and γ are jointly Gaussian,
and log H is approximated by a Gaussian. With m and C the mean and covariance of γ, c its covariance
with η, and wₖ = eₖ exp(mₖ) / Σ e exp(m) the pieces' shares of the hazard,

    E log H = E η + log Σ eₖ exp(mₖ) + (Σ wₖ Cₖₖ - wᵀ C w) / 2,
    var log H = var η + wᵀ C w + 2 wᵀ c.

These come from expanding log H about m, to the second order for the mean and to the first for the
variance. Times are converted to readings of the baseline's `Clock`, in which H is continuous.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    capped_exp,
    log_sum_exp,
)
from linbayes.core.families.jet import Values
from linbayes.core.families.piecewise import survived
from linbayes.core.families.poisson import Poisson
from linbayes.core.integration.mixture import Mixture, t_quantile
from linbayes.core.integration.roots import rising_root
from linbayes.core.integration.rules import hermite
from linbayes.core.predictive.hazards import (
    LOG_HAZARD_AT_MEDIAN,
    LOWER,
    PEAK_MARGIN,
    UPPER,
    HazardPredictive,
    Peaks,
    RisingFunction,
    by_stratum,
)
from linbayes.core.summaries.bounds import Bounds, are_bounds, bounds_of, is_exact
from linbayes.core.summaries.clock import Pieces

_SMALL_VARIANCE = 0.3  # of log H, below which a few Gauss-Hermite nodes are enough


def _sums_before(values: Array) -> Array:
    """Return the sum of the values before each, along the last axis."""
    sums = np.zeros_like(values)
    np.cumsum(values[..., :-1], axis=-1, out=sums[..., 1:])
    return sums


def _log_survival(means: Matrix, variances: Matrix) -> Matrix:
    """Return log E exp(-H) for a Gaussian log H. It is a Poisson count's log probability of 0."""
    return Poisson().tilted(np.zeros(means.shape[1]), means, variances, 1.0)[0]


class _RunningSums(NamedTuple):
    """Sums over the whole pieces j and l before each piece k, where hⱼ = eⱼ exp(mⱼ).

    Arrays are (components, strata, pieces), unless they say otherwise.
    """

    starts: Matrix  # (strata, pieces): the reading at which k begins
    rates: Array  # exp(mₖ)
    variances: Array  # Cₖₖ
    hazards: Array  # Σ hⱼ
    weighted_variances: Array  # Σ hⱼ Cⱼⱼ
    with_earlier: Array  # Σ hⱼ Cⱼₖ
    quadratic_forms: Array  # Σ hⱼ hₗ Cⱼₗ
    with_eta: Array  # (components, rows, pieces): Σ hⱼ cⱼ


@dataclass(frozen=True)
class PiecewisePredictive(HazardPredictive):
    """The prediction of a piecewise exponential model, whose posterior is a Gaussian mixture."""

    eta: Vector
    last: Vector
    eta_mixture: Mixture  # the posterior of η about `eta`
    pieces: Pieces
    strata: Indices  # by row
    piece_means: Array  # m: (components, strata, pieces)
    piece_covariances: Array  # C: (components, strata, pieces, pieces)
    cross_covariances: Array  # c: (components, rows, pieces)

    def _read(self, time: Vector) -> Vector:
        """Return the reading of each row's clock at its time."""
        return self.pieces.clock.read(time, self.strata)

    def _start(self, since: Vector) -> Vector:
        """Return the reading at `since`, where 0 comes before any event at time 0."""
        return np.where(since > 0, self._read(since), 0.0)

    def _moments(self, start: Vector, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix, Array]:
        """Return the mean and variance of log H between two readings, as (components, rows).

        The third result, with a last axis of pieces, is the covariance of log H with η + γₖ.
        """
        strata = self.strata[rows]
        exposures = np.ascontiguousarray(self.pieces.exposures(start, stop, strata))
        shares = np.exp(self.piece_means)[:, strata] * exposures
        totals = np.maximum(shares.sum(axis=2), 1e-300)
        shares /= totals[:, :, None]

        def weighted_mean(by_piece: Array) -> Matrix:
            return np.einsum("nrk,nrk->nr", shares, by_piece)

        with_pieces = np.empty_like(shares)
        for stratum, chosen in by_stratum(strata):
            with_pieces[:, chosen] = shares[:, chosen] @ self.piece_covariances[:, stratum]
        baseline_variance = weighted_mean(with_pieces)
        piece_variances = np.einsum("nskk->nsk", self.piece_covariances)[:, strata]
        second_order = (weighted_mean(piece_variances) - baseline_variance) / 2
        means = self.eta[rows] + self.eta_mixture.offsets[rows].T + np.log(totals) + second_order

        eta_variance = self.eta_mixture.squares[rows].T
        cross_covariances = self.cross_covariances[:, rows]
        with_eta = weighted_mean(cross_covariances)
        with_pieces += cross_covariances + (eta_variance + with_eta)[:, :, None]
        return means, np.maximum(eta_variance + baseline_variance + 2 * with_eta, 0.0), with_pieces

    @cached_property
    def _running_sums(self) -> _RunningSums:
        """The sums with which `_moments_from_zero` needs no pass over the pieces."""
        n_strata = self.piece_means.shape[1]
        starts = np.array([self.pieces.edges(stratum)[:-1] for stratum in range(n_strata)])
        rates = np.exp(self.piece_means)
        variances = np.einsum("nskk->nsk", self.piece_covariances)
        hazards = rates * np.diff(starts, append=starts[:, -1:])
        with_earlier = np.einsum("nsj,nsjk->nsk", hazards, np.triu(self.piece_covariances, 1))
        return _RunningSums(
            starts=starts,
            rates=rates,
            variances=variances,
            hazards=_sums_before(hazards),
            weighted_variances=_sums_before(hazards * variances),
            with_earlier=with_earlier,
            quadratic_forms=_sums_before(hazards * (2 * with_earlier + hazards * variances)),
            with_eta=_sums_before(hazards[:, self.strata] * self.cross_covariances),
        )

    def _moments_from_zero(self, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix]:
        """Return the mean and variance of log H from 0 to a reading, as `_moments` would.

        Each sum is that over the whole pieces before the reading, plus a part of the last piece.
        """
        sums, strata = self._running_sums, self.strata[rows]
        piece = (sums.starts[strata, 1:] < stop[:, None]).sum(axis=1)
        of_stratum = (slice(None), strata, piece)
        of_row = (slice(None), rows, piece)
        part = sums.rates[of_stratum] * (stop - sums.starts[strata, piece])
        part_variance = part * sums.variances[of_stratum]
        total = np.maximum(sums.hazards[of_stratum] + part, 1e-300)

        added = part * (2 * sums.with_earlier[of_stratum] + part_variance)
        baseline_variance = (sums.quadratic_forms[of_stratum] + added) / total / total
        mean_variance = (sums.weighted_variances[of_stratum] + part_variance) / total
        second_order = (mean_variance - baseline_variance) / 2
        with_eta = (sums.with_eta[of_row] + part * self.cross_covariances[of_row]) / total

        means = self.eta[rows] + self.eta_mixture.offsets[rows].T + np.log(total) + second_order
        variances = self.eta_mixture.squares[rows].T + baseline_variance + 2 * with_eta
        return means, np.maximum(variances, 0.0)

    def _tails_at_reading(self, reading: Vector, rows: Indices) -> tuple[Vector, Vector]:
        """Return the posterior probabilities of an event by a reading, and of none."""
        means, variances = self._moments_from_zero(reading, rows)
        is_narrow = variances < _SMALL_VARIANCE
        tails = np.empty((2, *means.shape))
        for n_nodes, chosen in (9, is_narrow), (48, ~is_narrow):
            nodes, weights = hermite(n_nodes)
            hazards = capped_exp(means[chosen] + nodes[:, None] * np.sqrt(variances[chosen]))
            tails[:, chosen] = weights @ -np.expm1(-hazards), weights @ np.exp(-hazards)
        below, above = self.eta_mixture.weights @ tails
        return below, above

    def _tails(self, time: Vector) -> tuple[Vector, Vector]:
        return self._tails_at_reading(self._read(time), np.arange(len(time)))

    def _log_hazard_interval(self, since: Vector, time: Vector, level: float) -> Matrix:
        start, stop = self._start(since), self._read(time)
        rows = np.arange(len(since))
        ends = self._pointwise_interval(start, stop, level, rows)
        return self._peaks(start, level).held(ends, stop, rows)

    def _peaks(self, start: Vector, level: float) -> Peaks:
        """Return the readings after which an end of an interval may fall. Each begins a piece."""
        z = PEAK_MARGIN * float(t_quantile((1 + level) / 2, np.inf))
        last = self._read(self.last)
        peaks = []
        for stratum, rows in by_stratum(self.strata):
            edges = np.minimum(self.pieces.edges(stratum), last[rows[0]])
            falls = self._falls(stratum, edges, start[rows], z, rows)
            for piece in np.flatnonzero(falls.any(axis=0)):
                affected = rows[falls[:, piece]]
                stop = np.full(len(affected), edges[piece])
                ends = self._pointwise_interval(start[affected], stop, level, affected)
                peaks.append(Peaks(affected, stop, ends))
        return Peaks.joined(peaks)

    def _falls(self, stratum: int, edges: Vector, start: Vector, z: float, rows: Indices) -> Mask:
        """Say, by row and piece, whether an end of E log H ± z sd falls as the piece begins.

        It does if z times the sd changes faster than the mean rises. The rates of change are in
        the log of Σ eₖ exp(mₖ), with the posterior's components merged into one Gaussian.
        """
        weights, offsets = self.eta_mixture.weights, self.eta_mixture.offsets[rows]
        means = weights @ self.piece_means[:, stratum]
        deviations = self.piece_means[:, stratum] - means
        covariance = np.tensordot(weights, self.piece_covariances[:, stratum], 1)
        covariance += (deviations.T * weights) @ deviations
        cross_covariances = np.tensordot(weights, self.cross_covariances[:, rows], 1)
        cross_covariances += (offsets * weights) @ deviations
        eta_variance = ((self.eta_mixture.squares[rows] + offsets**2) @ weights)[:, None]
        variances = np.diag(covariance)

        exposures = np.maximum(edges[1:] - np.maximum(edges[:-1], start[:, None]), 0.0)
        hazards = np.exp(means) * exposures
        totals = _sums_before(hazards)
        can_fall = (totals > 0) & (hazards > 0)
        totals = np.maximum(totals, 1e-150)

        with_earlier = hazards @ np.triu(covariance, 1)
        quadratic_forms = _sums_before(hazards * (2 * with_earlier + hazards * variances))
        baseline_variance = quadratic_forms / totals**2
        with_eta = _sums_before(hazards * cross_covariances) / totals
        sd = np.sqrt(np.maximum(eta_variance + baseline_variance + 2 * with_eta, 1e-150))

        # These two are half the slopes of wᵀ C w and of var log H.
        baseline_slope = with_earlier / totals - baseline_variance
        variance_slope = baseline_slope + cross_covariances - with_eta
        mean_variance = _sums_before(hazards * variances) / totals
        mean_slope = 1 + (variances - mean_variance) / 2 - baseline_slope
        return np.asarray(can_fall & (z * np.abs(variance_slope) > sd * mean_slope))

    def _pointwise_interval(
        self, start: Vector, stop: Vector, level: float, rows: Indices
    ) -> Matrix:
        """Return the credible interval for log H between two readings, with shape (2, rows)."""
        if start.any():
            means, variances, _ = self._moments(start, stop, rows)
        else:
            means, variances = self._moments_from_zero(stop, rows)
        weights = self.eta_mixture.weights
        centre = weights @ means
        mixture = Mixture(weights, (means - centre).T, variances.T, np.inf)
        return np.array(mixture.interval(level, centre))

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the median's interval. The upper end of the hazard's gives its lower end."""
        start = self._start(since)
        peaks = self._peaks(start, level)

        def median_at(end: int) -> Vector:
            def miss(reading: Vector, rows: Indices) -> Vector:
                ends = self._pointwise_interval(start[rows], reading, level, rows)
                return peaks.held(ends, reading, rows)[end] - LOG_HAZARD_AT_MEDIAN

            return self._first_crossing(miss, start)

        return median_at(UPPER), median_at(LOWER)

    def _first_crossing(self, miss: RisingFunction, start: Vector) -> Vector:
        """Return the time at which a function of the readings after `start` reaches 0, or NaN.

        The search is in the log of the share of the way from `start` to the last reading.
        """
        last = self._read(self.last)
        rows = np.flatnonzero(start < last)
        rows = rows[miss(last[rows], rows) >= 0]
        origin, length = start[rows], (last - start)[rows]

        def miss_in_logs(log_shares: Vector, active: Indices) -> Vector:
            shares = np.exp(np.clip(log_shares, -600.0, 5.0))
            return miss(origin[active] + length[active] * shares, rows[active])

        log_shares = rising_root(miss_in_logs, np.full(len(rows), -1.0))
        readings = np.full(len(start), np.nan)
        readings[rows] = origin + length * np.exp(np.minimum(log_shares, 0.0))
        return self.pieces.clock.time_at(readings, self.strata)

    def quantile(self, probability: Values) -> Vector:
        """Solve for the time on the scale log(-log P(T > t)), which is nearly straight in log t."""
        with np.errstate(divide="ignore"):
            target = np.broadcast_to(np.log(-np.log1p(-probability)), len(self.eta))

        def miss(reading: Vector, rows: Indices) -> Vector:
            below, above = self._tails_at_reading(reading, rows)
            # The smaller tail has the digits.
            hazard = np.where(
                below < 0.5, -np.log1p(-np.minimum(below, 0.5)), -np.log(above + 1e-300)
            )
            return np.log(hazard + 1e-300) - target[rows]

        return self._first_crossing(miss, np.zeros(len(target)))

    def log_density(self, y: Bounds) -> Vector:
        """Return each row's log likelihood, averaged over the posterior and given its entry.

        A censored row has E exp(-H), and an event at an exact time has E h exp(-H), for the hazard
        h at that time. The last piece goes on for ever, so that every row has an answer.
        """
        if not are_bounds(y):
            y = bounds_of(y, y)
        rows, mixture = np.arange(len(y)), self.eta_mixture
        piece = self.pieces.of_events(y["low"])
        start, stop, step_lengths = survived(self.pieces, y, self.strata)
        is_instant = is_exact(y) & (step_lengths == 0)
        means, variances, with_pieces = self._moments(start, stop, rows)

        # For Gaussian logs, E h exp(-H) = E h × E exp(-H) with log H moved by cov(log h, log H).
        log_h_mean = self.eta + mixture.offsets.T + self.piece_means[:, self.strata, piece]
        log_h_variance = (
            mixture.squares.T
            + 2 * self.cross_covariances[:, rows, piece]
            + self.piece_covariances[:, self.strata, piece, piece]
        )
        log_mean_h = log_h_mean + log_h_variance / 2
        by_component = _log_survival(means + is_instant * with_pieces[:, rows, piece], variances)

        if len(in_step := np.flatnonzero(step_lengths)):
            # An event within a step has the probability of reaching it, less that of outlasting it.
            step_ends = (stop + step_lengths)[in_step]
            means, variances, _ = self._moments(start[in_step], step_ends, in_step)
            log_ratios = _log_survival(means, variances) - by_component[:, in_step]
            given_reached = -np.expm1(np.minimum(log_ratios, -1e-12))
            by_component[:, in_step] += np.log(given_reached / step_lengths[in_step])
        return log_sum_exp((by_component + is_instant * log_mean_h).T + np.log(mixture.weights))
