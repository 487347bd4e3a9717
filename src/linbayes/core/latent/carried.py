"""Carrying the hyperparameters from one table to another that has nearly the same rows.

An anchor is a table whose hyperparameters were searched for. Another table's follow from its own
rows at the anchor's values: by importance weights for a posterior, and by one Newton step for an
estimate. Both are right to first order, and say how far they have gone. Past about one standard
error they give way to a search, whose table is the next anchor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.fits.strategy import Approximation
from linbayes.core.integration.lattice import Nodes, weighed
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.drafts import next_slot
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.latent.integral import Integrated, mean_edf, pools_of, reported_scales
from linbayes.core.latent.maximum import Maximum, off_exact_zero
from linbayes.core.latent.problem import HyperparameterDensity
from linbayes.core.latent.profile import Profile
from linbayes.core.latent.working_likelihood import held_across
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.hyperparameters import Hyperparameters

_FARTHEST = 1.0  # the squared length of a move, in standard errors
_LEAST_SPREAD = 0.01  # an sd of the nodes; along an axis that has none, weights can move nothing
_LEAST_CURVATURE = 1.0  # that a step divides by, as a flat likelihood is far from quadratic
_SETTLED = 1e-3  # the gain of a last step, which is 0.05 standard errors and leaves far less

Integral = Callable[[FamilyEvidence], tuple[FamilyEvidence, Integrated]]


@dataclass(frozen=True)
class _Posterior:
    """An anchor's posterior, and its log density at the nodes that it kept."""

    problem: FamilyEvidence
    integrated: Integrated
    log_density: Vector

    @staticmethod
    def of(problem: FamilyEvidence, integrated: Integrated) -> _Posterior | None:
        """Return the anchor, unless its nodes can't follow a move or would be slow to refit."""
        nodes = integrated.nodes
        centre = nodes.weights @ nodes.points
        covariance = ((nodes.points - centre).T * nodes.weights) @ (nodes.points - centre)
        is_spread = len(centre) and np.linalg.eigvalsh(covariance)[0] > _LEAST_SPREAD**2
        is_affordable = problem.strategy.holds_sites or len(nodes.points) <= problem.most_nodes
        if not (integrated.converged and is_spread and is_affordable):
            return None
        if problem.warm is None:
            laplace = problem.using(Approximation.LAPLACE)
            problem = problem.starting_from(laplace.solve(centre[None], np.zeros(1), _SETTLED))
        problem = replace(problem, is_rough=True)
        return _Posterior(problem, integrated, _density(problem, nodes).log_density(nodes.points))

    def carried(self, other: FamilyEvidence) -> tuple[FamilyEvidence, Integrated] | None:
        """Return another table's posterior at the same nodes, unless it lies too far away."""
        problem, before = self.problem.on_rows_of(other), self.integrated
        points, weights = before.nodes.points, before.nodes.weights
        density = _density(problem, before.nodes)
        evaluated = density.evaluate(points)
        if not (np.isfinite(evaluated.log_density).all() and np.all(evaluated.converged)):
            return None
        rises = evaluated.log_density - self.log_density
        # The variance of a log likelihood ratio is the squared length of the move.
        if not weights @ (rises - weights @ rises) ** 2 <= _FARTHEST:
            return None
        nodes = _tilted(before.nodes, rises)
        sample = _tilted(before.sample, _interpolated(before.nodes, rises, before.sample.points))
        conditionals = evaluated.conditionals(np.arange(len(points)))
        conditionals = conditionals.pooled(nodes.weights, pools_of(density, points))
        values, shares = reported_scales(density, sample)
        edf = mean_edf(density, conditionals, nodes.weights)
        return problem, replace(
            before,
            posterior=GaussianMixture(
                problem.structure, nodes.weights, problem.dispersions(points), conditionals
            ),
            nodes=nodes,
            scales=Hyperparameters.of_sample(values, sample.weights, edf, shares),
            log_evidence=nodes.log_integral,
            sample=sample,
        )


def _density(problem: FamilyEvidence, nodes: Nodes) -> HyperparameterDensity:
    return held_across(problem, nodes) if problem.strategy.holds_sites else problem


def _tilted(nodes: Nodes, rises: Vector) -> Nodes:
    with np.errstate(divide="ignore"):
        return weighed(nodes.points, np.log(nodes.weights) + rises + nodes.log_integral)


