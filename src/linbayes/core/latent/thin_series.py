"""The refusal of a series in several classes, if its times have too few rows for Laplace's method.

Quadrature needs independent levels, and expectation propagation one predictor, so neither can mend
it. The next term of Laplace's expansion says how far the hyperparameters would move if one could.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.families.family import Family
from linbayes.core.families.response import CLASS
from linbayes.core.fits.strategy import Approximation
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.several import lower_roots
from linbayes.core.latent.correction import skew_gradient
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

_TOLERATED, _TOLERATED_SHARE = 0.75, 0.05  # a bias: in standard errors, and as a share of an sd
_LOOSE = 0.33  # a standard error of a log sd, past which the rows hardly show a series at all
_STEP = 0.5  # of differences, in standard errors
_POINTS = 32  # of the rule that averages a row's loss over its predictors


def require_rows_along_paths(problem: FamilyEvidence, mode: Mode) -> None:
    """Refuse a model of several classes if Laplace's approximation would shrink its series."""
    family, layout = problem.family, problem.layout
    if not layout.paths or family.response is not CLASS or family.n_predictors == 1:
        return
    if _misleads(problem, mode):
        names = " and ".join(series.name for series in layout.paths)
        raise InputError(
            f"The path {names} moves far between times that have few rows each. With ordered "
            "classes, or more than two, its sd and the slopes would come out too small. Merge the "
            "classes into two and use a logistic model, or round the times so that each has ten "
            "rows or more."
        )


def _misleads(problem: FamilyEvidence, mode: Mode) -> bool:
    """Say whether the hyperparameters' mode is far from that of a more exact integral."""
    laplace = problem.as_kind(FamilyEvidence).using(Approximation.LAPLACE)
    axes = Proposal.around(mode, problem.is_sd).axes.T
    errors = np.linalg.norm(axes[:, problem.is_sd], axis=1)
    if not (known := errors < _LOOSE).any():
        return False
    points = mode.point + _STEP * np.vstack([axes[known], -axes[known]])
    terms = np.concatenate([_next_term(laplace, batch) for batch in laplace.batches(points)])
    # Along axes of one standard error each, the gradient is Newton's step.
    step = np.subtract(*np.split(terms, 2)) / (2 * _STEP)
    in_log_sds = np.abs(step @ axes[known])[problem.is_sd].max()
    return bool(np.linalg.norm(step) > _TOLERATED and in_log_sds > _TOLERATED_SHARE)


def _next_term(problem: FamilyEvidence, points: Matrix) -> Vector:
    """Return what Laplace's log evidence lacks, from the loss's third and fourth derivatives."""
    solution = problem.solve(points, np.zeros(len(points)), 1e-4)
    family = problem.family.at(problem.dispersions(points)[:, None])
    # The dense coefficients are held, as a Gaussian would let cut points cross.
    gaussians = solution.gaussians.given_plain(problem.structure.n_columns)
    (skew,) = problem.rows.total(len(points), partial(skew_gradient, family, gaussians, True))
    (excess,) = problem.rows.total(len(points), partial(_excess_loss, family, gaussians))
    return np.asarray(solution.factor.solve(skew).squared_length / 2 - excess)


def _excess_loss(
    family: Family, gaussians: Gaussians, designs: Designs, rows: Block
) -> tuple[Vector]:
    """Sum the rows' mean loss under the Gaussian, less that of its quadratic expansion."""
    eta = designs.eta(rows, gaussians.mean)
    covariances = designs.covariances(rows, gaussians)
    loss, _, curvatures = family.terms(rows.y, eta, True)
    assert curvatures is not None
    for (j, k), entry in family.hessian_entries(curvatures).items():
        loss = loss + entry * covariances[..., j, k] * (0.5 if j == k else 1.0)
    roots = np.moveaxis(lower_roots(covariances), 2, 0)
    points = normal_points(_POINTS, len(eta))
    total = sum(family.terms(rows.y, eta + roots @ point, False)[0] for point in points)
    return (rows.weighted(total / len(points) - loss).sum(axis=-1),)
