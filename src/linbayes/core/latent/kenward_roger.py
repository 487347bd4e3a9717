"""Kenward and Roger's (1997) allowance for a REML fit's variances being estimates.

Let M hold all the columns, R be the noise's covariance and G the coefficients' prior one, so that
H = MᵀR⁻¹M is the information and C the covariance of the estimates. Along one axis of the
variances' error, the estimate of the sum w moves by eᵀP y, where P = R⁻¹ - R⁻¹M C MᵀR⁻¹ is also
the covariance of P y, and

    e = M dG (w - H C w) - dR R⁻¹ M C w.

So the true variance is larger by Λ = Σ eᵀP e, and the estimate of C is too small by as much again.
The adjusted covariance is C + 2Λ. It takes no second derivatives of R or G, so it is the same
however they are parameterised: this is the linear form, which is exact for groups and for visits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, or_one, runs
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, Information
from linbayes.core.factors.structure import Structure
from linbayes.core.latent.gaussian_evidence import GaussianEvidence
from linbayes.core.latent.problem import CELLS
from linbayes.core.latent.reml_estimate import Perturbations
from linbayes.core.linalg.factor import triangularise
from linbayes.core.posterior.classical import ClassicalEstimate, SatterthwaiteNodes
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.roots import Roots

_FEWEST_PROBES, _MOST_PROBES = 32, 512  # for a grouping. Up to so many levels, traces are exact.
_ROUNDING = 1e-9  # a share of some information, below which there is none


@dataclass(frozen=True)
class _Estimate:
    """The first of some nodes, as matrices that multiply many vectors. They are for a σ of 1."""

    structure: Structure
    nodes: Conditionals

    def information(self, node: int = 0) -> Information:
        information = self.nodes.information
        assert not isinstance(information, np.ndarray)
        return information if information.n_nodes == 1 else information.take(np.array([node]))

    @cached_property
    def _factor(self) -> Factor:
        return self.nodes.take(np.zeros(1, np.intp)).factor(self.structure)

    def information_times(self, vectors: Coefficients, node: int = 0) -> Coefficients:
        return self.information(node).times(vectors, self.structure)

    def covariance_times(self, vectors: Coefficients) -> Coefficients:
        return self._factor.prior.coefficients(self._factor.solve(vectors).move)

    def prior_times(self, vectors: Coefficients, node: int = 0) -> Coefficients:
        """Multiply by L Lᵀ, for a node's prior root L."""
        parts = vectors.plain(self.structure.n_columns), *self.structure.effects(vectors)
        products = []
        for root, part in zip(self.nodes.roots.take(np.array([node])).blocks, parts, strict=True):
            (product,) = root.times(root.transposed_times(part.reshape(len(part), -1).T[None]))
            products.append(product.T.reshape(part.shape))
        return self.structure.coefficients(products[0], products[1:])

    def zeros(self, count: int) -> Coefficients:
        shapes = zip(self.structure.n_terms, self.structure.n_levels, strict=True)
        effects = [np.zeros((count, *shape)) for shape in shapes]
        return self.structure.coefficients(np.zeros((count, self.structure.n_columns)), effects)


def _times(factor: float, vectors: Coefficients) -> Coefficients:
    return vectors.scaled(np.full(vectors.n_nodes, factor))


