"""The posterior predictive distribution of a piecewise exponential model.

It averages survival over the Gaussians that `PieceMoments` gives for the log cumulative hazard.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common.arrays import (
    Indices,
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
from linbayes.core.predictive.piece_moments import PieceMoments
from linbayes.core.summaries.bounds import Bounds, are_bounds, bounds_of, is_exact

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
_SPENT = 12.0  # a cumulative hazard after which next to nothing of a curve's area is left


def _log_survival(means: Matrix, variances: Matrix) -> Matrix:
    """Return log E exp(-H) for a Gaussian log H. It is a Poisson count's log probability of 0."""
    return Poisson().tilted(np.zeros(means.shape[1]), means, variances, 1.0)[0]


@cache
def _rule_in_roots(n_nodes: int) -> tuple[Vector, Vector]:
    """Return the Gauss-Legendre rule in √x for an integral over x from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(n_nodes)
    return ((nodes + 1) / 2) ** 2, weights * (nodes + 1) / 2


@dataclass(frozen=True)
class PiecewisePredictive(PieceMoments, HazardPredictive):
    """The prediction of a piecewise exponential model, whose posterior is a Gaussian mixture."""

    def _read(self, time: Vector) -> Vector:
        """Return the reading of each row's clock at its time."""
        return self.pieces.clock.read(time, self.strata)

    def _start(self, since: Vector) -> Vector:
        """Return the reading at `since`, where 0 comes before any event at time 0."""
        return np.where(since > 0, self._read(since), 0.0)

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
