"""The nearest point with no negative entry, in the metric of a covariance."""

from __future__ import annotations

import numpy as np
from scipy.linalg.lapack import dposv

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.linalg.factor import solve

_MOST_PIVOTS = 40
_ROUNDING = 1e-11  # in sds


def nearest_non_negative(points: Matrix, factor: Matrix) -> Matrix:
    """Minimise (d - p)ᵀ V⁻¹ (d - p) over d ≥ 0, for each row p of `points`.

    V = RᵀR for the upper triangular `factor` R, and has a unit diagonal. Entries at their bound
    are exactly 0.
    """
    covariance = factor.T @ factor
    nearest = points.copy()
    usually_bound = points.mean(axis=0) < 0
    for row in np.flatnonzero((points < 0).any(axis=1)):
        point = points[row]
        pivoted = _by_pivoting(point, covariance, usually_bound | (point < 0))
        nearest[row] = _by_least_squares(point, factor) if pivoted is None else pivoted
    return nearest


def _by_pivoting(point: Vector, covariance: Matrix, bound: Mask) -> Vector | None:
    """Solve d = p + V λ, with d and λ non-negative and dᵀλ = 0, from a guess of where d is 0.

    This is block principal pivoting, which changes every wrong guess at once. It takes a few steps
    where it ends at all, and otherwise the result is None.
    """
    for _ in range(_MOST_PIVOTS):
        places = np.flatnonzero(bound)
        if not len(places):
            bound = point < 0
            continue
        rows = covariance[places]
        _, multipliers, failed = dposv(rows[:, places], -point[places])
        if failed:
            return None
        moved: Vector = point + multipliers @ rows
        moved[places] = 0.0
        is_wrong = moved < -_ROUNDING
        is_wrong[places] = multipliers < 0
        if not is_wrong.any():
            return np.maximum(moved, 0.0)
        bound = bound ^ is_wrong
    return None


def _by_least_squares(point: Vector, factor: Matrix) -> Vector:
    """Solve it by Lawson and Hanson's method, which changes one guess at a time and always ends."""
    from scipy.optimize import nnls

    whitening = solve(factor, np.eye(len(point)), transposed=True)
    return np.asarray(nnls(whitening, whitening @ point, maxiter=50 * len(point))[0])
