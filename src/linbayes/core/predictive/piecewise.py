"""The posterior predictive distribution of a piecewise exponential model.

The hazard in piece k is exp(η + γₖ). Over a span with the exposure eₖ in each piece, the cumulative
hazard is H = exp(η) Σ eₖ exp(γₖ). In each component of the posterior, η and γ are jointly Gaussian,
and log H is approximated by a Gaussian. With m and C the mean and covariance of γ, c its covariance
with η, and wₖ = eₖ exp(mₖ) / Σ e exp(m) the pieces' shares of the hazard,

    E log H = E η + log Σ eₖ exp(mₖ) + (Σ wₖ Cₖₖ - wᵀ C w) / 2,
    var log H = var η + wᵀ C w + 2 wᵀ c.

These come from expanding log H about m, to the second order for the mean and to the first for the
variance. Times are converted to readings of the baseline's `Clock`, in which H is continuous.

A curve is one set of the γₖ. Each stratum has one or, if ratios vary with time, each kind of row.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    capped_exp,
    log_sum_exp,
    runs,
)
from linbayes.core.families.jet import Values
from linbayes.core.families.piecewise import survived
from linbayes.core.families.poisson import Poisson
from linbayes.core.integration.mixture import Mixture, t_quantile
from linbayes.core.integration.roots import rising_root
from linbayes.core.integration.rules import hermite
from linbayes.core.predictive.areas import SteppedHazard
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

# Below each variance of log H, so many Gauss-Hermite nodes give a tail probability to about 1e-7 of
# itself. The first holds only while H times that sd is under `_SLIGHT_SPREAD` too.
_TINY_VARIANCE, _SMALL_VARIANCE, _SLIGHT_SPREAD = 0.04, 0.3, 0.45
_NODES_FOR_TAILS = (5, 9, 48)
# The times at which the estimated baseline is taken for an integral, as shares of the last.
_GRID = np.append(0.0, np.geomspace(1e-7, 1.0, 2048))
# The posterior moves a survival curve a little from its estimate. Up to each size of that move, so
# many nodes are enough for its integral.
_NODES_FOR_MOVES = ((1e-3, 5), (1e-2, 16), (np.inf, 96))
_CELLS_AT_ONCE = 2**15  # nodes times components times rows, which then stay in the cache
_FEW_CURVES = 32  # up to which each takes its own product, for all its rows
_SPENT = 12.0  # a cumulative hazard after which next to nothing of a curve's area is left


@cache
def _is_before(n: int) -> Matrix:
    """Return 1 where j < k. A product with this is quicker than `cumsum` along a short axis."""
    return np.triu(np.ones((n, n)), 1)


def _sums_before(values: Array) -> Array:
    """Return the sum of the values before each, along the last axis."""
    n = values.shape[-1]
    return (values.reshape(-1, n) @ _is_before(n)).reshape(values.shape)


def _lengths(starts: Matrix) -> Matrix:
    """Return the pieces' lengths, with 0 for the last, which has no end."""
    return np.concatenate([starts[:, 1:], starts[:, -1:]], axis=1) - starts


def _log_survival(means: Matrix, variances: Matrix) -> Matrix:
    """Return log E exp(-H) for a Gaussian log H. It is a Poisson count's log probability of 0."""
    return Poisson().tilted(np.zeros(means.shape[1]), means, variances, 1.0)[0]


