"""A series' outlook is the posterior of its last state, from which all its forecasts follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit

from linbayes.common.arrays import Array, Mask, Matrix, Vector
from linbayes.core.forecasting import kalman, regression
from linbayes.core.forecasting.counts import filtered_counts
from linbayes.core.forecasting.fitting import Rows, SeriesFit
from linbayes.core.forecasting.predictive import (
    CountForecast,
    Forecast,
    IntermittentForecast,
    ScaledForecast,
)
from linbayes.core.forecasting.scales import NAMES, Scales, restored
from linbayes.core.forecasting.seasons import are_counts
from linbayes.core.forecasting.structure import System, Window
from linbayes.core.inference.sums import DrawnPredictive

DRAWS_A_NODE = 256

# The noise of real series changes in size. So most of its estimate weighs a row by a power of its
# age, as West and Harrison's discount does. Both were chosen with the trend's prior.
_RECENT_SHARE, _YEARLY_DISCOUNT = 0.8, 0.8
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

    @staticmethod
    def of(fit: SeriesFit, rows: Rows) -> Outlook:
        kept = rows[fit.kept(len(rows.y))]
        if fit.sizes is not None:
            occurrences, sizes = kept.in_two_parts()
            return replace(_of_counts(fit, occurrences), sizes=_of_amounts(fit.sizes, sizes))
        return _of_counts(fit, kept) if fit.structure.counts else _of_amounts(fit, kept)

    @cached_property
    def _scales(self) -> Scales:
        return Scales.of(self.rows.y)

    def _windows(self, steps: Vector) -> Iterator[tuple[slice, Window]]:
        """Yield the windows from the last row through these positions."""
        offsets = np.diff(steps, prepend=self.rows.steps[-1])
        window, made_for = None, np.zeros(0)
        for start in range(0, len(steps), _WINDOW):
            rows = slice(start, start + _WINDOW)
            if window is None or not np.array_equal(made_for, offsets[rows]):
                window, made_for = self.fit.system.window(offsets[rows].cumsum()), offsets[rows]
            yield rows, window

    def _with_coefficients(self, window: Window, x: Matrix) -> Window:
        """Extend a window's state by the coefficients, which never change."""
        (n_nodes, size, n_states), n_columns = window.action.shape, x.shape[1]
        action = np.zeros((n_nodes, size + n_columns, n_states + n_columns))
        action[:, :size, :n_states] = window.action
        action[:, : len(x), n_states:], action[:, size:, n_states:] = x, np.eye(n_columns)
        return Window(action, np.pad(window.noise, ((0, 0), (0, n_columns), (0, n_columns))))

    def forecast(self, steps: Vector, x: Matrix, is_open: Mask) -> Forecast:
        """Return the distribution at each of these later positions. It is 0 where not open."""
        means, variances = np.empty((2, len(self.means), len(steps)))
        state, covariance = self.means[:, :, None], self.covariance
        for rows, window in self._windows(steps):
            (action, noise), n = self._with_coefficients(window, x[rows]), len(steps[rows])
            mean, joint = action @ state, action @ covariance @ action.swapaxes(1, 2) + noise
            means[:, rows], variances[:, rows] = mean[:, :n, 0], np.einsum("nii->ni", joint)[:, :n]
            state, covariance = mean[:, n:], joint[:, n:, n:]
        sds, y = np.sqrt(variances) * self.sds[:, None], self.rows.y
        if self.sizes is not None:
            return IntermittentForecast.of(means, sds, self.sizes.forecast(steps, x, is_open))
        if self.fit.structure.counts:
            return CountForecast(is_open, means, sds, self.fit.values[:, :1] ** -2)
        if not np.ptp(y):
            certain = y[0] * is_open[:, None]
            return DrawnPredictive(certain[:, 0], certain, certain)
        scales, unit = self.fit.scales[:, None], self._scales.unit
        return ScaledForecast(is_open, means, sds, self.dof, scales, unit, self._tidied)

    def _tidied(self, y: Array) -> Array:
        """Keep values whole if the rows all were counts, and not negative if none of those was."""
        if self.rows.y.min() < 0:
            return y
        if not are_counts(self.rows.y):
            return np.maximum(y, 0.0)
        return np.rint(np.maximum(y, float(self.fit.structure.response == "sizes")))

    def paths(self, steps: Vector, x: Matrix, is_open: Mask) -> Iterator[Matrix]:
        """Yield seeded joint draws of the responses, some positions at a time: (rows, draws)."""
        own = self._own_paths(steps, x, is_open)
        return (
            own
            if self.sizes is None
            else map(np.multiply, own, self.sizes.paths(steps, x, is_open))
        )

    def _own_paths(self, steps: Vector, x: Matrix, is_open: Mask) -> Iterator[Matrix]:
        # The two parts of an intermittent series must not share their random numbers.
        rng, n_nodes = np.random.default_rng(int(self.sizes is None)), len(self.means)

        def normals(covariance: Array) -> Array:
            half = rng.standard_normal((*covariance.shape[:2], DRAWS_A_NODE // 2))
            draws = _roots(covariance) @ half
            return np.concatenate([draws, -draws], axis=2)

        sizes = self.sds[:, None, None] * np.ones((n_nodes, 1, DRAWS_A_NODE))
        if np.isfinite(self.dof):
            sizes /= np.sqrt(rng.chisquare(self.dof, sizes.shape) / self.dof)
        state = self.means[:, :, None] + sizes * normals(self.covariance)
        for rows, window in self._windows(steps):
            drawn = self._with_coefficients(window, x[rows]).action @ state
            drawn[:, : window.noise.shape[1]] += sizes * normals(window.noise)
            eta, state = np.split(drawn, [len(steps[rows])], axis=1)
            responses = self._responses(eta, rng).swapaxes(0, 1)
            yield responses.reshape(len(responses), -1) * is_open[rows, None]

    def _responses(self, eta: Array, rng: np.random.Generator) -> Array:
        if self.sizes is not None:
            return (rng.logistic(size=eta.shape) < eta).astype(np.float64)
        if self.fit.structure.counts:
            size = self.fit.values[:, :1, None] ** -2
            rates = np.exp(np.minimum(eta, np.log(_LARGEST_RATE))) / size
            rates *= rng.standard_gamma(size, eta.shape)
            return rng.poisson(np.minimum(rates, _LARGEST_RATE)).astype(np.float64)
        if not np.ptp(self.rows.y):
            return np.full(eta.shape, self.rows.y[0])
        return self._tidied(self._scales.unit * restored(eta, self.fit.scales[:, None, None]))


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


def _of_amounts(fit: SeriesFit, rows: Rows) -> Outlook:
    """Filter the response and the regressors alike, and then regress the one on the others."""
    columns = np.hstack([Scales.of(rows.y).columns(rows.y), rows.x])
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

    ages = np.arange(errors.shape[1])[::-1] / np.sqrt(max(fit.structure.steps_a_year, 1.0))
    recent = _YEARLY_DISCOUNT**ages
    weights = _RECENT_SHARE * recent / recent.sum() + (1 - _RECENT_SHARE) / len(ages)
    penalties = np.sum((slopes[:, :, 0] / fit.column_sds) ** 2, axis=1)
    sds = np.sqrt(errors**2 @ weights + penalties / len(ages))
    surprises = np.mean(errors / np.where(sds > 0, sds, 1.0)[:, None], axis=0)
    return Outlook(
        fit, rows, means, covariance, sds, 1 / (weights @ weights), np.append(0, surprises)
    )


def _of_counts(fit: SeriesFit, rows: Rows) -> Outlook:
    values, node_of = np.unique(fit.values, axis=0, return_inverse=True)
    system = System(fit.structure, values)
    offsets, node_of = np.zeros(len(rows.y)), node_of.ravel()
    found = filtered_counts(system, rows.steps, rows.y, offsets, rows.x, fit.column_sds)
    eta, variance = np.minimum(found.predicted, 50.0)
    mean = np.exp(eta + variance / 2)
    spread = np.sqrt(mean + mean**2 * np.expm1(variance + np.log1p(values[:, :1] ** 2)))
    if fit.structure.intermittent:
        mean = expit(eta)
        spread = np.sqrt(mean * (1 - mean))
    surprises = np.mean((rows.y - mean) / np.maximum(spread, 1e-100), axis=0)
    means, covariance = found.means[node_of], found.covariance[node_of]
    return Outlook(fit, rows, means, covariance, np.ones(len(means)), np.inf, surprises)
