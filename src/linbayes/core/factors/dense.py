"""Factors of models without groupings, from a whole matrix or from the rows themselves."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.factors.cholesky.cross_products import CrossProducts
from linbayes.core.factors.cholesky.elimination import Elimination, LevelTree
from linbayes.core.factors.cholesky.factor import CholeskyFactor, WhitenedStep
from linbayes.core.factors.cholesky.gaussians import BlockGaussians
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.factors.protocol import Factor, Gaussians, Information, Step
from linbayes.core.priors.roots import Roots


def plain_information(hessians: Array) -> Information:
    """Return the information that is these matrices, one for each node."""
    return CrossProducts(hessians)


def plain_gaussians(means: Matrix, roots: Array) -> Gaussians:
    """Return the Gaussians means + roots @ ξ, for roots of shape (nodes, coefficients, normals)."""
    return BlockGaussians(Coefficients(means), roots, LevelTree((), ()))


def factor_of_rows(roots: Roots, rows: Matrix) -> tuple[Factor, Step, Vector]:
    """Factor by QR of [X L, y] over [√D, 0], which keeps the digits of a close fit.

    `rows` is [X, y], or any matrix with the same cross-products. The other results are the step
    from 0 to the posterior mean, and the penalised sum of squares.
    """
    prior = ArrangedPrior(roots)
    n_rows, size = len(rows), len(prior.dense_precision)
    stacked = np.zeros((len(roots), n_rows + size + 1, size + 1))
    stacked[:, :n_rows, :size] = prior.dense_transposed_times(rows.T[None, :-1]).swapaxes(1, 2)
    stacked[:, :n_rows, size] = rows[:, -1]
    stacked[:, n_rows:-1, :size] = np.diag(prior.dense_precision)
    upper = np.asarray(np.linalg.qr(stacked, mode="r"))
    factor = CholeskyFactor(prior, list(upper[:, :size, :size]), Elimination(LevelTree((), ()), ()))
    step = WhitenedStep(factor, Coefficients(upper[:, :size, size]))
    return factor, step, upper[:, size, size] ** 2
