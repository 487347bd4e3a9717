"""The errors of a REML fit to studies, whose own standard errors are known."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import ndtri, stdtrit

from linbayes.core.latent.gaussian_scales import GaussianScales
from linbayes.core.latent.variance_errors import widened, with_variance_errors
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.posterior.classical import Estimated, KnappHartung
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.roots import Roots

_UPPER = 0.975  # the floors are on 95% intervals
_Z = float(ndtri(_UPPER))
_STEP = 1e-3
_DOFS = np.geomspace(1.0, 1e9, 4001)


def of_studies(
    problem: GaussianScales, theta: Vector, plausible: Vector, estimate: Conditionals
) -> Estimated:
    """Return the posterior at the estimate `theta`. `plausible` has the likelihood's median sds.

    With one row for each study it is Knapp and Hartung's: the covariance times q = RSS / (k - p),
    with t on k - p. Nested studies have Satterthwaite's degrees of freedom.

    Either way, a study that is far more precise than the rest would pin the mean whenever the
    spread is estimated as 0. So no interval is narrower than a plausible spread alone makes it.
    """
    layout, n_flat = problem.layout, problem.prior.n_flat
    no_spread = problem.roots(np.where(problem.prior.of_groups, 0.0, theta)[None])
    spreads = [group.values for group in problem.roots(plausible[None]).groups]
    moved = widened(estimate.roots, spreads, np.array([[_STEP]]))
    root, common, wider = (_flat_root(problem, each) for each in (estimate.roots, no_spread, moved))
    # In these coordinates the covariance at the estimate is the identity.
    common, wider = (solve_triangular(root, each) for each in (common, wider))
    # The covariance's slope in the spread is what that spread adds under these same weights.
    common, between = common @ common.T, (wider @ wider.T - np.eye(n_flat)) / _STEP
    first, *others = layout.groups
    factor, dof = 1.0, max(min(group.n_levels for group in layout.plain_groups) - n_flat, 1.0)
    if others or layout.smooths or len(first.terms) > 1 or first.n_levels != problem.n:
        posterior = with_variance_errors(problem, theta, estimate)
    else:
        new_study_dof = max(dof - 1, 1.0)
        q = float(problem.rows.solve(estimate.roots)[2][0]) / dof
        factor, dof = _no_narrower(q, dof, float(np.linalg.eigvalsh(common).max(initial=1e-300)))
        parts = np.ones(1), np.ones(1), estimate, 1.0, np.zeros(0)
        degrees, correction = (
            np.full(problem.structure.n_columns, dof),
            KnappHartung(factor, new_study_dof),
        )
        posterior = Estimated(problem.structure, *parts, degrees, studies=correction)
    values, axes = np.linalg.eigh(between * (_Z / stdtrit(dof, _UPPER)) ** 2 / factor)
    if not (short := values > 1).any():
        return posterior
    basis = problem.prior.predictors[0].dense.basis[:, :n_flat]
    columns = basis @ root @ axes[:, short] * np.sqrt(values[short] - 1)
    moves = problem.structure.plain_root_columns(columns)
    return replace(posterior, nodes=replace(cast(Conditionals, posterior.nodes), moves=moves))


def _flat_root(problem: GaussianScales, roots: Roots) -> Matrix:
    """Return an upper triangular root of the covariance of the plain coefficients' coordinates."""
    rows = problem.rows.solve(roots)[0].basis_root()[0, : problem.prior.n_flat]
    upper = np.linalg.qr(rows[::-1].T, mode="r")
    return np.asarray(upper).T[::-1, ::-1]


def _no_narrower(q: float, dof: float, common: float) -> tuple[float, float]:
    """Return the factor on the covariance and the degrees of freedom.

    Where studies agree too well, `common`, the common-effect model's factor, takes the place of q.
    The degrees of freedom then rise until the interval is the wider of the two models'.
    """
    if q >= common:
        return q, dof
    quantile = float(stdtrit(dof, _UPPER)) * math.sqrt(q / common)
    inverse = float(np.interp(quantile, stdtrit(_DOFS, _UPPER)[::-1], 1 / _DOFS[::-1]))
    return common, max(1 / inverse, dof)
