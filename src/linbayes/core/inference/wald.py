"""Tests of several coefficients at once."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, qr, svd
from scipy.special import chdtrc, fdtrc

from linbayes.core.linalg.arrays import Matrix, dense, or_one, row_squares
from linbayes.core.linalg.factor import solve, triangularise
from linbayes.core.linalg.span import OUTSIDE
from linbayes.core.posterior.predictor import Predictor


class Test(NamedTuple):
    df: int
    chi_square: float
    denominator: float  # degrees of freedom

    @property
    def p_value(self) -> float:
        if math.isinf(self.denominator):
            return float(chdtrc(self.df, self.chi_square))
        return float(fdtrc(self.df, self.denominator, self.chi_square / max(self.df, 1)))


def _estimable(predictor: Predictor, slopes: Matrix) -> Matrix:
    """The combinations of these rows that the data determines, as orthonormal columns."""
    if predictor.unseen is None or not len(slopes):
        return np.eye(len(slopes))
    whole, outside = predictor.unseen.outside(slopes)
    sizes = or_one(np.sqrt(row_squares(whole)))
    left, values, _ = svd(outside / sizes[:, None])
    return qr(left[:, int((values > OUTSIDE**0.5).sum()) :] / sizes[:, None], mode="economic")[0]


def _for_all_scores(predictor: Predictor, slopes: Matrix) -> Matrix:
    return dense(np.kron(np.eye(len(predictor.centred)), np.pad(slopes, ((0, 0), (1, 0)))))


def wald(predictor: Predictor, tested: Matrix, absent: Matrix) -> Test:
    """That the sums of slopes in `tested` are zero, in the model where those in `absent` are."""
    given, both = _estimable(predictor, absent), np.vstack([absent, tested])
    if predictor.unseen is not None:
        every = _estimable(predictor, both)
        inner = np.pad(given, ((0, len(tested)), (0, 0))).T @ every
        tested = (every @ null_space(inner) if inner.size else every).T @ both
        absent = given.T @ absent
    absent, tested = (_for_all_scores(predictor, rows) for rows in (absent, tested))
    rows = np.vstack([absent, tested])
    loadings = rows @ predictor.root
    factor, sizes = triangularise(loadings.T), np.sqrt(row_squares(loadings))
    # Few clusters leave a covariance of too low a rank for many coefficients at once.
    if not len(tested) or len(factor) < len(rows) or (factor.diagonal() <= 1e-11 * sizes).any():
        return Test(len(tested), math.nan, math.inf)
    return _of_whitened(predictor, solve(factor, rows, transposed=True)[len(absent) :])


def smooth_test(predictor: Predictor, curve: Matrix, edf: float) -> Test:
    """That a curve is flat, in its `edf` least certain directions, which the penalty spares."""
    rows = _for_all_scores(predictor, curve - curve.mean(axis=0))
    left, values, _ = svd(rows @ predictor.root, full_matrices=False)
    rank = min(math.ceil(edf - 0.05), int((values > 1e-7 * values[0]).sum()))
    if not rank:
        return Test(0, math.nan, math.inf)
    return _of_whitened(predictor, (left[:, :rank] / values[:rank]).T @ rows)


def _of_whitened(predictor: Predictor, rows: Matrix) -> Test:
    z = rows @ predictor.centred.ravel()
    return Test(len(z), float(z @ z), predictor.spread(predictor.padded(rows)).joint_dof())
