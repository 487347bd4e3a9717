"""Mending a small posterior of several predictors, whose mode may be far from its mean.

Fixed points are weighted by importance at the heaviest node of the dispersion, and a few Gaussians
are fitted to them. The other nodes take the same ones, in their own standard coordinates.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy.special import ndtr, stdtrit

from linbayes.common.arrays import (
    Array,
    Matrix,
    Vector,
    log_softmax,
    or_one,
    row_squares,
    runs,
)
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense import plain_gaussians
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.families.family import Family
from linbayes.core.families.joint import has_noise
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.several import lower_roots
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.latent.integral import Integrated
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.skew import SLIGHT, split
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.summaries.blocks import Block

_ADAPTING_POINTS = 512  # of a first round, which only adapts the proposal
_DOF = 6  # of the t proposal, on each axis
_ENOUGH = 40  # effective points, below which the weights are not trusted
_EM_STEPS = 12
_ENOUGH_FOR_TAILS = 120  # effective points, to improve on a mean widened for its dispersion's error
_LOOSE = 0.16  # the variance of a log noise sd, which it has on three degrees of freedom
_FOR_LOOSE_COUNTS = 16384  # points of a further round


def resampled(problem: FamilyEvidence, integrated: Integrated) -> GaussianMixture | None:
    """Return a mixture fitted by adaptive importance sampling, or None if too few points count.

    The model has no groups. z are the standard coordinates of the heaviest node's Gaussian.
    """
    posterior = integrated.posterior
    heaviest = int(posterior.weights.argmax())
    node_roots = _square_roots(posterior, heaviest)
    size = node_roots.shape[2]
    log_density = _log_posterior(problem, integrated, heaviest, node_roots[heaviest])
    if log_density is None:
        return None
    is_loose = False
    if has_noise(problem.family):
        nodes = plain_gaussians(posterior.gaussians.mean.flat, node_roots)
        is_loose = problem.rows.total(len(node_roots), partial(_n_loose, nodes))[0][heaviest] > 0
    rounds = [_ADAPTING_POINTS, problem.strategy.importance_points]
    if is_loose and problem.family.response.whole:
        # Counts near the Poisson limit hide the mean's tails from the node's Gaussian.
        rounds.append(_FOR_LOOSE_COUNTS)

    if (sample := _adapted(log_density, size, rounds)) is None:
        return None
    signs, z, weights, mean, root = sample
    is_measured = has_noise(problem.family) and not problem.family.response.whole
    if is_measured and 1 / (weights @ weights) < _ENOUGH_FOR_TAILS:
        return None

    shares, steps, roots = skewed_mixture(
        np.asarray(np.linalg.solve(root, (z - mean).T).T, float), weights
    )
    mean, root = signs * mean, signs[:, None] * root
    if is_loose:
        root = _no_narrower(root, node_roots[heaviest, : problem.layout.further[0][1].start])
    return split(posterior, node_roots, shares, mean + steps @ root.T, root @ roots)


def _adapted(
    log_density: Callable[[Matrix], Vector], size: int, rounds: Sequence[int]
) -> tuple[Vector, Matrix, Vector, Vector, Matrix] | None:
    """Return the axes' signs and, along those, weighted points with their mean and root."""
    # Each axis points to its heavier tail, so that the sign of a column plays no part.
    up, down = np.split(log_density(2 * np.vstack([np.eye(size), -np.eye(size)])), 2)
    signs = np.where(up >= down, 1.0, -1.0)
    mean, root = np.zeros(size), np.eye(size)
    for n_points in rounds:
        points = stdtrit(_DOF, ndtr(normal_points(n_points, size)))
        z = mean + points @ root.T
        logs = log_density(z * signs) + (_DOF + 1) / 2 * np.log1p(points**2 / _DOF).sum(axis=1)
        weights = np.exp(log_softmax(logs))
        n_effective = 1 / (weights @ weights)
        if not n_effective > max(_ENOUGH, 3 * size):
            return None
        mean = weights @ z
        root = np.linalg.cholesky((z - mean).T * weights @ (z - mean))
    return signs, z, weights, mean, root


def sampled_moments(
    rows: LatentRows, family: Family, solution: Solution, n_points: int
) -> tuple[Vector, Matrix] | None:
    """Return the mean and a root of the covariance of u, whose prior is standard normal.

    The model has no hyperparameters. The result is None if too few points count.
    """
    centre, root = solution.point.flat[0], solution.factor.plain_root()[0]
    basis = solution.factor.roots.columns.times(np.eye(len(centre))[None])[0]

    def log_density(z: Matrix) -> Vector:
        u = centre + z @ root.T
        by_run = (Coefficients.of_plain(run @ basis.T) for run in runs(u, 128))
        logs = np.concatenate([rows.log_likelihoods(family, run) for run in by_run])
        return np.asarray(logs - row_squares(u) / 2)

    if (sample := _adapted(log_density, root.shape[1], [_ADAPTING_POINTS, n_points])) is None:
        return None
    signs, _, _, mean, spread = sample
    return centre + root @ (signs * mean), root @ (signs[:, None] * spread)


