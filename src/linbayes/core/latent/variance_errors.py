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

from linbayes.common.arrays import Array, Mask, Matrix, Vector, row_squares
from linbayes.core.latent.problem import HyperparameterDensity
from linbayes.core.posterior.classical import ClassicalEstimate, SatterthwaiteNodes
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.groups import GroupPrior
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.priors.roots import LevelRoot, Roots
from linbayes.core.summaries.layout import Layout

MANY_DEGREES = 200  # of freedom, past which allowing for them widens an interval by under 1%
_LOOSE = 0.5  # the standard error of a log sd, where a variance is no larger than its own error
_STEP = 0.01  # the share by which each change widens V, where it acts
# The first difference of log(1 + x) over that step, and minus its second.
_FIRST, _SECOND = math.log1p(_STEP), -math.log1p(-((_STEP / (1 + _STEP)) ** 2))
_LEAST_INFORMATION = 0.05  # a tenth of one degree of freedom's
_NEGLIGIBLE = 1e-7  # a difference of log determinants that may be rounding
_AS_GOOD_AS_Z = 1000.0  # degrees of freedom
_MOST_RESIZINGS = 8


def coordinates_of(prior: LearnedPrior, chosen: Callable[[GroupPrior], bool]) -> Mask:
    """Return which coordinates of θ belong to the chosen groupings."""
    by_term = []
    for predictor in prior.predictors:
        by_term.append(np.zeros(len(predictor.dense.is_sd), dtype=bool))
        by_term += [np.full(len(group.is_sd), chosen(group)) for group in predictor.groups]
    return np.concatenate(by_term)


def has_loose_groups(prior: LearnedPrior, point: Vector, axes: Matrix) -> bool:
    """Say whether a grouping's covariance is in doubt, and with it how far its levels shrink.

    The estimate `point` ends with θ. The columns of `axes` are each one standard error long.
    """
    of_plain_groups = coordinates_of(prior, lambda group: not group.grouping.timeline)
    start = len(point) - len(of_plain_groups)
    # θ is asinh of an sd, so an error in it is tanh θ times the error in the log of that sd.
    most = _LOOSE * np.where(prior.is_sd, np.tanh(point[start:]), 1.0)
    return bool((row_squares(axes[start:]) > most**2)[of_plain_groups].any())


def _directions(problem: HyperparameterDensity, theta: Vector) -> list[Array]:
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


def _differences(
    problem: HyperparameterDensity, estimate: Conditionals, directions: list[Array]
) -> tuple[Matrix, Vector, Matrix]:
    """Return a step along each direction, and the log determinant's differences over those.

    They are the first differences, and minus the second. Each step is resized until the two are in
    the ratio that they would have if the step widened V by `_STEP` wherever it acts.
    """

    def log_determinants(amounts: Matrix) -> Vector:
        by_batch = []
        for batch in problem.batches(amounts):
            nodes = replace(estimate, roots=widened(estimate.roots, directions, batch))
            by_batch.append(nodes.factor(problem.structure).log_determinant)
        return np.concatenate(by_batch)

    count = len(directions[0])
    (base,) = log_determinants(np.zeros((1, count)))
    sizes = np.full(count, _STEP)
    for _ in range(_MOST_RESIZINGS):
        steps = np.diag(sizes)
        once, twice = np.split(log_determinants(np.vstack([steps, 2 * steps])) - base, 2)
        share = np.maximum(2 * once - twice, 1e-4 * _STEP * once) / np.maximum(once, _NEGLIGIBLE)
        excess = np.where(once > _NEGLIGIBLE, share * _FIRST / _SECOND, 1.0)
        if (np.abs(excess - 1) < 0.02).all():
            break
        sizes = sizes / excess
    second = np.diag(2 * once - twice)
    if count > 1:
        a, b = np.triu_indices(count, 1)
        both = log_determinants(steps[a] + steps[b]) - base
        second[a, b] = second[b, a] = once[a] + once[b] - both
    return steps, once, second


def with_variance_errors(
    problem: HyperparameterDensity, point: Vector, estimate: Conditionals
) -> ClassicalEstimate:
    """Return the result at one node, at `point`, with Satterthwaite's degrees of freedom."""
    directions = _directions(problem, problem.theta(point[None])[0])
    steps, first, second = _differences(problem, estimate, directions)
    dof = max(problem.n - problem.prior.n_flat, 1.0)
    information = second / (2 * _SECOND)
    amounts = np.pad(steps, ((1, 0), (0, 0)))  # the first node is the estimate
    units = np.ones(len(amounts))
    in_mean = (not group.labels or "" in group.labels for group in problem.layout.plain_groups)
    beside_noise = problem.learns_dispersion and any(in_mean)
    if beside_noise:  # one more node widens all of V
        shared = first[:, None] / (2 * _FIRST)
        information = np.block([[information, shared], [shared.T, np.array([[dof / 2]])]])
        amounts = np.pad(amounts, ((0, 1), (0, 0)))
        units = np.append(units, math.sqrt(1 + _STEP))
    eigenvalues, axes = np.linalg.eigh(information)
    axes = axes / np.sqrt(np.maximum(eigenvalues, _LEAST_INFORMATION))
    roots = widened(estimate.roots, directions, amounts)
    result = ClassicalEstimate(
        structure=problem.structure,
        weights=np.ones(1),
        dispersions=problem.dispersions(point[None]),
        nodes=replace(estimate, roots=roots, unit=units * estimate.unit),
        satterthwaite=SatterthwaiteNodes(
            step=_STEP,
            noise_changes=axes[-1] if beside_noise else np.zeros(len(steps)),
            degrees=np.full(problem.structure.n_columns, max(dof, _AS_GOOD_AS_Z)),
            smooth_moves=np.zeros((0, len(axes))),  # no step changes a smooth's sd
            axes=axes,
        ),
    )
    return _with_least_dof(result, problem.layout)


def _with_least_dof(result: ClassicalEstimate, layout: Layout) -> ClassicalEstimate:
    """Note the degrees of freedom of the least known mean square, as a REML fit does."""
    assert result.satterthwaite is not None
    squares = row_squares(result.plain_roots[:, : layout.n_plain + 1]).T
    between = (group.n_levels - 1 for group in layout.plain_groups)
    least = float(min(*between, np.min(result.of_variances(squares).dof)))
    return replace(result, satterthwaite=replace(result.satterthwaite, least_dof=least))
