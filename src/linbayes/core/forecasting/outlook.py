"""A series' outlook is the posterior of its last state, from which all its forecasts follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import expit

from linbayes.common.arrays import Array, Mask, Matrix, Vector
from linbayes.core.forecasting import kalman, regression
from linbayes.core.forecasting.counts import filtered_rows, steady_variance
from linbayes.core.forecasting.fitting import SIZES_FOR_TREND, SeriesFit
from linbayes.core.forecasting.predictive import (
    CountForecast,
    Forecast,
    IntermittentForecast,
    ScaledForecast,
)
from linbayes.core.forecasting.regression import EffectNoise
from linbayes.core.forecasting.rows import Rows
from linbayes.core.forecasting.scales import NAMES, Scales, restored
from linbayes.core.forecasting.seasons import are_counts
from linbayes.core.forecasting.structure import System, Window
from linbayes.core.inference.sums import DrawnPredictive
from linbayes.core.integration.points import golden_points

DRAWS_A_NODE = 256

# The noise of real series changes in size. So most of its estimate weighs a row by a power of its
# age, as West and Harrison's discount does. Both were chosen with the trend's prior.
_RECENT_SHARE, _YEARLY_DISCOUNT = 0.8, 0.8
# A new level may be a strike or a rush that will pass. That is as likely as not at its first row,
# and half as likely after every three days, or every half step if that is longer.
_HALF_LIFE_IN_YEARS, _LEAST_HALF_LIFE = 3 / 365, 0.5
_LARGEST_DRAG = 0.5  # beyond which the limit on a count already holds its mean down
# A few sizes say little of their spread. Their degrees of freedom are made up to this many, as if
# by rows with a coefficient of variation of 0.6. On each scale, that is about this sd.
_LEAST_DOF, _USUAL_SDS = 4.0, np.array([0.6, 0.3, 0.6])
_WINDOW = 32  # steps ahead that are worked out at once
_LARGEST_RATE = 1e15  # that NumPy can draw a count for


@dataclass(frozen=True)
class Outlook:
    """At each node, the last state and then the coefficients are t, or for counts Gaussian."""

    fit: SeriesFit
    rows: Rows  # without the outliers
    means: Matrix  # (nodes, states + columns)
    covariance: Array  # in units of the node's `sds` squared
    sds: Vector
    dof: float
    surprises: Vector  # the standardised error of one step ahead, at each row
    sizes: Outlook | None = None  # of an intermittent series, whose own rows are 0 or 1
    effect_noise: EffectNoise | None = None
    residuals: Matrix | None = None  # of such sizes, at each node and on its scale
    doubts_sameness: bool = False  # of a lone size, which is no sign that all will be the same

    @staticmethod
    def of(fit: SeriesFit, rows: Rows) -> Outlook:
        kept = rows[fit.kept(len(rows.y))]
        if fit.sizes is not None:
            occurrences, sizes = kept.in_two_parts()
            of_sizes = _with_usual_spread(_of_amounts(fit.sizes, sizes), int(occurrences.y.sum()))
            return replace(_of_counts(fit, occurrences), sizes=of_sizes)
        return _of_counts(fit, kept) if fit.structure.counts else _of_amounts(fit, kept)

    @cached_property
    def _scales(self) -> Scales:
        return Scales.of(self.rows.y)

    def _windows(self, steps: Vector, x: Matrix) -> Iterator[tuple[slice, Window]]:
        """Yield the windows from the last row through these positions.

        Their state is followed by the coefficients, which never change. The last has no state.
        """
        offsets = np.diff(steps, prepend=self.rows.steps[-1])
        for start in range(0, len(steps), _WINDOW):
            rows = slice(start, start + _WINDOW)
            if (key := offsets[rows].tobytes()) not in self._latest_window:
                self._latest_window.clear()
                self._latest_window[key] = self.fit.system.window(offsets[rows].cumsum())
            window, (n, n_columns) = self._latest_window[key], x[rows].shape
            n_nodes, size, n_states = window.action.shape
            action = np.zeros((n_nodes, size + n_columns, n_states + n_columns))
            action[:, :size, :n_states] = window.action
            action[:, :n, n_states:], action[:, size:, n_states:] = x[rows], np.eye(n_columns)
            noise = np.pad(window.noise, ((0, 0), (0, n_columns), (0, n_columns)))
            if self.effect_noise is not None:
                noise[:, range(n), range(n)] += self.effect_noise.variances(x[rows])
            kept = slice(n if start + _WINDOW >= len(steps) else None)
            yield rows, Window(action[:, kept], noise[:, kept, kept])

    @cached_property
    def _latest_window(self) -> dict[bytes, Window]:
        return {}

    def _drags(self, steps: Vector) -> Matrix:
        """Return what to take from η, so that doubt alone doesn't raise a count's mean.

        That is half of the variance that its level gains, which makes the rate a martingale. The
        last level is also more in doubt than a steady one would be. A quarter of that excess is
        taken too, which in simulation leaves a steady rate's forecast unbiased. For log odds both
        are multiplied by 1 - 2p.
        """
        if not self.fit.structure.counts:
            return np.zeros((len(self.means), len(steps)))
        states, moves, noise = next(self.fit.system.moves(steps - self.rows.steps[-1]))
        reach, now = moves[:, :, 0], self.covariance[:, states, states]
        gained = np.sum(reach @ now * reach, axis=2) + noise[:, :, 0, 0] - now[:, :1, 0]
        since_shift = self.rows.steps >= self.fit.shifts.max(initial=-np.inf)
        steady = steady_variance(self.fit.structure, self.rows.y[since_shift], self.fit.values)
        wandered = np.maximum(now[:, :1, 0] - steady, 0.0)
        drags = np.clip(gained / 2 + wandered / 4, 0.0, _LARGEST_DRAG)
        if self.fit.structure.intermittent:
            return np.asarray(drags * (1 - 2 * expit(self.means[:, :1])))
        return drags

    def forecast(self, steps: Vector, x: Matrix, is_open: Mask) -> Forecast:
        """Return the distribution at each of these later positions. It is 0 where not open."""
        means, variances = np.empty((2, len(self.means), len(steps)))
        state, covariance = self.means[:, :, None], self.covariance
        for rows, (action, noise) in self._windows(steps, x):
            n = len(steps[rows])
            mean, joint = action @ state, action @ covariance @ action.swapaxes(1, 2) + noise
            means[:, rows], variances[:, rows] = mean[:, :n, 0], np.einsum("nii->ni", joint)[:, :n]
            state, covariance = mean[:, n:], joint[:, n:, n:]
        sds, y = np.sqrt(variances) * self.sds[:, None], self.rows.y
        means -= self._drags(steps)
        if self.sizes is not None:
            return IntermittentForecast.of(means, sds, self.sizes.forecast(steps, x, is_open))
        if self.fit.structure.counts:
            sizes = self.fit.values[:, :1] ** -2
            return CountForecast(is_open, means, sds, sizes)
        if not (np.ptp(y) or self.doubts_sameness):
            certain = y[0] * is_open[:, None]
            return DrawnPredictive(certain[:, 0], certain, certain)
        scales, unit, smeared = self.fit.scales[:, None], self._scales.unit, None
        if self.residuals is not None:
            by_row = (restored(means + each[:, None], scales) for each in self.residuals.T)
            smeared = unit * sum(map(partial(np.mean, axis=0), by_row)) / self.residuals.shape[1]
        return ScaledForecast(is_open, means, sds, self.dof, scales, unit, self._tidied, smeared)

    def _tidied(self, y: Array) -> Array:
        """Keep values whole if the rows all were counts, and not negative if none of those was."""
        if self.rows.y.min() < 0:
            return y
        if not are_counts(self.rows.y):
            return np.maximum(y, 0.0)
        return np.rint(np.maximum(y, float(self.fit.structure.response == "sizes")))

    def paths(
        self, steps: Vector, x: Matrix, is_open: Mask, forecast: Forecast
    ) -> Iterator[Matrix]:
        """Yield seeded joint draws of the responses, some positions at a time: (rows, draws).

        `forecast` is its own at those positions. The draws keep within the same limits.
        """
        own = self._own_paths(steps, x, is_open, forecast)
        if self.sizes is None:
            return own
        assert isinstance(forecast, IntermittentForecast)
        return map(np.multiply, own, self.sizes.paths(steps, x, is_open, forecast.sizes))

    def _own_paths(
        self, steps: Vector, x: Matrix, is_open: Mask, forecast: Forecast
    ) -> Iterator[Matrix]:
        # The two parts of an intermittent series must not share their random numbers.
        rng, n_nodes = np.random.default_rng(int(self.sizes is None)), len(self.means)

        def normals(covariance: Array) -> Array:
            half = rng.standard_normal((*covariance.shape[:2], DRAWS_A_NODE // 2))
            draws = _roots(covariance) @ half
            return np.concatenate([draws, -draws], axis=2)

        sizes = self.sds[:, None, None] * np.ones((n_nodes, 1, DRAWS_A_NODE))
        if np.isfinite(self.dof):
            sizes /= np.sqrt(rng.chisquare(self.dof, sizes.shape) / self.dof)
        state, drags = self.means[:, :, None], self._drags(steps)
        for rows, (action, noise) in self._windows(steps, x):
            if not rows.start:  # where the state is not yet drawn
                noise = noise + action @ self.covariance @ action.swapaxes(1, 2)
            eta, state = np.split(
                action @ state + sizes * normals(noise), [len(steps[rows])], axis=1
            )
            eta -= drags[:, rows, None]
            responses = self._responses(eta, rng, forecast, rows).swapaxes(0, 1)
            yield responses.reshape(len(responses), -1) * is_open[rows, None]

    def _responses(
        self, eta: Array, rng: np.random.Generator, forecast: Forecast, rows: slice
    ) -> Array:
        if self.sizes is not None:
            return (rng.logistic(size=eta.shape) < eta).astype(np.float64)
        if isinstance(forecast, CountForecast):
            size = self.fit.values[:, :1, None] ** -2
            rates = np.exp(np.minimum(eta, forecast.largest_etas[rows, None])) / size
            rates *= rng.standard_gamma(size, eta.shape)
            return rng.poisson(np.minimum(rates, _LARGEST_RATE)).astype(np.float64)
        if isinstance(forecast, ScaledForecast):
            values = forecast.units[rows, None] * restored(eta, self.fit.scales[:, None, None])
            return self._tidied(np.clip(values, *forecast.limits[:, rows, None]))
        return np.full(eta.shape, self.rows.y[0])


def _roots(covariance: Array) -> Array:
    """Return Cholesky factors of matrices that may be singular, which a change of unit scales."""
    variances = np.einsum("nii->ni", covariance)
    sds = np.sqrt(np.maximum(variances, 0.0))
    units = np.where(sds > 0, sds, 1.0)
    correlations = covariance / units[:, :, None] / units[:, None]
    least = np.minimum(np.linalg.eigvalsh(correlations)[:, :1, None], 0.0)
    return sds[:, :, None] * np.linalg.cholesky(
        correlations + (1e-8 - 2 * least) * np.eye(len(units[0]))
    )


def _at_new_level(
    fit: SeriesFit, rows: Rows, means: Matrix, covariance: Array
) -> tuple[Matrix, Array]:
    """Add the shifts' coefficients to the level. At some nodes, one that is very recent passes."""
    if not len(fit.shifts):
        return means, covariance
    n_nodes, width = means.shape
    half_life = max(_HALF_LIFE_IN_YEARS * fit.structure.steps_a_year, _LEAST_HALF_LIFE)
    chances = 0.5 ** (1 + (rows.steps[-1] - fit.shifts) / half_life)
    # The multiples of the golden ratio spread those nodes evenly over the scales.
    ranks = np.argsort(np.argsort(golden_points(n_nodes + 1)[1:]))
    folding = np.tile(np.eye(width - len(fit.shifts), width), (n_nodes, 1, 1))
    folding[:, 0, -len(fit.shifts) :] = (ranks[:, None] + 0.5) / n_nodes > chances
    return (folding @ means[:, :, None])[:, :, 0], folding @ covariance @ folding.swapaxes(1, 2)


