"""Adaptive Gauss-Hermite quadrature over each level's effects, for the innermost grouping.

Given the other coefficients the levels are independent, so each has an integral of its own. A
level of a few binary rows has a skewed posterior, which no Gaussian site for each row can follow.
The quadrature is turned back into Gaussian sites that have its mass, its gradient, and each level's
mean and covariance. Newton's method on those moves the other coefficients, and recentres the rule.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product as combinations

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, log_sum_exp, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.families.family import Family
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.rules import hermite
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows, summed_terms
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.linalg.chains import congruent, identity, times, transposed
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.blocks import Block
from linbayes.parallel.progress import report_step

_MOST_STEPS = 40
_SETTLED = 0.02  # the square of the last step in the other coefficients, in their sds
_CENTRED = 0.01  # the mean square by which a rule may miss its level's mean and variance
_NEGLIGIBLE = 1e-9  # the weight of a point that a rule leaves out


@dataclass(frozen=True)
class NormalRule:
    """Points and weights that average over a standard normal vector."""

    points: Matrix  # (points, effects of a level)
    weights: Vector

    @staticmethod
    def of(n_effects: int, sd: float) -> NormalRule:
        """Choose a rule for levels whose effects leave this sd in the linear predictor."""
        if n_effects > 2:  # a product of Hermite rules would have thousands of points
            points = normal_points(128 if n_effects <= 4 else 256, n_effects)
            return NormalRule(points, np.full(len(points), 1 / len(points)))
        wanted = 2 * round(2 + 3 * sd / n_effects) + 1
        axis, shares = hermite(min(wanted, 41 if n_effects == 1 else 15))
        points = np.array(list(combinations(axis, repeat=n_effects)))
        weights = np.prod(list(combinations(shares, repeat=n_effects)), axis=1)
        kept = weights > _NEGLIGIBLE
        return NormalRule(points[kept], weights[kept])


@dataclass(frozen=True)
class _Placement:
    """A rule placed on each level, as a pass over the rows needs it."""

    grouping: int
    points: Matrix
    centre: Coefficients
    level_roots: Array  # of each level's covariance, given the rest: (nodes, terms, terms, levels)
    others: Gaussians | None  # the other coefficients' uncertainty, where that counts

    def predictors(self, designs: Designs, rows: Block) -> Iterator[Array]:
        """Yield the rows' linear predictors at each point of the rule."""
        structure, eta = designs.structure, designs.eta(rows, self.centre)
        effects = structure.effects(self.centre)[self.grouping]
        axes = np.moveaxis(self.level_roots, 2, 0)
        moved = (
            structure.with_effects(self.centre, self.grouping, effects + axis) for axis in axes
        )
        loadings = np.array([designs.eta(rows, coefficients) - eta for coefficients in moved])
        for point in self.points:
            yield eta + np.tensordot(point, loadings, 1)

    def shifts(self, designs: Designs, rows: Block) -> list[Array]:
        """Return moves of η, one sd each way, that average over the other coefficients.

        Without them the fit would find the mode of those coefficients, and not their mean.
        """
        if self.others is None:
            return [np.zeros(1)]
        covariances = designs.covariances(rows, self.others)
        sds = np.sqrt(np.maximum(np.einsum("nrkk->knr", covariances), 0.0))
        signs = np.where(np.moveaxis(covariances[..., 0], 2, 0) < 0, -1.0, 1.0)
        return [signs * sds, -signs * sds]


def _losses(family: Family, placement: _Placement, designs: Designs, rows: Block) -> tuple[Array]:
    """Sum the loss within each level at each point: shape (points, nodes, levels)."""
    shifts, codes = placement.shifts(designs, rows), designs.structure.innermost_codes(rows)
    n_nodes, _, _, n_levels = placement.level_roots.shape
    sums = np.empty((len(placement.points), n_nodes, n_levels))
    for point, eta in enumerate(placement.predictors(designs, rows)):
        loss = np.add.reduce([family.terms(rows.y, eta + shift, False)[0] for shift in shifts])
        sums[point] = by_level(codes, n_levels, rows.weighted(loss))
    return (sums / len(shifts),)


def _expected_terms(
    family: Family, placement: _Placement, weights: Array, designs: Designs, rows: Block
) -> tuple[Vector, Coefficients, Information]:
    """Average the gradient and the curvature over each level's posterior.

    The first sum is the loss that the shifts added, which the Gaussian integral will count again.
    """
    shifts, gradient, curvatures = placement.shifts(designs, rows), np.zeros(1), np.zeros(1)
    for of_levels, eta in zip(weights, placement.predictors(designs, rows), strict=True):
        weight = of_levels.take(designs.structure.innermost_codes(rows), axis=1) / len(shifts)
        for shift in shifts:
            _, slope, curvature = family.terms(rows.y, eta + shift, True)
            assert curvature is not None
            # A point of no weight may lie where the derivatives overflow.
            gradient = gradient + np.where(weight > 0, weight * slope, 0.0)
            curvatures = curvatures + np.where(weight > 0, weight * curvature, 0.0)
    added = np.zeros(gradient.shape[1:])
    if placement.others is not None:
        for (j, k), entry in family.hessian_entries(curvatures).items():
            added += entry * shifts[0][j] * shifts[0][k] * (0.5 if j == k else 1.0)
    return summed_terms(designs, rows, family, (added, gradient, curvatures))


