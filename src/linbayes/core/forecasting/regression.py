"""The coefficients of a series' regressors and holidays, from rows that the filter has whitened."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one

REGRESSOR, HOLIDAY, NEAR_HOLIDAY, RECURRING, SHIFT = range(5)
"""The kinds of column. A regressor's has an sd of 1, and the holidays' are roots of their priors.

The last two are 1 on a date that stands out again and again, and after a shift of the level.
"""

_GAUSSIAN_SDS = np.array([5.0, 1.5, 0.5, 10.0, 100.0])  # by kind, in sds of one step's noise
_COUNT_SDS = np.array([1.0, 0.4, 0.15, 2.0, 4.0])  # on the log scale
_LOG_ODDS_SDS = np.array([2.0, 0.4, 0.15, 2.0, 4.0])
_TAIL = 3.0  # the degrees of freedom of each coefficient's t prior
_ROUNDS = 25
_GROWS = 2.5  # standard errors


def count_sds(kinds: Indices, *, log_odds: bool) -> Vector:
    """Return the prior sd of each column's coefficient, for counts or for whether there is any."""
    return (_LOG_ODDS_SDS if log_odds else _COUNT_SDS)[kinds]


class RegressionCoefficients(NamedTuple):
    """Their posterior at each node, with the covariance in units of the scale's square."""

    means: Array  # (nodes, columns, responses)
    covariance: Array


def coefficients(x: Array, y: Array, sds: Vector) -> RegressionCoefficients:
    """Regress whitened responses on whitened columns. Both are (nodes, rows, any)."""
    scaled = x * sds
    inverse = np.linalg.inv(scaled.swapaxes(1, 2) @ scaled + np.eye(len(sds)))
    covariance = sds[:, None] * inverse * sds
    return RegressionCoefficients(covariance @ (x.swapaxes(1, 2) @ y), covariance)


def learned_sds(x: Matrix, y: Vector, kinds: Indices) -> Vector:
    """Return the sds of the Gaussian prior that stands in for a t prior on each coefficient.

    This is the EM algorithm. The two kinds of holiday each learn a scale, and the tails let one
    holiday shut a shop without loosening the others.
    """
    gram, with_y, squares = x.T @ x, x.T @ y, y @ y
    scales, fixed = _GAUSSIAN_SDS**2, [REGRESSOR, RECURRING, SHIFT]
    variances, is_seen = scales[kinds], np.diag(gram) > 0
    for _ in range(_ROUNDS if len(kinds) and squares > 0 else 0):
        covariance = np.linalg.inv(gram + np.diag(1 / variances))
        means = covariance @ with_y
        noise = max(squares - with_y @ means, 1e-12 * squares) / len(y)
        moments = means**2 / noise + np.diag(covariance)
        weights = (_TAIL + 1) / (_TAIL + moments / scales[kinds])
        sums = np.bincount(kinds, is_seen * weights * moments, len(scales))
        scales = (sums + _GAUSSIAN_SDS**2) / (np.bincount(kinds, is_seen, len(scales)) + 1)
        scales[fixed] = _GAUSSIAN_SDS[fixed] ** 2
        variances = scales[kinds] / np.where(kinds == SHIFT, 1.0, weights)
    return np.sqrt(variances)


class EffectNoise(NamedTuple):
    """The further noise of a row whose regressors do much, as in a heat wave or a promotion.

    Its variance is a rate times the square of their effect, beyond the usual such square.
    """

    slopes: Matrix  # (nodes, columns), and 0 for holidays
    usual: Matrix  # (nodes, 1)
    rates: Matrix  # likewise, in units of the scale's square

    @staticmethod
    def of(
        x: Matrix, kinds: Indices, slopes: Matrix, errors: Matrix, sds: Vector
    ) -> EffectNoise | None:
        """Regress the squared errors on the squared effects, if Koenker's test says they grow."""
        slopes = slopes * np.isin(kinds, [REGRESSOR, RECURRING])
        if not slopes.any() or not sds.all():
            return None
        effects, squares = (slopes @ x.T) ** 2, (errors / sds[:, None]) ** 2
        usual = effects.mean(axis=1, keepdims=True)
        effects, squares = effects - usual, squares - squares.mean(axis=1, keepdims=True)
        products, spreads = np.sum(effects * squares, axis=1), np.sum(effects**2, axis=1)
        grows = products * np.sqrt(len(x)) > _GROWS * np.sqrt(spreads * np.sum(squares**2, axis=1))
        grows &= spreads > 1e-12 * len(x) * usual[:, 0] ** 2
        return EffectNoise(slopes, usual, (grows * products / or_one(spreads))[:, None])

    def variances(self, x: Matrix) -> Matrix:
        """Return it for each node and row."""
        return self.rates * np.maximum((self.slopes @ x.T) ** 2 - self.usual, 0.0)
