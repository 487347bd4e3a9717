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

from linbayes.core.families.family import Family
from linbayes.core.integration.points import normal_points
from linbayes.core.integration.rules import hermite
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows, summed_terms
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.linalg.arrays import Array, Matrix, Vector, log_sum_exp, or_one, row_squares
from linbayes.core.linalg.chains import identity, product, times, transposed
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.factor import Factor
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.posterior.nest import Nest
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Coefficients, CrossProducts, NestProducts
from linbayes.engine.progress import report_step

_MOST_STEPS = 40
_SETTLED = 0.02  # the square of the last step in the other coefficients, in their sds
_CENTRED = 0.01  # the mean square by which a rule may miss its level's mean and variance
_MOST_LOST = 0.95  # of a level's expected information; a bimodal posterior would lose it all
_NEGLIGIBLE = 1e-9  # a weight, or an information beside the prior's


@dataclass(frozen=True)
class Rule:
    """Points and weights that average over a standard normal vector."""

    points: Matrix  # (points, effects of a level)
    weights: Vector

    @staticmethod
    def of(n_effects: int, sd: float) -> Rule:
        """Choose a rule for levels whose effects leave this sd in the linear predictor."""
        if n_effects > 2:  # a product of Hermite rules would have thousands of points
            points = normal_points(128 if n_effects <= 4 else 256, n_effects)
            return Rule(points, np.full(len(points), 1 / len(points)))
        wanted = 2 * round(2 + 3 * sd / n_effects) + 1
        axis, shares = hermite(min(wanted, 41 if n_effects == 1 else 15))
        points = np.array(list(combinations(axis, repeat=n_effects)))
        weights = np.prod(list(combinations(shares, repeat=n_effects)), axis=1)
        kept = weights > _NEGLIGIBLE
        return Rule(points[kept], weights[kept])


@dataclass(frozen=True)
class _Placement:
    """A rule placed on each level, as a pass over the rows needs it."""

    points: Matrix
    centre: Coefficients
    level_roots: Array  # of each level's covariance, given the rest: (nodes, terms, terms, levels)
    others: Gaussians | None  # the spread of the other coefficients, where that counts

    def predictors(self, designs: Designs, rows: Block) -> Iterator[Array]:
        """Yield the rows' linear predictors at each point of the rule."""
        eta, (effects, *outer) = designs.eta(rows, self.centre), self.centre.levels
        axes = np.moveaxis(self.level_roots, 2, 0)
        moved = (replace(self.centre, levels=(effects + axis, *outer)) for axis in axes)
        loadings = np.array([designs.eta(rows, each) - eta for each in moved])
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
    shifts, codes = placement.shifts(designs, rows), rows.groups[0].codes
    n_nodes, _, _, n_levels = placement.level_roots.shape
    sums = np.empty((len(placement.points), n_nodes, n_levels))
    for at, eta in enumerate(placement.predictors(designs, rows)):
        loss = np.add.reduce([family.terms(rows.y, eta + shift, False)[0] for shift in shifts])
        sums[at] = by_level(codes, n_levels, rows.weighted(loss))
    return (sums / len(shifts),)


def _expected_terms(
    family: Family, placement: _Placement, weights: Array, designs: Designs, rows: Block
) -> tuple[Vector, Coefficients, CrossProducts]:
    """Average the gradient and the curvature over each level's posterior.

    The first sum is the loss that the shifts added, which the Gaussian integral will count again.
    """
    shifts, gradient, curvatures = placement.shifts(designs, rows), np.zeros(1), np.zeros(1)
    for of_levels, eta in zip(weights, placement.predictors(designs, rows), strict=True):
        weight = of_levels.take(rows.groups[0].codes, axis=1) / len(shifts)
        for shift in shifts:
            _, slope, bend = family.terms(rows.y, eta + shift, True)
            assert bend is not None
            # A point of no weight may lie where the derivatives overflow.
            gradient = gradient + np.where(weight > 0, weight * slope, 0.0)
            curvatures = curvatures + np.where(weight > 0, weight * bend, 0.0)
    added = np.zeros(gradient.shape[1:])
    if placement.others is not None:
        for (j, k), entry in family.hessian_entries(curvatures).items():
            added += entry * shifts[0][j] * shifts[0][k] * (0.5 if j == k else 1.0)
    return summed_terms(designs, rows, family, (added, gradient, curvatures))


def _eigen(matrices: Array) -> tuple[Array, Array]:
    """Decompose symmetric matrices of shape (nodes, terms, terms, levels)."""
    if matrices.shape[1] == 1:
        return matrices[:, 0], np.ones_like(matrices)
    values, axes = np.linalg.eigh(np.moveaxis(matrices, 3, 1))
    return np.moveaxis(values, 1, 2), np.moveaxis(axes, 1, 3)


def _sandwich(outer: Array, inner: Array) -> Array:
    return product(product(transposed(outer), inner), outer)