def _adjustment(at: _Estimate, errors: SatterthwaiteNodes, second: Information | None) -> Matrix:
    """Return a root of 2Λ for the plain coefficients, as columns to add to the covariance's root.

    The nodes after the first are the steps of `errors`. Where they move the noise's covariance by
    more than a factor, `second` is Σ MᵀR⁻¹ dR R⁻¹ dR R⁻¹M over the axes.
    """
    size, n_steps = at.structure.n_columns, len(at.nodes.unit) - 1
    sums = at.zeros(size).with_plain(size, np.eye(size))
    covariances = at.covariance_times(sums)
    learned = at.information_times(covariances)
    prior = at.prior_times(unlearned := sums - learned)
    in_prior = [at.prior_times(unlearned, 1 + step) - prior for step in range(n_steps)]
    spread = np.zeros((size, size))
    if second is not None:
        spread += second.times(covariances, at.structure).inner_products(covariances)
    for axis in (np.eye(n_steps) if errors.axes is None else errors.axes).T / errors.step:
        by_prior = by_noise = at.zeros(size)  # dG (w - H C w), and dH C w
        for step in np.flatnonzero(axis).tolist():
            by_prior += _times(axis[step], in_prior[step])
            if second is not None:
                by_noise += _times(
                    axis[step], at.information_times(covariances, 1 + step) - learned
                )
        scores = at.information_times(by_prior) + by_noise  # MᵀR⁻¹e
        spread += by_prior.inner_products(scores + by_noise)
        spread -= scores.inner_products(at.covariance_times(scores))

    covariance = covariances.plain(size)
    sds = or_one(np.sqrt(np.maximum(covariance.diagonal(), 0.0)))
    values, axes = np.linalg.eigh((spread + spread.T) / np.outer(sds, sds))
    root = axes[:, values > _ROUNDING] * np.sqrt(values[values > _ROUNDING])
    # The groups' effects follow the plain coefficients by regression.
    weights = np.linalg.lstsq(covariance / np.outer(sds, sds), root, rcond=1e-12)[0]
    moves = covariances.combined(weights.T / sds).with_plain(size, root.T * sds)
    return at.nodes.unit[0] * at.structure.root_columns(moves)


class _Direction(NamedTuple):
    """The change in one grouping's covariance that is the outer square of a vector."""

    grouping: int
    vector: Vector


def _directions(problem: GaussianEvidence) -> list[_Direction]:
    """Return a basis of the groupings' covariances, along which none ceases to be one."""
    directions: list[_Direction] = []
    for number, (prior, _) in enumerate(problem.prior.groups):
        units = np.diag(1 / or_one(np.hypot(prior.columns.mean, prior.columns.sd)))
        for places in prior.grouping.sets:
            pairs = combinations_with_replacement(places, 2)
            directions += (_Direction(number, units[i] + units[j]) for i, j in pairs)
    return directions


