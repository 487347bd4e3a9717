"""Moving the Laplace approximation from the posterior's mode towards its mean."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.arrays import Matrix, Vector, affine, is_sparse, log_softmax
from linbayes.core.blocks import Block
from linbayes.core.logistic.objective import Objective
from linbayes.core.logistic.scores import score_covariances
from linbayes.core.logistic.solvers import History, newton


def corrected_mean(objective: Objective, mode: Vector, inverse: Matrix) -> Vector:
    """The mode plus the first-order effect of the likelihood's skew. S = inverse @ inverse.T."""
    likelihood, root = objective.likelihood, objective.push(inverse)
    sums = partial(_skew, likelihood.centre, likelihood.coding, objective.coefficients(mode), root)
    in_sds = -(likelihood.source.total(sums)[0].ravel() @ root) / 2
    if in_sds @ in_sds <= 1:
        return mode + inverse @ in_sds
    # The expansion has overshot, so minimise the expected negative log posterior under N(m, S).
    averaged = replace(objective, likelihood=replace(likelihood, root=root))
    return newton(averaged, mode, History(), 1e-8, 100).point


def _skew(
    centre: Vector, coding: Matrix, coefficients: Matrix, root: Matrix, block: Block
) -> tuple[Matrix]:
    """The gradient of trace(Hessian @ S), with S held fixed."""
    total = np.zeros_like(coefficients)
    for span, x in block.tiles(width=root.shape[1] * len(coefficients)):
        p = np.exp(log_softmax(affine(x, centre, coefficients.T) @ coding.T))
        covariances = score_covariances(x, centre, root)
        # Each class's score less the average score, and the variance of that difference.
        gaps = coding - (p @ coding)[:, None, :]
        variances = ((gaps @ covariances) * gaps).sum(axis=2)
        pulls = ((p * variances)[:, :, None] * gaps).sum(axis=1)
        pulls = pulls if block.weight is None else pulls * block.weight[span, None]
        sums = pulls.sum(axis=0)
        total[:, 0] += sums
        total[:, 1:] += (
            (x.T @ pulls).T - np.outer(sums, centre) if is_sparse(x) else pulls.T @ (x - centre)
        )
    return (total,)
