"""The estimates and confidence intervals of a classical fit's sds and correlations.

The restricted likelihood times Jeffreys's prior is taken as a density, which alone would leave an
sd of 0 outside every interval. So an sd also has a lump at 0, whose size is the p-value of the test
that it is 0. For one balanced grouping, the two are close to the exact chi-square interval.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from linbayes.common.arrays import Vector
from linbayes.core.factors.protocol import Factor
from linbayes.core.integration.lattice import KNOWN, Nodes, Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.criterion import Constraint, Reml
from linbayes.core.latent.drafts import is_draft
from linbayes.core.latent.integral import by_smooth, reported_scales, sampled_scales
from linbayes.core.latent.maximum import TEST_GAIN, ZERO, MarginalLikelihood, greatest_value
from linbayes.core.latent.problem import HyperparameterDensity
from linbayes.core.latent.ridges import along_any_ridge
from linbayes.core.latent.variance_errors import coordinates_of
from linbayes.core.posterior.hyperparameters import Hyperparameters, scale_names
from linbayes.core.summaries.layout import Layout

_CLEAR_OF_ZERO = 0.4  # an sd's lowest quantile over its median, past which 0 needs no test
_AS_GOOD_AS_ZERO = 1e-4  # a factor on an sd; at 0 itself the gradient's formula would be 0 / 0


def likelihood_sample(problem: HyperparameterDensity, mode: Mode, row_sd: float = 1.0) -> Nodes:
    """Return weighted points of θ, from the side of 0 on which the mode has each sd.

    `row_sd` is the error with which one row measures η, in the unit of the sds.
    """
    proposal = Proposal.around(mode, problem.is_sd)
    if not (proposal.n_free and problem.layout.groups):
        return replace(proposal, n_free=0).filled_in(Nodes(mode.point[None], np.ones(1), 0.0))
    proposal = along_any_ridge(problem, mode, KNOWN) or proposal
    signs = np.where(problem.prior.is_sd, np.copysign(1.0, problem.theta(mode.point[None])[0]), 0.0)
    assert isinstance(problem.criterion, Reml)
    one_sided = replace(problem, criterion=replace(problem.criterion, orthant=signs))
    sample = proposal.filled_in(sampled_scales(one_sided, proposal))
    # A point on the other side may tie with its mirror image, and rounding would set their order.
    is_kept = one_sided.log_prior(sample.points) > -np.inf
    sample = replace(sample, points=sample.points[is_kept], weights=sample.weights[is_kept])
    uncorrelated = coordinates_of(problem.prior, lambda group: bool(group.is_sd.all()))
    theta = np.abs(problem.theta(sample.points))[:, uncorrelated]
    # An sd is sinh θ times half the error of a level's mean, s. The prior is flat in log(sd² + s²).
    prior = np.sinh(2 * theta) / (np.sinh(theta) ** 2 + (2 * row_sd) ** 2)
    weights = sample.weights * (prior + 1e-12).prod(axis=1)
    return replace(sample, weights=weights / weights.sum())


def confidence_scales(
    problem: HyperparameterDensity,
    sample: Nodes,
    likelihood: MarginalLikelihood,
    greatest_at: Vector,
) -> Hyperparameters:
    """Return each scale's confidence distribution, from a `likelihood_sample` of the problem.

    The tests of 0 are by `likelihood`, which may have σ profiled out.
    """
    layout = problem.layout
    drawn = reported_scales(problem, sample)[0]
    if layout.plain_groups:  # a correlation is undefined at the one point whose sd is 0
        drawn = np.nan_to_num(drawn)
    scales = Hyperparameters.of_sample(drawn, sample.weights, {}, {})
    if is_draft():
        return scales
    values = scales.values.copy()
    probabilities = np.cumsum(scales.weights) - scales.weights / 2
    groupings = {group.name: k for k, group in enumerate(layout.groups) if not group.timeline}
    for row, (name, term, other_term) in enumerate(scale_names(layout)):
        is_group_sd = name in groupings and not other_term
        if is_group_sd and values[row, 0] < _CLEAR_OF_ZERO * scales.estimates[row]:
            lump = _p_value_of_zero(likelihood, greatest_at, layout, groupings[name], term)
            above = scales.quantiles(row, (probabilities - lump) / (1 - lump))
            values[row] = np.where(probabilities > lump, above, 0.0)
    return replace(scales, values=values)


def with_estimates(
    scales: Hyperparameters, problem: HyperparameterDensity, point: Vector, factor: Factor
) -> Hyperparameters:
    """Add the estimates at `point`, and the smooths' degrees of freedom by the factor there."""
    is_zero = (np.abs(point) < ZERO) & (np.arange(len(point)) >= problem.learns_dispersion)
    estimate = Nodes(np.where(is_zero, 0.0, point)[None], np.ones(1), 0.0)
    estimates, shares = reported_scales(problem, estimate)
    scales = replace(scales, estimates=estimates[:, 0], shares=shares)
    if not problem.layout.smooths:
        return scales
    edf = by_smooth(problem.layout, np.nan_to_num(factor.learned_shares()[0]))
    return replace(scales, edf=edf, test_ranks=by_smooth(problem.layout, factor.test_shares()[0]))


def _p_value_of_zero(
    likelihood: MarginalLikelihood, greatest_at: Vector, layout: Layout, grouping: int, term: str
) -> float:
    """Test one sd by the likelihood ratio, which follows Stram and Lee's mixture of chi-squares."""
    group = layout.groups[grouping]
    place = group.terms.index(term)
    n_sds = len(group.terms) // (1 if group.mixing is None else len(group.mixing))
    is_tested = np.arange(len(group.terms)) % n_sds == place % n_sds  # classes share their sds
    factors = np.where(is_tested, _AS_GOOD_AS_ZERO, 1.0)
    matrix = np.asarray(np.linalg.solve(group.to_raw, factors[:, None] * group.to_raw), float)
    (greatest,), likelihood = likelihood.warmed(greatest_at[None])
    (value,), null = likelihood.constrained(Constraint(grouping, matrix)).warmed(greatest_at[None])
    if len(greatest_at) > 1 and greatest - value > TEST_GAIN:
        value = np.fmax(value, greatest_value(null, greatest_at))
    ratio = 2 * float(greatest - value)
    if not ratio > 0:
        return 0.5 if math.isfinite(ratio) else 0.0
    size = next((len(places) for places in group.sets if place in places), 1)
    tails = chdtrc(size, ratio) + (chdtrc(size - 1, ratio) if size > 1 else 0.0)
    return min(float(tails) / 2, 0.5)
