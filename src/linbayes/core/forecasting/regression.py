"""The coefficients of a series' regressors and holidays, from rows that the filter has whitened."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector

REGRESSOR, HOLIDAY, NEAR_HOLIDAY = range(3)
"""The kinds of column. A regressor's has an sd of 1, and the others' are roots of their priors."""

_GAUSSIAN_SDS = np.array([5.0, 1.5, 0.5])  # by kind, in sds of one step's noise
_COUNT_SDS = np.array([1.0, 0.4, 0.15])  # on the log scale
_TAIL = 3.0  # the degrees of freedom of each coefficient's t prior
_ROUNDS = 25


def first_sds(kinds: Indices, *, counts: bool) -> Vector:
    """Return the prior sd of each column's coefficient, before the rows have a say in it."""
    return (_COUNT_SDS if counts else _GAUSSIAN_SDS)[kinds]


class Coefficients(NamedTuple):
    """Their posterior at each node, with the covariance in units of the scale's square."""

    means: Array  # (nodes, columns, responses)
    covariance: Array


def coefficients(x: Array, y: Array, sds: Vector) -> Coefficients:
    """Regress whitened responses on whitened columns. Both are (nodes, rows, any)."""
    scaled = x * sds
    inverse = np.linalg.inv(scaled.swapaxes(1, 2) @ scaled + np.eye(len(sds)))
    covariance = sds[:, None] * inverse * sds
    return Coefficients(covariance @ (x.swapaxes(1, 2) @ y), covariance)


def learned_sds(x: Matrix, y: Vector, kinds: Indices) -> Vector:
    """Return the sds of the Gaussian prior that stands in for a t prior on each coefficient.

    This is the EM algorithm. The two kinds of holiday each learn a scale, and the tails let one
    holiday shut a shop without loosening the others.
    """
    gram, with_y, squares = x.T @ x, x.T @ y, y @ y
    scales = _GAUSSIAN_SDS**2
    variances, is_seen = scales[kinds], np.diag(gram) > 0
    for _ in range(_ROUNDS if len(kinds) and squares > 0 else 0):
        covariance = np.linalg.inv(gram + np.diag(1 / variances))
        means = covariance @ with_y
        noise = max(squares - with_y @ means, 1e-12 * squares) / len(y)
        moments = means**2 / noise + np.diag(covariance)
        weights = (_TAIL + 1) / (_TAIL + moments / scales[kinds])
        sums = np.bincount(kinds, is_seen * weights * moments, len(scales))
        scales = (sums + _GAUSSIAN_SDS**2) / (np.bincount(kinds, is_seen, len(scales)) + 1)
        scales[REGRESSOR] = _GAUSSIAN_SDS[REGRESSOR] ** 2
        variances = scales[kinds] / weights
    return np.sqrt(variances)
