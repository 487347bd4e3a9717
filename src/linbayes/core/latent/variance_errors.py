"""How well the groups' variances are known, by the expected information of their REML estimates.

The observed information loses a variance that is estimated as 0, and with it the groups' degrees
of freedom. The expected one is ½ tr(P A P B), for changes A and B in the rows' covariance V. That
is a second difference of log|V| + log|XᵀV⁻¹X|, which needs only cross-products.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from linbayes.core.latent.problem import ScaleProblem
from linbayes.core.linalg.arrays import Array, Mask, Matrix, Vector
from linbayes.core.posterior.classical import Estimated
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.groups import GroupPrior
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.priors.roots import LevelRoot, Roots

_STEP = 0.01  # the share by which each change widens V, where it acts
_FIRST, _SECOND = math.log1p(_STEP), -math.log1p(-((_STEP / (1 + _STEP)) ** 2))  # its differences
_LEAST_INFORMATION = 0.05  # a tenth of one degree of freedom's
_NEGLIGIBLE = 1e-7  # a difference of log determinants that may be rounding
_AS_GOOD_AS_Z = 1000.0  # degrees of freedom


def coordinates_of(prior: LearnedPrior, chosen: Callable[[GroupPrior], bool]) -> Mask:
    """Return which coordinates of θ belong to the chosen groupings."""
    parts = []
    for predictor in prior.predictors:
        parts.append(np.zeros(len(predictor.dense.is_sd), dtype=bool))
        parts += [np.full(len(group.is_sd), chosen(group)) for group in predictor.groups]
    return np.concatenate(parts)


def _directions(problem: ScaleProblem, theta: Vector) -> list[Array]:
    """Return, for each grouping, roots of covariances that span those which the model allows."""
    prior = problem.prior
    of_plain_groups = coordinates_of(prior, lambda group: not group.grouping.timeline)
    probes = np.eye(len(theta), dtype=bool)[of_plain_groups]
    probes[~prior.is_sd[of_plain_groups]] |= prior.is_sd & of_plain_groups
    points = np.vstack([theta, np.arcsinh(1.0) * np.vstack([prior.is_sd, probes])])
    directions = []
    for group in problem.criterion.roots(prior, points, 1.0, np.ones(len(points))).groups:
        unit = group.values[1]
        estimate, _, *patterns = np.linalg.solve(unit, group.values)
        # Along the estimate's own axes, so that a strong correlation leaves them distinct.
        axes = np.linalg.cholesky(estimate @ estimate.T + np.eye(len(unit)))
        directions.append(unit @ axes @ np.array(patterns))
    return directions


def widened(roots: Roots, directions: list[Array], amounts: Matrix) -> Roots:
    """Add these amounts of each direction to the groups' covariances, with a node for each row."""
    tiled, remaining, values = roots.take(np.zeros(len(amounts), np.intp)), iter(directions), []
    for block in tiled.blocks:
        if isinstance(block, LevelRoot) and (added := next(remaining)).any():
            scaled = np.sqrt(amounts)[:, :, None, None] * added.swapaxes(1, 2)
            stacked = [block.values.swapaxes(1, 2), *scaled.swapaxes(0, 1)]
            upper = np.linalg.qr(np.concatenate(stacked, axis=1), mode="r")
            values.append(np.ascontiguousarray(np.swapaxes(upper, 1, 2)))
        else:
            values.append(block.values)
    return tiled.with_values(values)


def with_variance_errors(problem: ScaleProblem, point: Vector, estimate: Conditionals) -> Estimated:
    """Return the posterior of one node, at `point`, with Satterthwaite's degrees of freedom."""
    directions = _directions(problem, problem.theta(point[None])[0])
    count, dof = len(directions[0]), max(problem.n - problem.prior.n_flat, 1.0)

    def log_determinants(amounts: Matrix) -> Vector:
        each = (
            replace(estimate, roots=widened(estimate.roots, directions, batch))
            .factor(problem.structure)
            .log_determinant
            for batch in problem.batches(amounts)
        )
        return np.concatenate(list(each))

    steps, (base,) = np.full(count, _STEP), log_determinants(np.zeros((1, count)))
    for attempts_left in reversed(range(8)):
        amounts = np.diag(steps)
        once, twice = np.split(log_determinants(np.vstack([amounts, 2 * amounts])) - base, 2)
        bend = np.maximum(2 * once - twice, 1e-4 * _STEP * once) / np.maximum(once, _NEGLIGIBLE)
        excess = np.where(once > _NEGLIGIBLE, bend * _FIRST / _SECOND, 1.0)
        if not attempts_left or (np.abs(excess - 1) < 0.02).all():
            break
        steps = steps / excess
    second = np.diag(2 * once - twice)
    if count > 1:
        a, b = np.triu_indices(count, 1)
        both = log_determinants(amounts[a] + amounts[b]) - base
        second[a, b] = second[b, a] = once[a] + once[b] - both
    information, units = second / (2 * _SECOND), np.ones(count + 1)
    amounts = np.pad(amounts, ((1, 0), (0, 0)))
    in_mean = (not group.labels or "" in group.labels for group in problem.layout.plain_groups)
    beside_noise = problem.learns_dispersion and any(in_mean)
    if beside_noise:  # one more node widens all of V
        shared = once[:, None] / (2 * _FIRST)
        information = np.block([[information, shared], [shared.T, np.array([[dof / 2]])]])
        amounts, units = np.pad(amounts, ((0, 1), (0, 0))), np.append(units, math.sqrt(1 + _STEP))
    values, axes = np.linalg.eigh(information)
    axes = axes / np.sqrt(np.maximum(values, _LEAST_INFORMATION))
    noise_changes = axes[-1] if beside_noise else np.zeros(count)
    roots = widened(estimate.roots, directions, amounts)
    nodes = replace(estimate, roots=roots, unit=units * estimate.unit)
    most = np.full(problem.structure.n_columns, max(dof, _AS_GOOD_AS_Z))
    parts = problem.dispersions(point[None]), nodes, _STEP, noise_changes, most
    held = np.zeros((0, len(axes)))  # no move changes a smooth's scale
    return Estimated(problem.structure, np.ones(1), *parts, held, axes=axes, tests_by_axis=True)