def _traces(at: _Estimate, directions: list[_Direction], chosen: _Direction) -> Vector:
    """Return tr(P dV P dV') with each direction, and then tr(P dV), for the rows' covariance V.

    They are sums over the chosen grouping's levels. Where those are many, each probe takes several
    of them with random signs, which leaves a relative error of about one over their number.
    """
    structure, (grouping, vector) = at.structure, chosen
    n_levels, size = structure.n_levels[grouping], at.zeros(1).flat.size
    count = min(n_levels, int(np.clip(2 * CELLS // size, _FEWEST_PROBES, _MOST_PROBES)))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], n_levels)
    traces, before_fitting = np.zeros(len(directions) + 1), 0.0
    for batch in runs(np.arange(count), CELLS // size):
        levels = signs * (np.arange(n_levels) % count == batch[:, None])
        probes = structure.with_effects(
            at.zeros(len(batch)), grouping, levels[:, None] * vector[:, None]
        )
        informed = at.information_times(probes)
        left = informed - at.information_times(at.covariance_times(informed))
        effects = structure.effects(left)
        traces[:-1] += [((other @ effects[number]) ** 2).sum() for number, other in directions]
        traces[-1] += probes.dot(left).sum()
        before_fitting += probes.dot(informed).sum()
    # Plain terms may take up the grouping's columns, and then nothing is known of its variance.
    return traces * (traces[-1] > _ROUNDING * before_fitting)


def _expected_information(at: _Estimate, directions: list[_Direction], dof: float) -> Matrix:
    """Return REML's expected information in the directions, and then in V's log scale."""
    traces = np.array([_traces(at, directions, chosen) for chosen in directions])
    n_levels = np.array([at.structure.n_levels[grouping] for grouping, _ in directions])
    # Each entry was found from both sides, and that with fewer levels is the more exact.
    shares = (1 + np.sign(n_levels - n_levels[:, None])) / 2
    among = shares * traces[:, :-1] * np.outer(traces[:, -1] > 0, traces[:, -1] > 0)
    return np.block([[among + among.T, traces[:, -1:]], [traces[:, -1], dof]]) / 2


def _moved(roots: Roots, direction: _Direction, length: float) -> Roots:
    values: list[Array] = [block.values for block in roots.blocks]
    (root,) = values[1 + direction.grouping]
    values[1 + direction.grouping] = triangularise(root.T, length**0.5 * direction.vector).T[None]
    return roots.with_values(values)


def _by_expected_information(
    perturbations: Perturbations, errors: SatterthwaiteNodes
) -> tuple[Conditionals, SatterthwaiteNodes]:
    """Return steps in the groupings' covariances themselves, and their axes of error.

    Unlike a step in an sd, such a step still allows for a variance whose estimate is 0.
    """
    likelihood, estimate = perturbations.maximum.likelihood, perturbations.conditionals(1)
    problem = likelihood.problem
    directions, has_sigma = _directions(problem), problem.learns_dispersion
    at = _Estimate(problem.structure, estimate)
    information = _expected_information(at, directions, likelihood.dof)
    information[-1] *= has_sigma
    information[:, -1] *= has_sigma
    lengths = 1 / or_one(np.sqrt(information.diagonal()))
    values, axes = np.linalg.eigh(information * np.outer(lengths, lengths))
    axes = axes[:, values > _ROUNDING] / np.sqrt(values[values > _ROUNDING])
    steps = errors.step * lengths
    moved = (_moved(estimate.roots, *pair) for pair in zip(directions, steps, strict=False))
    units = np.full(len(steps) + 1, estimate.unit[0])
    units[-1] *= np.sqrt(1 + steps[-1])
    nodes = replace(
        estimate, roots=Roots.joined([estimate.roots, *moved, estimate.roots]), unit=units
    )
    no_limit = np.where(np.isnan(errors.degrees), np.nan, np.inf)
    along = SatterthwaiteNodes(errors.step, lengths[-1] * axes[-1], no_limit, axes=axes)
    return nodes, replace(along, least_dof=errors.least_dof)


def with_kenward_roger(
    posterior: ClassicalEstimate, perturbations: Perturbations
) -> ClassicalEstimate:
    """Give a REML fit the adjusted covariance, and what its degrees of freedom are found from.

    The variances' error is by their expected information where they are only those of groupings,
    as in pbkrtest. Otherwise it is by the observed one, as in SAS and in R's mmrm.
    """
    likelihood, errors = perturbations.maximum.likelihood, posterior.satterthwaite
    problem, noise, layout = likelihood.problem, likelihood.noise, likelihood.problem.layout
    assert errors is not None
    if layout.groups and not (noise or layout.smooths or layout.paths):
        nodes, errors = _by_expected_information(perturbations, errors)
    else:
        nodes = perturbations.conditionals(len(perturbations.points))
    second = None
    if noise is not None:
        slopes, axes = (
            perturbations.points[0, : noise.n_slopes],
            perturbations.axes[: noise.n_slopes],
        )
        second = noise.second_order(slopes, axes, problem.prior.predictors[0], problem.structure)
    adjustment = _adjustment(_Estimate(problem.structure, nodes), errors, second)
    # The estimate comes twice: with the adjustment, and without it for the steps to start from.
    twice = np.append(0, np.arange(len(nodes.unit)))
    repeated = replace(nodes, mean=nodes.mean.take(0 * twice)).take(twice)
    return replace(
        posterior,
        nodes=repeated.with_mean(nodes.mean),
        satterthwaite=replace(errors, kenward_roger=adjustment),
    )
