"""This module holds Wald tests of several coefficients at once."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import null_space, qr, svd
from scipy.special import betaincinv, chdtrc, fdtrc

from linbayes.common.arrays import Matrix, dense, or_one, row_squares
from linbayes.core.linalg.factor import solve, triangularise
from linbayes.core.linalg.span import OUTSIDE
from linbayes.core.posterior.classical import satterthwaite_of
from linbayes.core.posterior.predictor import Predictor


class WaldTest(NamedTuple):
    """A Wald statistic with its degrees of freedom. The F statistic is chi_square / df."""

    df: float
    chi_square: float
    denominator: float  # the degrees of freedom of the error; if finite, the test is an F test

    @property
    def p_value(self) -> float:
        if math.isinf(self.denominator):
            return float(chdtrc(self.df, self.chi_square))
        return float(fdtrc(self.df, self.denominator, self.chi_square / (self.df or 1)))


def _estimable(predictor: Predictor, slopes: Matrix) -> Matrix:
    """Return the estimable combinations of these sums of slopes, as orthonormal columns."""
    if predictor.null_space is None or not len(slopes):
        return np.eye(len(slopes))
    whole, outside = predictor.null_space.outside(slopes)
    sizes = or_one(np.sqrt(row_squares(whole)))
    left, values, _ = svd(outside / sizes[:, None])
    return qr(left[:, int((values > OUTSIDE**0.5).sum()) :] / sizes[:, None], mode="economic")[0]


def _for_each_predictor(predictor: Predictor, slopes: Matrix) -> Matrix:
    """Turn weights on the slopes into weights on the dense coefficients, once for each class."""
    after = predictor.centred.shape[1] - 1 - slopes.shape[1]
    return dense(np.kron(np.eye(len(predictor.centred)), np.pad(slopes, ((0, 0), (1, after)))))


def wald(predictor: Predictor, tested: Matrix, absent: Matrix) -> WaldTest:
    """Test that the sums of slopes in `tested` are zero, given that those in `absent` are.

    Each row of the two holds the weights of one sum. For estimates b with covariance V, the
    statistic is bᵀV⁻¹b of both sets, less that of `absent`.
    """
    if predictor.null_space is not None:
        # Only the estimable combinations count: those of both sets, beyond those of `absent`.
        given = _estimable(predictor, absent)
        both = np.vstack([absent, tested])
        every = _estimable(predictor, both)
        inner = np.pad(given, ((0, len(tested)), (0, 0))).T @ every
        tested = (every @ null_space(inner) if inner.size else every).T @ both
        absent = given.T @ absent
    absent, tested = (_for_each_predictor(predictor, rows) for rows in (absent, tested))
    rows = np.vstack([absent, tested])
    loadings = rows @ predictor.root
    factor = triangularise(loadings.T)
    sizes = np.sqrt(row_squares(loadings))
    # Few clusters leave a covariance of too low a rank for many coefficients at once.
    if not len(tested) or len(factor) < len(rows) or (factor.diagonal() <= 1e-11 * sizes).any():
        return WaldTest(len(tested), math.nan, math.inf)
    return _test_whitened(predictor, solve(factor, rows, transposed=True)[len(absent) :])


def smooth_test(predictor: Predictor, curve: Matrix, rank: float, residual_dof: float) -> WaldTest:
    """Test that a curve is zero, in its least certain directions, which the penalty spares.

    This is Wood's test (Biometrika, 2013). A fractional rank blends its last two directions so
    that the statistic keeps the mean and variance of a chi-square. The blend has two signs, and
    the p-value is the mean of theirs. The rank already allows for the smoothness being estimated.
    """
    rows = _for_each_predictor(predictor, curve)
    unadjusted = _before_kenward_roger(predictor, rows)
    loadings = rows @ predictor.root if unadjusted is None else unadjusted
    left, values, _ = svd(loadings, full_matrices=False)
    rank = min(max(rank, 1.0), float((values > 1e-7 * values[0]).sum()))
    if not rank:
        return WaldTest(0, math.nan, math.inf)
    count = math.ceil(rank)
    whitened = (left[:, :count] / values[:count]).T @ rows
    if unadjusted is not None:
        whitened = solve(triangularise((whitened @ predictor.root).T), whitened, transposed=True)
    z = whitened @ predictor.centred.ravel()
    fraction = rank - (count - 1)
    dof = min(
        predictor.error_distribution(predictor.padded(whitened)).dof_given_smoothness(),
        residual_dof,
    )
    plain = float(z[:-1] @ z[:-1] + fraction * z[-1] ** 2)
    blend = math.sqrt(2 * fraction * (1 - fraction)) * float(z[-2:].prod())
    p_value = (
        WaldTest(rank, plain + blend, dof).p_value + WaldTest(rank, plain - blend, dof).p_value
    ) / 2
    if p_value < 1e-300:
        return WaldTest(rank, plain - abs(blend), dof)
    share = float(betaincinv(dof / 2, rank / 2, p_value))  # the F whose p-value that is
    return WaldTest(rank, dof * (1 - share) / share, dof)


def _before_kenward_roger(predictor: Predictor, rows: Matrix) -> Matrix | None:
    """Return a root of some sums' covariance before that adjustment, or None if there was none.

    The adjustment widens a curve's bends the most, so it would pass them off as the directions that
    the penalty spares.
    """
    posterior = predictor.as_mixture
    nodes = satterthwaite_of(posterior)
    if posterior is None or nodes is None or not nodes.start:
        return None
    return np.asarray(rows @ posterior.gaussians.plain_root(rows.shape[1])[nodes.start])


def _test_whitened(predictor: Predictor, rows: Matrix) -> WaldTest:
    """Test that some uncorrelated sums of unit variance, with these weights, are all zero."""
    z = rows @ predictor.centred.ravel()
    factor, denominator = _kenward_roger(predictor, rows) or (1.0, _denominator(predictor, rows))
    return WaldTest(len(z), factor * float(z @ z), denominator)


def _kenward_roger(predictor: Predictor, rows: Matrix) -> tuple[float, float] | None:
    """Return Kenward and Roger's factor on an F statistic, and its error degrees of freedom.

    They match the statistic's first two moments, and are exact for Hotelling's test and for a
    balanced analysis of variance. The result is None for other errors, for one sum, whose test is
    its t, and where so little is known of the variances that no F has those moments.
    """
    posterior, q = predictor.as_mixture, len(rows)
    nodes = satterthwaite_of(posterior)
    if posterior is None or nodes is None or not nodes.start or posterior.imputations or q == 1:
        return None
    loadings = rows @ posterior.gaussians.plain_root(rows.shape[1])
    covariances = loadings @ loadings.swapaxes(1, 2)
    changes = np.linalg.solve(covariances[nodes.start], nodes.changes(covariances))
    a1 = float((np.einsum("aii->a", changes) ** 2).sum())
    a2 = float(np.einsum("aij,aji->", changes, changes))
    if a2 < 1e-12:
        return None
    b = (a1 + 6 * a2) / (2 * q)
    g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
    v0, v1, v2 = 1 + np.array([g, g - q, g - q - 2]) * b / (3 * q + 2 * (1 - g))
    inverse_mean = 1 - a2 / q
    if max(abs(inverse_mean), abs(v1)) < 1e-3:  # at 2 degrees of freedom, both tend to 0
        return 1.0, 2.0
    dof = 4 + (q + 2) * v2 / ((inverse_mean / v1) ** 2 * v0 - v2)
    factor = dof * inverse_mean / (dof - 2)
    return (float(factor), float(dof)) if dof > 0 and factor > 0 else None


def _denominator(predictor: Predictor, rows: Matrix) -> float:
    """Return the error degrees of freedom of a test of these uncorrelated sums of unit variance.

    They are lmerTest's (Fai and Cornelius, 1996): the F has the mean of its squared t's, each on
    its own Satterthwaite's degrees of freedom. lmerTest picks those t's by the coding of the term.
    Here they are the directions whose variance is best and worst known, which no coding changes.
    """
    posterior = None if predictor.as_mixture is None else predictor.as_mixture.for_errors
    nodes = satterthwaite_of(posterior)
    if posterior is None or nodes is None or not nodes.tests_by_axis or posterior.stretch:
        return predictor.error_distribution(predictor.padded(rows)).joint_dof()
    loadings = rows @ posterior.gaussians.plain_root(rows.shape[1])
    changes = nodes.changes(loadings @ loadings.swapaxes(1, 2))
    directions = np.linalg.eigh((changes @ changes).sum(axis=0))[1].T
    dofs = np.atleast_1d(predictor.error_distribution(predictor.padded(directions @ rows)).dof)
    if dofs.min() <= 2:  # a squared t then has no mean
        return min(float(dofs.mean()), 2.0)
    return 2 + 1 / float(np.mean(1 / (dofs - 2)))