@cache
def _rule_in_roots(n_nodes: int) -> tuple[Vector, Vector]:
    """Return the Gauss-Legendre rule in √x for an integral over x from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(n_nodes)
    return ((nodes + 1) / 2) ** 2, weights * (nodes + 1) / 2


def _each_times(vectors: Array, matrices: Array, curves: Indices) -> Array:
    """Multiply each row's vector by its curve's matrix: (..., rows, k) by (..., curves, k, k)."""
    if matrices.shape[-3] > _FEW_CURVES:
        return np.asarray(vectors[..., None, :] @ matrices[..., curves, :, :])[..., 0, :]
    products = np.empty_like(vectors)
    for curve, rows in by_stratum(curves):
        products[..., rows, :] = vectors[..., rows, :] @ matrices[..., curve, :, :]
    return products


class _RunningSums(NamedTuple):
    """Sums over the whole pieces j and l before each piece k, where hⱼ = eⱼ exp(mⱼ)."""

    starts: Matrix  # (curves, pieces): the reading at which k begins
    # By component, and by curve and piece on one axis: exp(mₖ), Cₖₖ, Σ hⱼ, Σ hⱼ Cⱼⱼ, 2 Σ hⱼ Cⱼₖ
    # and Σ hⱼ hₗ Cⱼₗ.
    of_baseline: Array
    with_eta: Array  # (components, rows, pieces): Σ hⱼ cⱼ


@dataclass(frozen=True)
class PiecewisePredictive(HazardPredictive):
    """The prediction of a piecewise exponential model, whose posterior is a Gaussian mixture."""

    eta: Vector
    last: Vector
    eta_mixture: Mixture  # the posterior of η about `eta`
    pieces: Pieces
    strata: Indices  # by row
    piece_means: Array  # m: (components, curves, pieces)
    piece_covariances: Array  # C: (components, curves, pieces, pieces)
    cross_covariances: Array  # c: (components, rows, pieces)
    own_curves: Indices | None = None  # by row, unless the curves are the strata's

    @property
    def curves(self) -> Indices:
        return self.strata if self.own_curves is None else self.own_curves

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
        curves = self.curves[rows]
        exposures = np.ascontiguousarray(self.pieces.exposures(start, stop, self.strata[rows]))
        shares = np.exp(self.piece_means)[:, curves] * exposures
        totals = np.maximum(shares.sum(axis=2), 1e-300)
        shares /= totals[:, :, None]

        def weighted_mean(by_piece: Array) -> Matrix:
            return np.einsum("nrk,nrk->nr", shares, by_piece)

        with_pieces = _each_times(shares, self.piece_covariances, curves)
        baseline_variance = weighted_mean(with_pieces)
        piece_variances = np.einsum("nskk->nsk", self.piece_covariances)[:, curves]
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
        starts = np.zeros(self.piece_means.shape[1:])
        for stratum, rows in by_stratum(self.strata):
            starts[self.curves[rows]] = self.pieces.edges(stratum)[:-1]
        rates = np.exp(self.piece_means)
        variances = np.einsum("nskk->nsk", self.piece_covariances)
        hazards = rates * _lengths(starts)
        earlier = self.piece_covariances * _is_before(self.piece_means.shape[2])
        with_earlier = 2 * (hazards[:, :, None] @ earlier)[:, :, 0]
        factors = [np.ones_like(rates), variances, with_earlier + hazards * variances]
        totals, of_variances, quadratic_forms = _sums_before(hazards * np.array(factors))
        by_piece = np.array([rates, variances, totals, of_variances, with_earlier, quadratic_forms])
        of_rows = hazards if len(starts) == 1 else hazards[:, self.curves]
        with_eta = _sums_before(of_rows * self.cross_covariances)
        return _RunningSums(starts, by_piece.reshape(6, len(rates), -1), with_eta)

    @staticmethod
    def _piece_of(starts: Matrix, curves: Indices, values: Vector) -> Indices:
        """Return the piece that holds each value, given each curve's values at their starts."""
        if len(starts) == 1:
            return starts[0, 1:].searchsorted(values)
        return np.asarray((starts[curves, 1:] < values[:, None]).sum(axis=1))

    @cached_property
    def _estimate(self) -> tuple[Matrix, Matrix]:
        """The baseline's estimated rate in each piece, and H₀ at its start: (curves, pieces)."""
        rates = np.exp(np.einsum("n,nsk->sk", self.eta_mixture.weights, self.piece_means))
        starts = self._running_sums.starts
        return rates, _sums_before(rates * _lengths(starts))

    def _baseline_at(self, reading: Vector, curves: Indices) -> Vector:
        """Return the estimate of H₀ at each reading."""
        starts, (rates, hazards) = self._running_sums.starts, self._estimate
        place = curves, self._piece_of(starts, curves, reading)
        return hazards[place] + rates[place] * (reading - starts[place])

    def _reading_at(self, hazard: Vector, curves: Indices) -> Vector:
        """Return the reading at which the estimate of H₀ reaches each value."""
        starts, (rates, hazards) = self._running_sums.starts, self._estimate
        place = curves, self._piece_of(hazards, curves, hazard)
        return starts[place] + (hazard - hazards[place]) / rates[place]

    def _stepped(self, stratum: int) -> SteppedHazard:
        """Return the estimated H₀ of the stratum's first row."""
        clock, row = self.pieces.clock, np.argmax(self.strata == stratum)
        corners = clock.steps
        if self.own_curves is not None:
            corners = np.append(corners, self.pieces.breaks)
        last = self.last[row]
        times = np.union1d(last * _GRID, corners[(corners > 0) & (corners < last)])
        times = times if len(times) > 1 else np.zeros(2)
        readings = clock.read((times[:-1] + times[1:]) / 2, np.full(len(times) - 1, stratum))
        curves = np.full(len(readings), self.curves[row])
        return SteppedHazard(times, self._baseline_at(readings, curves))

    def _estimated_areas(self, amount: Vector) -> Matrix:
        if self.own_curves is None:
            return super()._areas(amount)
        areas, (rates, hazards) = np.empty((2, len(amount))), self._estimate
        for stratum, rows in by_stratum(self.strata):
            curves = self.own_curves[rows]
            risks = capped_exp(self.eta[rows, None]) * rates[curves] / rates[curves[0]]
            at_edges = np.append(hazards[curves[0]], hazards[curves[0], -1])
            areas[:, rows] = self._stepped(stratum).varying_areas(
                self.pieces.breaks, at_edges, risks, amount[rows]
            )
        return areas

    def _areas(self, amount: Vector) -> Matrix:
        """Add to the areas at the estimates what the posterior changes in them."""
        below, above = self._estimated_areas(amount)
        amount = np.clip(amount, 0.0, self.last)
        spent = self._baseline_at(self._read(amount), self.curves) + _SPENT * capped_exp(-self.eta)
        end = self.pieces.clock.time_at(self._reading_at(spent, self.curves), self.strata)
        below -= self._area_moved(np.zeros(len(amount)), amount, amount)
        above += self._area_moved(amount, np.fmax(np.fmin(end, self.last), amount), self.last)
        return np.maximum([below, above], 0.0)

    def _area_moved(self, start: Vector, near_stop: Vector, stop: Vector) -> Vector:
        """Integrate the posterior's survival curve less the estimated one, from `start` to `stop`.

        Where they are close, neither has any area to speak of past `near_stop`.
        """
        areas, rows = np.zeros(len(start)), np.arange(len(start))
        for most, n_nodes in _NODES_FOR_MOVES:
            strata, risks = self.strata[rows], capped_exp(self.eta[rows])
            lengths = ((near_stop if np.isfinite(most) else stop) - start)[rows]
            shares, weights = _rule_in_roots(n_nodes)
            moves = np.empty((n_nodes, len(rows)))
            for node, share in enumerate(shares):
                reading = self.pieces.clock.read(start[rows] + share * lengths, strata)
                estimated = np.expm1(-risks * self._baseline_at(reading, self.curves[rows]))
                moves[node] = -self._tails_at_reading(reading, rows)[0] - estimated
            areas[rows] = weights @ moves * lengths
            if not len(rows := rows[np.abs(moves).max(axis=0) > most]):
                break
        return areas

    def _moments_from_zero(self, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix]:
        """Return the mean and variance of log H from 0 to a reading, as `_moments` would.

        Each sum is that over the whole pieces before the reading, plus a part of the last piece.
        """
        sums, curves = self._running_sums, self.curves[rows]
        piece = self._piece_of(sums.starts, curves, stop)
        n_pieces = sums.starts.shape[1]
        in_curve, in_row = curves * n_pieces + piece, rows * n_pieces + piece
        by_piece = sums.of_baseline.take(in_curve, axis=2)
        rates, piece_variances, hazards, weighted_variances, with_earlier, quadratic_forms = (
            by_piece
        )
        part = rates * (stop - sums.starts.take(in_curve))
        part_variance = part * piece_variances
        total = np.maximum(hazards + part, 1e-300)

        baseline_variance = (
            (quadratic_forms + part * (with_earlier + part_variance)) / total / total
        )
        mean_variance = (weighted_variances + part_variance) / total
        second_order = (mean_variance - baseline_variance) / 2
        before, within = (
            values.reshape(len(total), -1).take(in_row, axis=1)
            for values in (sums.with_eta, self.cross_covariances)
        )
        eta_means, eta_variances = self._eta_moments.take(rows, axis=2)
        variances = eta_variances + baseline_variance + 2 * (before + part * within) / total
        return eta_means + np.log(total) + second_order, np.maximum(variances, 0.0)

    @cached_property
    def _eta_moments(self) -> Array:
        """The mean and the variance of η, with shape (2, components, rows)."""
        moments = [self.eta + self.eta_mixture.offsets.T, self.eta_mixture.squares.T]
        return np.array(moments, order="C")

    def _tails_at_reading(self, reading: Vector, rows: Indices) -> tuple[Vector, Vector]:
        """Return the posterior probabilities of an event by a reading, and of none."""
        means, variances = self._moments_from_zero(reading, rows)
        weights, sds, widest = self.eta_mixture.weights, np.sqrt(variances), variances.max(axis=0)
        spread = capped_exp(means.max(axis=0)) * np.sqrt(widest)
        is_slight = (widest < _TINY_VARIANCE) & (spread < _SLIGHT_SPREAD)
        tiers = 2 - (widest < _SMALL_VARIANCE) - is_slight
        below, above = np.empty((2, len(rows)))
        for tier in np.bincount(tiers).nonzero()[0]:
            nodes, node_weights = hermite(_NODES_FOR_TAILS[tier])
            shares = (node_weights[:, None] * weights).ravel()
            for chosen in runs((tiers == tier).nonzero()[0], _CELLS_AT_ONCE // len(shares)):
                logs = nodes[:, None, None] * sds.take(chosen, axis=1) + means.take(chosen, axis=1)
                logs = -capped_exp(logs).reshape(len(shares), -1)
                above[chosen] = lasting = shares @ np.exp(logs)
                below[chosen] = 1 - lasting
                if (is_early := lasting > 0.99).any():  # where that loses digits
                    below[chosen[is_early]] = -shares @ np.expm1(logs[:, is_early])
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
            falls = self._falls(edges, start[rows], z, rows)
            for piece in np.flatnonzero(falls.any(axis=0)):
                affected = rows[falls[:, piece]]
                stop = np.full(len(affected), edges[piece])
                ends = self._pointwise_interval(start[affected], stop, level, affected)
                peaks.append(Peaks(affected, stop, ends))
        return Peaks.joined(peaks)

    @cached_property
    def _mean_cross_covariances(self) -> Matrix:
        """The components' mean of c, with shape (rows, pieces)."""
        return np.asarray(self.eta_mixture.weights @ self.cross_covariances.swapaxes(0, 1))

    @cached_property
    def _merged(self) -> tuple[Matrix, Array, Array]:
        """The mean of m, each component's deviation from it, and the whole covariance, by curve."""
        weights = self.eta_mixture.weights
        means = np.tensordot(weights, self.piece_means, 1)
        deviations = (self.piece_means - means).swapaxes(0, 1)
        between = (deviations.swapaxes(1, 2) * weights) @ deviations
        return means, deviations, np.tensordot(weights, self.piece_covariances, 1) + between

    def _falls(self, edges: Vector, start: Vector, z: float, rows: Indices) -> Mask:
        """Say, by row and piece, whether an end of E log H ± z sd falls as the piece begins.

        It does if z times the sd changes faster than the mean rises. The rates of change are in
        the log of Σ eₖ exp(mₖ), with the posterior's components merged into one Gaussian.
        """
        weights, offsets = self.eta_mixture.weights, self.eta_mixture.offsets[rows]
        curves, (means, deviations, covariances) = self.curves[rows], self._merged
        own = curves[0] if self.own_curves is None else curves
        cross_covariances = self._mean_cross_covariances[rows]
        cross_covariances += ((offsets * weights)[:, None] @ deviations[own])[:, 0]
        eta_variance = ((self.eta_mixture.squares[rows] + offsets**2) @ weights)[:, None]
        variances = np.einsum("ckk->ck", covariances)[own]

        exposures = np.maximum(edges[1:] - np.maximum(edges[:-1], start[:, None]), 0.0)
        hazards = np.exp(means[own]) * exposures
        totals = _sums_before(hazards)
        can_fall = (totals > 0) & (hazards > 0)
        totals = np.maximum(totals, 1e-150)

        with_earlier = _each_times(hazards, covariances * _is_before(len(edges) - 1), curves)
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

    def _moments_between(self, start: Vector, stop: Vector, rows: Indices) -> tuple[Matrix, Matrix]:
        """Return the mean and variance of log H between two readings, by the quicker route."""
        if start.any():
            return self._moments(start, stop, rows)[:2]
        return self._moments_from_zero(stop, rows)

    def _ends_about_median(self, start: Vector, stop: Vector, z: float, rows: Indices) -> Matrix:
        """Return about the `_pointwise_interval` at ± z, and exactly so at the median's log H.

        They are the ends of the Gaussian that gives the same probability of passing that value,
        and they need no search.
        """
        means, variances = self._moments_between(start, stop, rows)
        weights, gaps = self.eta_mixture.weights, means - LOG_HAZARD_AT_MEDIAN
        gap = weights @ gaps
        sd = np.sqrt(weights @ (variances + (gaps - gap) ** 2))
        side = np.copysign(1.0, -gap)  # of the smaller tail, which has the digits
        tail = weights @ ndtr(side * gaps / np.sqrt(variances + 1e-300))
        gap = np.where(tail > 1e-250, side * sd * ndtri(np.maximum(tail, 1e-250)), gap)
        return np.array([gap - z * sd, gap + z * sd]) + LOG_HAZARD_AT_MEDIAN

    def _pointwise_interval(
        self, start: Vector, stop: Vector, level: float, rows: Indices
    ) -> Matrix:
        """Return the credible interval for log H between two readings, with shape (2, rows)."""
        means, variances = self._moments_between(start, stop, rows)
        weights = self.eta_mixture.weights
        centre = weights @ means
        mixture = Mixture(weights, (means - centre).T, variances.T, np.inf)
        return np.array(mixture.interval(level, centre))

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the median's interval. The upper end of the hazard's gives its lower end."""
        start = self._start(since)
        n_rows, z = len(start), float(ndtri((1 + level) / 2))
        peaks = self._peaks(start, level).twice(n_rows)

        def miss(reading: Vector, places: Indices) -> Vector:
            rows = places % n_rows
            ends = peaks.held(
                self._ends_about_median(start[rows], reading, z, rows), reading, places
            )
            return np.where(places < n_rows, ends[UPPER], ends[LOWER]) - LOG_HAZARD_AT_MEDIAN

        lower, upper = self._first_crossings(
            miss, start, np.full((2, n_rows), LOG_HAZARD_AT_MEDIAN)
        )
        return lower, upper

    def _first_crossings(self, miss: RisingFunction, start: Vector, log_hazards: Matrix) -> Matrix:
        """Return the times at which functions of the readings after `start` reach 0, or NaN.

        There is one for each of `log_hazards`, whose last axis is the rows, and `miss` is given
        their flat places. Each must be about log H less that value. The search is in the log of the
        estimated baseline hazard since `start`, in which it is then nearly a line of slope 1.
        """
        last = self._read(self.last)
        guesses = log_hazards - self.eta
        is_sought = (start < last) & (guesses < np.inf)
        places, rows = np.flatnonzero(is_sought), is_sought.nonzero()[1]
        curves, first, last = self.curves[rows], start[rows], last[rows]
        origin = self._baseline_at(first, curves)
        tops = np.log(np.maximum(self._baseline_at(last, curves) - origin, 1e-250))

        def reading_at(logs: Vector, active: Indices | slice) -> Vector:
            hazards = origin[active] + np.exp(np.maximum(np.minimum(logs, tops[active]), -600.0))
            readings = self._reading_at(hazards, curves[active])
            return np.minimum(np.maximum(readings, first[active]), last[active])

        # The search is for moves from these, so that its tolerance is the same in any unit.
        starts = np.clip(guesses[is_sought], -600.0, tops)

        def miss_after(moves: Vector, active: Indices) -> Vector:
            """Go on as a line past the last reading, where a root means that there is none."""
            logs = starts[active] + moves
            beyond = np.maximum(logs - tops[active], 0.0)
            return miss(reading_at(logs, active), places[active]) + beyond

        logs = starts + rising_root(miss_after, np.zeros(len(starts)))
        readings = np.where(logs <= tops, reading_at(logs, slice(None)), np.nan)
        times = np.full(guesses.shape, np.nan)
        times[is_sought] = self.pieces.clock.time_at(readings, self.strata[rows])
        return times

    def quantile(self, probability: Values) -> Vector:
        return self._quantiles(np.reshape(probability, (1, -1))).ravel()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self._quantiles(np.array([[1 - level], [1 + level]]) / 2)
        return lower, upper

    def _quantiles(self, probabilities: Matrix) -> Matrix:
        """Solve for several times of each row at once, on the scale log(-log P(T > t))."""
        start = np.zeros(len(self.eta))
        with np.errstate(divide="ignore"):
            targets = np.log(-np.log1p(-probabilities)) + start

        def miss(reading: Vector, places: Indices) -> Vector:
            below, above = self._tails_at_reading(reading, places % len(start))
            # The smaller tail has the digits.
            hazard = np.where(
                below < 0.5, -np.log1p(-np.minimum(below, 0.5)), -np.log(above + 1e-300)
            )
            return np.log(hazard + 1e-300) - targets.take(places)

        return self._first_crossings(miss, start, targets)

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
        log_h_mean = self.eta + mixture.offsets.T + self.piece_means[:, self.curves, piece]
        log_h_variance = (
            mixture.squares.T
            + 2 * self.cross_covariances[:, rows, piece]
            + self.piece_covariances[:, self.curves, piece, piece]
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