def _with_level_covariances(
    cross: CrossProducts, prior: Array, covariances: Array
) -> CrossProducts:
    """Take from the expected information what gives each level these covariances of u.

    A skewed posterior is wider than its expected curvature says. The information is taken along
    each level's own effects, so contrasts between the rows of a level keep theirs.
    """
    assert cross.nest is not None
    own, coupling, size = cross.nest.own, cross.nest.coupling, prior.shape[1]
    information = _sandwich(prior, own[:, :size, :size])
    variances, axes = _eigen(covariances)
    precision = product(axes / np.maximum(variances, _NEGLIGIBLE)[:, None], transposed(axes))
    values, axes = _eigen(information)
    seen = values > 1e3 * _NEGLIGIBLE
    whitening = axes * (seen / np.sqrt(or_one(np.abs(values))))[:, None]
    lost, axes = _eigen(_sandwich(whitening, information + identity(size) - precision))
    directions = np.zeros((len(own), own.shape[1], size, own.shape[3]))
    directions[:, :size] = product(
        product(prior, whitening), axes * np.sqrt(np.clip(lost, 0.0, _MOST_LOST))[:, None]
    )
    kept = identity(own.shape[1]) - product(directions, transposed(product(own, directions)))
    border = cross.border - coupling.mixed(directions).gram()
    return CrossProducts(border, NestProducts(product(own, kept), coupling.mixed(kept)))


def _spread_of_others(factor: Factor, point: Coefficients) -> Gaussians:
    """Return the Gaussians in which each innermost level keeps to its conditional mean."""
    whole = factor.gaussians(point)
    inner, *outer = whole.nest.blocks
    pinned = inner.widened(np.full(len(whole.root), _NEGLIGIBLE))
    return replace(whole, nest=Nest((pinned, *outer), whole.nest.parents))


def _quadrature_sites(
    rows: LatentRows, family: Family, rule: Rule, around: Solution, averages: bool
) -> tuple[Sites, Vector]:
    """Return sites from the rule placed on a solution, and how far off centre it was."""
    factor, roots, n_nodes = around.factor, around.factor.roots, len(around.log_mass)
    (centre, *outer), spread = around.point.levels, factor.inner.inverses[0]
    others = _spread_of_others(factor, around.point) if averages else None
    placement = _Placement(
        rule.points, around.gaussians.mean, factor.inner.nest.blocks[0].root, others
    )
    (losses,) = rows.total(n_nodes, partial(_losses, family, placement))

    # The prior of u = centre + spread @ z is standard normal, and so is the rule's law of z.
    logs = (np.log(rule.weights) + row_squares(rule.points) / 2)[:, None, None] - losses
    for at, z in enumerate(rule.points):
        logs[at] -= ((centre + np.einsum("nijl,j->nil", spread, z)) ** 2).sum(axis=1) / 2
    logs = np.fmax(logs, -1e100)
    log_masses = log_sum_exp(logs, axis=0)
    weights = np.exp(logs - log_masses)
    log_mass = log_masses.sum(axis=1) + _log_determinant(spread)
    z_mean = np.einsum("qnl,qi->nil", weights, rule.points)
    squares = np.einsum("qnl,qij->nijl", weights, rule.points[:, None] * rule.points[:, :, None])
    z_covariance = squares - z_mean[:, None] * z_mean[:, :, None]
    off_centre = (z_mean**2).mean(axis=(1, 2))
    off_centre += ((z_covariance - identity(z_mean.shape[1])) ** 2).mean(axis=(1, 2, 3))

    work = partial(_expected_terms, family, placement, weights)
    added_loss, gradient, cross = rows.total(n_nodes, work)
    covariances = _sandwich(transposed(spread), z_covariance)
    cross = _with_level_covariances(cross, roots.nested[0].values[..., None], covariances)

    # The constant makes the sites' integral over the levels equal to the quadrature's.
    assert cross.nest is not None
    mean, structure = centre + times(spread, z_mean), rows.designs.structure
    size = mean.shape[1]
    information = _sandwich(roots.nested[0].values[..., None], cross.nest.own[:, :size, :size])
    log_precision = np.log(_eigen(information + identity(size))[0]).sum(axis=(1, 2))
    height = log_mass + added_loss + ((mean**2).sum(axis=(1, 2)) + log_precision) / 2
    at_mean = roots.coefficients(Coefficients(around.point.border, (mean, *outer)))
    pull = cross.times(at_mean, structure)
    constant = height - at_mean.dot(gradient) - at_mean.dot(pull) / 2
    return Sites(cross, gradient + pull, constant), off_centre


def _log_determinant(triangles: Array) -> Vector:
    return np.asarray(np.log(np.einsum("niil->nil", triangles)).sum(axis=(1, 2)))


def integrate_levels(
    rows: LatentRows,
    family: Family,
    rule: Rule,
    start: Solution,
    log_prior: Vector,
    *,
    averages: bool,
) -> Solution:
    """Return the posterior at each node, with the innermost levels integrated by quadrature.

    With `averages`, each row is also averaged over the spread of the other coefficients. Nodes
    that `log_prior` leaves no weight needn't converge.
    """
    around, structure = start, rows.designs.structure
    lengths, last = np.ones(len(log_prior)), np.full(len(log_prior), np.inf)
    for _ in range(_MOST_STEPS):
        report_step("Integrating over each level")
        sites, off_centre = _quadrature_sites(rows, family, rule, around, averages)
        solution = sites.solved(structure, start.factor.roots)
        step = solution.point - around.point
        pairs = zip(solution.factor.border, step.border, strict=True)
        distance = np.array([((upper @ move) ** 2).sum() for upper, move in pairs])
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