def _interpolated(nodes: Nodes, values: Vector, points: Matrix) -> Vector:
    """Return the plane through the nodes' values at other points, within those values' range."""
    centre, mean = nodes.weights @ nodes.points, nodes.weights @ values
    roots = np.sqrt(nodes.weights)
    design = (nodes.points - centre) * roots[:, None]
    slopes = np.linalg.lstsq(design, (values - mean) * roots, rcond=None)[0]
    return np.asarray(np.clip(mean + (points - centre) @ slopes, values.min(), values.max()))


def carried_or_found(
    problem: FamilyEvidence, integral: Integral
) -> tuple[FamilyEvidence, Integrated]:
    """Return the posterior by carrying an anchor's, if there is one near, or else by `integral`."""
    slot = next_slot(_Posterior)
    if slot is None:
        return integral(problem)
    anchor = slot.anchor
    if anchor and _are_alike(anchor.problem, problem) and (carried := anchor.carried(problem)):
        return carried
    found = integral(problem)
    slot.anchor = _Posterior.of(*found)
    return found


def _are_alike(one: FamilyEvidence, other: FamilyEvidence) -> bool:
    """Say whether two problems are of one model, as a fit may try others on its way."""
    return (
        type(one.family) is type(other.family)
        and one.family.dispersion_parameter == other.family.dispersion_parameter
        and one.structure.width == other.structure.width
        and np.array_equal(one.is_sd, other.is_sd)
    )


@dataclass
class AtMaximum:
    """What is costly to find at an anchor's maximum, and changes little when that moves."""

    moves: Matrix | None = None  # of the coefficients, along each axis of the estimates' error
    restricted: Maximum[Profile] | None = None
    sample: Nodes | None = None  # for the intervals, about the restricted maximum if there is one


@dataclass(frozen=True)
class Maxima:
    """The maximum that a fit reports, and Laplace's, whose height compares between formulas."""

    reported: Maximum[Profile]
    laplace: Maximum[Profile]
    step: Vector | None = None  # from an anchor's estimates, if these were carried from there
    at_anchor: AtMaximum = field(default_factory=AtMaximum)

    @property
    def mode(self) -> Mode:
        return self.reported.mode

    def moved(self, maximum: Maximum[Profile]) -> Maximum[Profile]:
        """Carry another of the anchor's maxima to these rows."""
        assert self.step is not None
        near = self.laplace.likelihood
        moved = _moved(maximum, near, self.step)
        if self.reported is not self.laplace:  # whose sites are of another kind
            return moved
        likelihood = replace(moved.likelihood, warm=near.warm, warm_gradient=near.warm_gradient)
        return replace(moved, likelihood=likelihood)

    def carried(self, other: Profile) -> Maxima | None:
        """Return another table's maxima by one Newton step, unless they lie too far away."""
        mode = self.laplace.mode
        likelihood = _on_rows_of(self.laplace.likelihood, other)
        start = off_exact_zero(likelihood, mode.point)
        _, (gradient,), likelihood = likelihood.gradients(start[None])
        curvatures, axes = np.linalg.eigh(mode.curvature)
        step = axes @ (gradient @ axes / np.maximum(curvatures, _LEAST_CURVATURE))
        if not gradient @ step <= _FARTHEST:
            return None
        step = np.where(start == mode.point, step, 0.0)
        laplace = Maximum(likelihood, replace(mode, point=mode.point + step))
        reported = laplace if self.reported is self.laplace else _moved(self.reported, other, step)
        return Maxima(reported, laplace, step, self.at_anchor)


def _on_rows_of(likelihood: Profile, other: Profile) -> Profile:
    criterion = replace(other.criterion, adjusted=likelihood.criterion.adjusted)
    return replace(likelihood.on_rows_of(other), criterion=criterion, ample_gain=_SETTLED)


def _moved(maximum: Maximum[Profile], other: Profile, step: Vector) -> Maximum[Profile]:
    mode = replace(maximum.mode, point=maximum.mode.point + step)
    return Maximum(_on_rows_of(maximum.likelihood, other), mode)


def carried_or_sought(likelihood: Profile, search: Callable[[Profile], Maxima]) -> Maxima:
    """Return the maxima by carrying an anchor's, if there is one near, or else by `search`."""
    slot = next_slot(Maxima)
    if slot is None or not len(likelihood.is_sd):
        return search(likelihood)
    anchor = slot.anchor
    is_alike = anchor and _are_alike(anchor.laplace.likelihood, likelihood)
    if anchor and is_alike and (carried := anchor.carried(likelihood)):
        return carried
    maxima = search(likelihood)
    slot.anchor = maxima if maxima.laplace.mode.converged else None
    return maxima