def _square_roots(posterior: GaussianMixture, heaviest: int) -> Array:
    """Return a root of each node's covariance with no spare columns: (nodes, coefficients, z).

    A category's prior has more coordinates than coefficients, which would waste the points. The
    last coefficient comes first: a shift adds later terms to earlier ones, and so moves no point.
    """
    covariances = posterior.plain_roots @ posterior.plain_roots.swapaxes(1, 2)
    roots = lower_roots(covariances[:, ::-1, ::-1])[:, ::-1]
    return roots[:, :, roots[heaviest].any(axis=0)]


def _log_posterior(
    problem: FamilyEvidence, integrated: Integrated, node: int, root: Matrix
) -> Callable[[Matrix], Vector] | None:
    """Return the log posterior of z at one node, or None if the root doesn't span the prior."""
    prior = problem.roots(integrated.nodes.points[[node]]).columns
    sds = or_one(np.sqrt(row_squares(root)))
    basis = prior.times(np.eye(len(prior.precision))[None])[0] / sds[:, None]
    if np.linalg.matrix_rank(basis) != root.shape[1]:
        return None
    to_prior = np.linalg.pinv(basis, 1e-14) / sds
    mean = integrated.posterior.gaussians.mean.flat[node]
    family = problem.family.at(integrated.posterior.dispersions[node])

    def log_density(z: Matrix) -> Vector:
        coefficients = mean + z @ root.T
        by_run = [
            problem.rows.log_likelihoods(family, Coefficients.of_plain(run))
            for run in runs(coefficients, 128)
        ]
        penalty = (coefficients @ to_prior.T) ** 2 @ prior.precision / 2
        return np.nan_to_num(np.concatenate(by_run) - penalty, nan=-np.inf)

    return log_density


def _n_loose(nodes: Gaussians, designs: Designs, rows: Block) -> tuple[Vector]:
    """Count, by node, the rows whose noise sd rests on only a few rows."""
    return ((designs.covariances(rows, nodes)[..., 1, 1] > _LOOSE).sum(axis=1),)


def _no_narrower(root: Matrix, loadings: Matrix) -> Matrix:
    """Stretch a root until the coefficients with these loadings are as wide as at the node.

    Where a few rows set their own noise, the mean has tails that the points seldom reach. The
    node's Gaussian has been widened for those.
    """
    basis = np.linalg.qr(loadings[loadings.any(axis=1)].T)[0]
    axes, sds, _ = np.linalg.svd(basis.T @ root, full_matrices=False)
    axes = basis @ axes
    return np.asarray(root + (axes * np.maximum(1 / sds - 1, 0.0)) @ (axes.T @ root))


def skewed_mixture(z: Matrix, weights: Vector) -> tuple[Vector, Matrix, Array]:
    """Fit a Gaussian mixture to weighted, standardised points, and return shares, means and roots.

    EM starts from six components on the two most skewed axes. A slight skew gets one component.
    """
    size = z.shape[1]
    cumulants = (z.T * weights) @ (z[:, :, None] * z[:, None]).reshape(len(z), -1)
    squares, axes = np.linalg.eigh(cumulants @ cumulants.T)
    if squares[-1] < SLIGHT**2:
        return np.ones(1), np.zeros((1, size)), np.eye(size)[None]
    steps = np.vstack(
        [
            np.outer([-1.8, -0.6, 0.6, 1.8], axes[:, -1]),
            np.outer([-1, 1], axes[:, max(size - 2, 0)]),
        ]
    )
    columns = np.ascontiguousarray(z.T)  # the points are many, so NumPy is quickest along them
    logs = -((columns - steps[..., None]) ** 2).sum(axis=1)
    for _ in range(_EM_STEPS):
        densities = np.exp(logs - logs.max(axis=0))
        responsibilities = densities * (weights / densities.sum(axis=0))
        shares = responsibilities.sum(axis=1)
        steps = responsibilities @ z / shares[:, None]
        gaps = columns - steps[..., None]
        scatters = (gaps * responsibilities[:, None]) @ gaps.swapaxes(1, 2)
        covariances = scatters / shares[:, None, None]
        roots = np.linalg.cholesky(covariances + 1e-4 * np.eye(size))
        logs = (np.log(shares) - np.linalg.slogdet(roots)[1])[:, None]
        logs = logs - ((np.linalg.inv(roots) @ gaps) ** 2).sum(axis=1) / 2
    return shares, steps, roots
