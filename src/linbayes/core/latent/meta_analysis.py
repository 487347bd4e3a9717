"""The errors of a REML fit to studies, whose own standard errors are known."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import ndtri, stdtrit

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.integration.lattice import Nodes, weighted_quantiles
from linbayes.core.latent.gaussian_evidence import GaussianEvidence
from linbayes.core.latent.variance_errors import coordinates_of, widened, with_variance_errors
from linbayes.core.posterior.classical import ClassicalEstimate, KnappHartung, SatterthwaiteNodes
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.roots import Roots

_UPPER = 0.975  # the floors are on 95% intervals
_Z = float(ndtri(_UPPER))
_STEP = 1e-3  # of a difference, as a share of the plausible variance between studies
_DOFS = np.geomspace(1.0, 1e9, 4001)  # a table for inverting t's quantile


def of_studies(
    problem: GaussianEvidence, theta: Vector, sample: Nodes, estimate: Conditionals, unknown: Mask
) -> ClassicalEstimate:
    """Return the result at the estimate `theta`, given a sample from the likelihood of θ.

    With one row for each study it is Knapp and Hartung's: the covariance times q = RSS / (k - p),
    with t on k - p. Nested studies have Satterthwaite's degrees of freedom. `unknown` marks the raw
    coefficients that the rows leave undetermined.

    Either way, a study that is far more precise than the rest would pin the mean whenever the
    heterogeneity is estimated as 0. So no interval is narrower than the likelihood's median
    heterogeneity alone makes it.
    """
    layout, n_flat = problem.layout, problem.prior.n_flat
    root = _flat_root(problem, estimate.roots)  # in whose coordinates the covariance is I
    first, *others = layout.groups
    factor = 1.0
    dof = max(min(group.n_levels for group in layout.plain_groups) - n_flat, 1.0)
    if others or layout.smooths or len(first.terms) > 1 or first.n_levels != problem.n:
        result = with_variance_errors(problem, theta, estimate)
    else:
        new_study_dof = max(dof - 1, 1.0)
        q = float(problem.rows.solve(estimate.roots)[2][0]) / dof
        homogeneous = problem.roots(np.where(problem.prior.of_groups, 0.0, theta)[None])
        common = _covariance(problem, homogeneous, root)
        factor, dof = _no_narrower(q, dof, float(np.linalg.eigvalsh(common).max(initial=1e-300)))
        degrees = np.full(problem.structure.n_columns, dof)
        result = ClassicalEstimate(
            structure=problem.structure,
            weights=np.ones(1),
            dispersions=np.ones(1),
            nodes=estimate,
            satterthwaite=SatterthwaiteNodes(1.0, np.zeros(0), degrees, tests_by_axis=False),
            studies=KnappHartung(factor, new_study_dof),
        )
    assert result.satterthwaite is not None and isinstance(result.nodes, Conditionals)
    nodes = result.nodes
    between = _between_studies(problem, sample, estimate.roots, root)
    ratios, axes = np.linalg.eigh(between * (_Z / stdtrit(dof, _UPPER)) ** 2 / factor)
    if (too_narrow := ratios > 1).any():
        basis = problem.prior.predictors[0].dense.basis[:, :n_flat]
        columns = basis @ root @ axes[:, too_narrow] * np.sqrt(ratios[too_narrow] - 1)
        nodes = replace(nodes, moves=problem.structure.plain_root_columns(columns))
    degrees = np.where(unknown, np.nan, result.satterthwaite.degrees)
    return replace(
        result, nodes=nodes, satterthwaite=replace(result.satterthwaite, degrees=degrees)
    )


def _between_studies(
    problem: GaussianEvidence, sample: Nodes, roots: Roots, root: Matrix
) -> Matrix:
    """Return the covariance that the median heterogeneity brings, under the estimate's weights.

    That is the derivative of the coefficients' covariance, as more of that heterogeneity is added.
    """
    medians = [weighted_quantiles(values, sample.weights, 0.5) for values in sample.points.T]
    uncorrelated = coordinates_of(problem.prior, lambda group: bool(group.is_sd.all()))
    plausible = problem.roots(np.where(uncorrelated, medians, 0.0)[None])
    moved = widened(roots, [group.values for group in plausible.groups], np.array([[_STEP]]))
    return (_covariance(problem, moved, root) - np.eye(len(root))) / _STEP


def _covariance(problem: GaussianEvidence, roots: Roots, root: Matrix) -> Matrix:
    """Return the plain coefficients' covariance under a prior, in the coordinates of `root`."""
    whitened = solve_triangular(root, _flat_root(problem, roots))
    return np.asarray(whitened @ whitened.T)


def _flat_root(problem: GaussianEvidence, roots: Roots) -> Matrix:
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