def _quadrature_sites(
    rows: LatentRows, family: Family, rule: NormalRule, around: Solution, averages: bool
) -> tuple[Sites, Vector]:
    """Return sites from the rule placed on a solution, and how far off centre it was.

    The rule's weights times the likelihood give each level's mass, and the mean and covariance of
    its z. Those would be 0 and I for a rule that is centred. Arrays by point are (points, nodes,
    levels).
    """
    factor, structure, n_nodes = around.factor, rows.designs.structure, len(around.log_mass)
    grouping, levels = structure.innermost, factor.independent_levels()
    assert grouping is not None
    centre, root = structure.effects(around.point)[grouping], levels.coordinate_roots
    others = levels.gaussians_of_others(around.point) if averages else None
    placement = _Placement(
        grouping, rule.points, around.gaussians.mean, levels.effect_roots, others
    )
    (losses,) = rows.total(n_nodes, partial(_losses, family, placement))

    # The prior of u = centre + root @ z is standard normal, and so is z under the rule.
    logs = (np.log(rule.weights) + row_squares(rule.points) / 2)[:, None, None] - losses
    for point, z in enumerate(rule.points):
        logs[point] -= ((centre + np.einsum("nijl,j->nil", root, z)) ** 2).sum(axis=1) / 2
    logs = np.fmax(logs, -1e100)
    log_masses = log_sum_exp(logs, axis=0)
    weights = np.exp(logs - log_masses)
    log_mass = log_masses.sum(axis=1) + _log_determinant(root)
    z_mean = np.einsum("qnl,qi->nil", weights, rule.points)
    squares = np.einsum("qnl,qij->nijl", weights, rule.points[:, None] * rule.points[:, :, None])
    z_covariance = squares - z_mean[:, None] * z_mean[:, :, None]
    off_centre = (z_mean**2).mean(axis=(1, 2))
    off_centre += ((z_covariance - identity(z_mean.shape[1])) ** 2).mean(axis=(1, 2, 3))

    work = partial(_expected_terms, family, placement, weights)
    added_loss, gradient, cross = rows.total(n_nodes, work)
    covariances = congruent(transposed(root), z_covariance)
    cross, log_precision = cross.with_level_covariances(factor.roots, grouping, covariances)

    # The constant makes the sites' integral over the levels equal to the quadrature's.
    mean = centre + times(root, z_mean)
    height = log_mass + added_loss + ((mean**2).sum(axis=(1, 2)) + log_precision) / 2
    at_mean = factor.prior.coefficients(structure.with_effects(around.point, grouping, mean))
    linear_term = cross.times(at_mean, structure)
    constant = height - at_mean.dot(gradient) - at_mean.dot(linear_term) / 2
    return Sites(cross, gradient + linear_term, constant), off_centre


def _log_determinant(triangles: Array) -> Vector:
    """Sum the log determinants of each level's triangular matrix, by node."""
    return np.asarray(np.log(np.einsum("niil->nil", triangles)).sum(axis=(1, 2)))


def integrate_levels(
    rows: LatentRows,
    family: Family,
    rule: NormalRule,
    start: Solution,
    log_prior: Vector,
    *,
    averages: bool,
) -> Solution:
    """Return the posterior at each node, with the innermost levels integrated by quadrature.

    With `averages`, each row is also averaged over the other coefficients' uncertainty. Nodes
    that `log_prior` leaves no weight needn't converge.
    """
    around, structure = start, rows.designs.structure
    lengths, last = np.ones(len(log_prior)), np.full(len(log_prior), np.inf)
    for _ in range(_MOST_STEPS):
        report_step("Integrating over each level")
        sites, off_centre = _quadrature_sites(rows, family, rule, around, averages)
        solution = sites.solved(structure, start.factor.roots)
        step = solution.point - around.point
        distance = solution.factor.marginal_distance(step)
        unsettled = np.maximum(distance / _SETTLED, off_centre / _CENTRED)
        # A node that is still far from its mode can promise any gain.
        log_mass = solution.log_mass - np.maximum(distance / 2 - 1, 0.0)
        logs = log_mass + log_prior
        weighted = unsettled * np.exp((logs - logs.max()) / 2)
        if weighted.max() < 1:
            break
        lengths = np.clip(np.where(unsettled > np.maximum(last, 1), 0.5, 1.2) * lengths, 0.1, 1.0)
        around, last = replace(solution, point=around.point + step.scaled(lengths)), unsettled
    return replace(solution, log_mass=log_mass, converged=weighted < 10, history=start.history)
