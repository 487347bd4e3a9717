"""Moving the Laplace approximation from the posterior's mode towards its mean."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.families.softmax import Softmax
from linbayes.core.linalg.arrays import Matrix, Vector, affine, is_sparse
from linbayes.core.linalg.factor import damped_cholesky, solve
from linbayes.core.posterior.scores import score_covariances
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Block, add_each

_NEAR = 1e-3  # in sds; the last step leaves about its square


def corrected_mean(objective: Objective, mode: Vector, inverse: Matrix) -> Vector:
    """The mode plus the first-order effect of the likelihood's skew. S = inverse @ inverse.T."""
    likelihood, root = objective.likelihood, objective.push(inverse)
    sums = partial(_skew, likelihood.family, likelihood.centre, objective.coefficients(mode), root)
    in_sds = -(objective.source.total(sums)[0].ravel() @ root) / 2
    if in_sds @ in_sds <= 1:
        return mode + inverse @ in_sds
    if likelihood.family.crowded:
        return mode + inverse @ np.clip(in_sds, -1.0, 1.0)
    # The expansion has overshot, so minimise the expected negative log posterior under N(m, S).
    averaged = replace(objective, likelihood=replace(likelihood, root=root))
    return _level_out(averaged, mode + inverse @ in_sds)


def _level_out(objective: Objective, start: Vector) -> Vector:
    """Newton's method on the gradient alone. A step must leave less to do, by the same Hessian."""
    here = objective.at(start, hessian=True)
    for _ in range(100):
        assert here.hessian is not None
        factor = damped_cholesky(here.hessian)
        whitened = solve(factor, here.gradient, transposed=True)
        step, left = -solve(factor, whitened), whitened @ whitened
        if left < _NEAR**2:
            return here.point + step
        for length in 0.4 ** np.arange(30):
            there = objective.at(here.point + length * step, hessian=True)
            whitened = solve(factor, there.gradient, transposed=True)
            if whitened @ whitened < left:
                break
        else:
            break
        here = there
    return here.point


def evidence_correction(objective: Objective, mode: Vector, inverse: Matrix) -> float:
    """The next term of Laplace's series for the log evidence, with more than two classes."""
    likelihood, root = objective.likelihood, objective.push(inverse)
    sums = partial(
        _cumulants,
        cast(Softmax, likelihood.family),
        likelihood.centre,
        objective.coefficients(mode),
        root,
    )
    third, fourth = objective.source.total(sums)
    skew = np.einsum("ijj->i", third)
    return float((skew @ skew - fourth) / 8 + np.sum(third**2) / 12)


def _cumulants(
    family: Softmax, centre: Vector, coefficients: Matrix, root: Matrix, block: Block
) -> tuple[Any, ...]:
    def of_piece(rows: Block) -> tuple[Any, ...]:
        by_score = root.reshape(*coefficients.shape, -1)
        loadings = np.stack([affine(rows.x, centre, part) for part in by_score], axis=1)
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight
        return family.cumulants(affine(rows.x, centre, coefficients.T).T, loadings, weight)

    return reduce(add_each, map(of_piece, block.pieces(width=root.shape[1] * len(coefficients))))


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
