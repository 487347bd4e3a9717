"""Confidence intervals for the scales of a classical fit, from their restricted likelihood.

That likelihood times Jeffreys's prior is taken as a density, which alone would leave an sd of 0
outside every interval. So an sd also has a lump at 0, whose size is the p-value of the test that it
is 0. For one balanced grouping, the two together are close to the exact chi-square interval.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtrc

from linbayes.core.factors.protocol import Factor
from linbayes.core.integration.lattice import Nodes, Proposal
from linbayes.core.integration.mode import FromValues, Mode, maximise
from linbayes.core.latent.integral import reported_scales, sampled_scales
from linbayes.core.latent.problem import ScaleProblem
from linbayes.core.latent.variance_errors import coordinates_of
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.posterior.scales import Scales, scale_names
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.priors.roots import Roots

_CLEAR_OF_ZERO = 0.4  # an sd's lowest quantile over its median, past which 0 needs no test
_SEARCH_STEPS, _SEARCH_GAIN, _SPACING = 12, 0.01, 0.02


@dataclass(frozen=True)
class _WithoutSpread:
    """A criterion under which one raw term of one grouping doesn't vary."""

    criterion: Any
    group: int
    projection: Matrix

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        roots = self.criterion.roots(prior, theta, learned, fixed)
        chosen = roots.groups[self.group]
        return roots.with_values(
            [self.projection @ b.values if b is chosen else b.values for b in roots.blocks]
        )

    def log_prior(self, prior: LearnedPrior, theta: Matrix, log_spread: Vector | None) -> Vector:
        return np.zeros(len(theta))

    def profiled(self, precision: Vector) -> Any:
        return self.criterion.profiled(precision)

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> Any:
        return self.criterion.flat_volume(prior, factor)


def likelihood_sample(problem: ScaleProblem, mode: Mode, row_sd: float = 1.0) -> Nodes:
    """Return weighted points of θ, from the side of 0 on which the mode has each sd.

    `row_sd` is the error with which one row measures η, in the unit of the scales.
    """
    proposal, nodes = Proposal.around(mode, problem.is_sd), Nodes(mode.point[None], np.ones(1), 0.0)
    if not (proposal.n_free and problem.layout.groups):
        return replace(proposal, n_free=0).filled_in(nodes)
    signs = np.where(problem.prior.is_sd, np.copysign(1.0, problem.theta(nodes.points)[0]), 0.0)
    criterion: Any = problem.criterion
    one_sided = replace(problem, criterion=replace(criterion, orthant=signs))
    sample = proposal.filled_in(sampled_scales(one_sided, proposal))
    uncorrelated = coordinates_of(problem.prior, lambda group: bool(group.is_sd.all()))
    theta = np.abs(problem.theta(sample.points))[:, uncorrelated]
    # An sd is sinh θ times half the error of a level's mean, s. The prior is flat in log(sd² + s²).
    prior = np.sinh(2 * theta) / (np.sinh(theta) ** 2 + (2 * row_sd) ** 2)
    weights = sample.weights * (prior + 1e-12).prod(axis=1)
    return replace(sample, weights=weights / weights.sum())


def confidence_scales(problem: ScaleProblem, mode: Mode, sample: Nodes) -> Scales:
    """Return each scale's confidence distribution. The caller adds the estimates and the rest."""
    layout = problem.layout
    drawn = reported_scales(problem, sample)[0]
    if layout.plain_groups:  # a correlation is undefined at the one point whose sd is 0
        drawn = np.nan_to_num(drawn)
    scales = Scales.of_sample(drawn, sample.weights, {}, {})
    values, places = scales.values.copy(), np.cumsum(scales.weights) - scales.weights / 2
    groups = {group.name: at for at, group in enumerate(layout.groups) if not group.timeline}
    for at, (name, term, other) in enumerate(scale_names(layout)):
        if name in groups and not other and values[at, 0] < _CLEAR_OF_ZERO * scales.estimates[at]:
            lump = _p_value_of_zero(problem, mode, groups[name], term)
            above = scales.quantiles(at, (places - lump) / (1 - lump))
            values[at] = np.where(places > lump, above, 0.0)
    return replace(scales, values=values)


def _p_value_of_zero(problem: ScaleProblem, mode: Mode, at: int, term: str) -> float:
    """Test one sd by the likelihood ratio, whose law is Stram and Lee's mixture of chi-squares."""
    group = problem.layout.groups[at]
    place = group.terms.index(term)
    kept = np.arange(len(group.terms)) != place
    if group.mixing is not None:  # the classes share that sd
        n_shared = len(group.terms) // len(group.mixing)
        kept = np.arange(len(group.terms)) % n_shared != place % n_shared
    projection = np.linalg.solve(group.to_raw, kept[:, None] * group.to_raw)
    without = replace(problem, criterion=_WithoutSpread(problem.criterion, at, projection))
    (greatest,) = problem.log_density(mode.point[None])
    (value,) = without.log_density(mode.point[None])
    if len(mode.point) > 1 and greatest - value > _SEARCH_GAIN:
        search = FromValues(without.log_density, _SPACING)
        best = maximise(search, mode.point, _SEARCH_GAIN, _SPACING, _SEARCH_STEPS).point
        value = np.fmax(value, without.log_density(best[None])[0])
    ratio = 2 * float(greatest - value)
    if not ratio > 0:
        return 0.5 if math.isfinite(ratio) else 0.0
    size = next((len(places) for places in group.sets if place in places), 1)
    tails = chdtrc(size, ratio) + (chdtrc(size - 1, ratio) if size > 1 else 0.0)
    return min(float(tails) / 2, 0.5)