def recent_weights(n: int, steps_a_year: float) -> Vector:
    """Return the weight that each of n errors has in the size of the noise. They add up to 1."""
    recent = _YEARLY_DISCOUNT ** (np.arange(n)[::-1] / np.sqrt(max(steps_a_year, 1.0)))
    return np.asarray(_RECENT_SHARE * recent / recent.sum() + (1 - _RECENT_SHARE) / n)


def _of_amounts(fit: SeriesFit, rows: Rows) -> Outlook:
    """Filter the response and the regressors alike, and then regress the one on the others."""
    columns = np.hstack([Scales.of(rows.y).columns(rows.y), rows.shifted(fit.shifts).x])
    white = kalman.whitened(kalman.updates(fit.system, rows.steps), columns)
    nodes, of_x = np.arange(len(fit.scales)), slice(len(NAMES), None)
    y, x = white.innovations[nodes, :, fit.scales, None], white.innovations[:, :, of_x]
    slopes, of_slopes = regression.coefficients(x, y, fit.column_sds)
    errors = (y - x @ slopes)[:, :, 0]

    # Given the coefficients, the state's mean is that for the response less theirs for x.
    identity = np.broadcast_to(np.eye(x.shape[2]), of_slopes.shape)
    per_slope = np.concatenate([-white.means[:, :, of_x], identity], axis=1)
    means, covariance = (
        (per_slope @ slopes)[:, :, 0],
        per_slope @ of_slopes @ per_slope.swapaxes(1, 2),
    )
    n_states = white.means.shape[1]
    means[:, :n_states] += white.means[nodes, :, fit.scales]
    covariance[:, :n_states, :n_states] += white.covariance
    means, covariance = _at_new_level(fit, rows, means, covariance)

    weights = recent_weights(errors.shape[1], fit.structure.steps_a_year)
    penalties = np.sum((slopes[:, :, 0] / fit.column_sds) ** 2, axis=1)
    sds = np.sqrt(errors**2 @ weights + penalties / len(weights))
    surprises = np.mean(errors / np.where(sds > 0, sds, 1.0)[:, None], axis=0)
    outlook = Outlook(
        fit, rows, means, covariance, sds, float(1 / (weights @ weights)), np.append(0, surprises)
    )
    if fit.structure.response == "sizes":
        residuals = errors * fit.system.noise_variances[:, None] / np.exp(white.log_sds)
        if len(rows.y) < SIZES_FOR_TREND:  # whose level is steady, so each row has a residual
            residuals = columns.T[fit.scales] - slopes[:, :, 0] @ columns[:, of_x].T
        return replace(outlook, residuals=residuals - residuals.mean(axis=1, keepdims=True))
    own_slopes = slopes[:, : len(rows.kinds), 0]
    noise = EffectNoise.of(rows.x[1:], rows.kinds, own_slopes, errors * np.exp(white.log_sds), sds)
    return replace(outlook, effect_noise=noise)


