"""Moving the Laplace approximation from the posterior's mode towards its mean."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.fits.history import History
from linbayes.core.linalg.arrays import Matrix, Vector, affine, is_sparse
from linbayes.core.posterior.scores import score_covariances
from linbayes.core.solvers.newton import newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Block


def corrected_mean(objective: Objective, mode: Vector, inverse: Matrix) -> Vector:
    """The mode plus the first-order effect of the likelihood's skew. S = inverse @ inverse.T."""
    likelihood, root = objective.likelihood, objective.push(inverse)
    sums = partial(_skew, likelihood.family, likelihood.centre, objective.coefficients(mode), root)
    in_sds = -(objective.source.total(sums)[0].ravel() @ root) / 2
    if in_sds @ in_sds <= 1:
        return mode + inverse @ in_sds
    # The expansion has overshot, so minimise the expected negative log posterior under N(m, S).
    averaged = replace(objective, likelihood=replace(likelihood, root=root))
    return newton(averaged, mode, History(), 1e-8, 100).point


def _skew(
    family: Family, centre: Vector, coefficients: Matrix, root: Matrix, block: Block
) -> tuple[Matrix]:
    """The gradient of trace(Hessian @ S), with S held fixed."""
    total = np.zeros_like(coefficients)
    for rows in block.pieces(width=root.shape[1] * len(coefficients)):
        x, covariances = rows.x, score_covariances(rows.x, centre, root)
        pulls = family.skew(
            rows.y, rows.plus_offset(affine(x, centre, coefficients.T)).T, covariances
        ).T
        pulls = pulls if rows.weight is None else pulls * rows.weight[:, None]
        sums = pulls.sum(axis=0)
        total[:, 0] += sums
        total[:, 1:] += (
            (x.T @ pulls).T - np.outer(sums, centre) if is_sparse(x) else pulls.T @ (x - centre)
        )
    return (total,)