def _with_usual_spread(sizes: Outlook, n_sizes: int) -> Outlook:
    """Lend a few sizes a usual spread. Under a t of one degree, the tail would decide the mean."""
    dof = min(sizes.dof, n_sizes - 1)
    if dof >= _LEAST_DOF:
        return sizes
    lent = (_LEAST_DOF - dof) * _USUAL_SDS[sizes.fit.scales] ** 2
    sds = np.sqrt((dof * sizes.sds**2 + lent) / _LEAST_DOF)
    return replace(sizes, sds=sds, dof=_LEAST_DOF, doubts_sameness=n_sizes == 1)


def _of_counts(fit: SeriesFit, rows: Rows) -> Outlook:
    values, node_of = np.unique(fit.values, axis=0, return_inverse=True)
    system = System(fit.structure, values)
    found, node_of = (
        filtered_rows(system, rows.shifted(fit.shifts), fit.column_sds),
        node_of.ravel(),
    )
    eta, variance = np.minimum(found.predicted, 50.0)
    mean = np.exp(eta + variance / 2)
    spread = np.sqrt(mean + mean**2 * np.expm1(variance + np.log1p(values[:, :1] ** 2)))
    if fit.structure.intermittent:
        mean = expit(eta)
        spread = np.sqrt(mean * (1 - mean))
    surprises = np.mean((rows.y - mean) / np.maximum(spread, 1e-100), axis=0)
    means, covariance = _at_new_level(fit, rows, found.means[node_of], found.covariance[node_of])
    return Outlook(fit, rows, means, covariance, np.ones(len(means)), np.inf, surprises)
