"""The posterior of a latent Gaussian model of any family, found as its strategy says.

The steps are: search for the hyperparameters' mode, integrate over them, and refine the result.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.strategy import Approximation, Reason, Refinement
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.carried import carried_or_found
from linbayes.core.latent.correction import closest_if_separated
from linbayes.core.latent.drafts import is_draft, remember, resumed
from linbayes.core.latent.family_evidence import FamilyEvidence, conditionals_of
from linbayes.core.latent.integral import Integrated, integrate_scales, pools_of
from linbayes.core.latent.ridges import may_trade_with_noise
from linbayes.core.latent.rough_modes import rougher_by
from linbayes.core.latent.sampled import resampled
from linbayes.core.latent.skew import with_skew
from linbayes.core.latent.strategy import EP_FAILED, after_failed_ep
from linbayes.core.latent.thin_levels import integrated_closely
from linbayes.core.latent.variational import closest_gaussian
from linbayes.core.latent.working_likelihood import FixedWorkingLikelihood, searched_by_holding
from linbayes.core.posterior.conditionals import Conditionals


def approximated(problem: FamilyEvidence) -> tuple[FamilyEvidence, Integrated]:
    """Return the problem with the strategy that was followed in the end, and its posterior."""
    problem, integrated = carried_or_found(problem, _integrated)
    strategy = problem.strategy
    if strategy.approximation is Approximation.EP and not integrated.converged:
        problem, integrated = approximated(replace(problem, strategy=after_failed_ep(strategy)))
        return problem, replace(integrated, notices=[*integrated.notices, EP_FAILED])
    if strategy.refinement is not Refinement.NONE:
        return (problem, integrated) if is_draft() else _refined(problem, integrated)
    if (closest := _if_separated(problem, integrated)) is not None:
        strategy = strategy.using(Approximation.VARIATIONAL, Reason.SEPARATED_CLASSES)
        return replace(problem, strategy=strategy), closest
    return problem, integrated


def _integrated(problem: FamilyEvidence) -> tuple[FamilyEvidence, Integrated]:
    density, mode = highest_mode(problem)
    problem, integrated = integrated_closely(_as_searched(problem, density), density, mode)
    if integrated.higher is None:
        return problem, integrated
    return integrated_closely(problem, *_climbed(problem, integrated.higher))


def integrated_plainly(problem: FamilyEvidence) -> tuple[FamilyEvidence, Integrated]:
    """Return the posterior under the strategy's approximation, with no further step."""
    density, mode = highest_mode(problem)
    return _as_searched(problem, density), integrate_scales(density, mode)


def _as_searched(
    problem: FamilyEvidence, density: FamilyEvidence | FixedWorkingLikelihood
) -> FamilyEvidence:
    """Return the problem with a strategy that says whether its search could hold the sites."""
    return problem if isinstance(density, FixedWorkingLikelihood) else _refitting(problem)


def _refitting(problem: FamilyEvidence) -> FamilyEvidence:
    return replace(problem, strategy=replace(problem.strategy, holds_sites=False))


def highest_mode(problem: FamilyEvidence) -> tuple[FamilyEvidence | FixedWorkingLikelihood, Mode]:
    """Find the hyperparameters' mode, or the higher of two where a smooth has a rougher one.

    The first result is the density to integrate, which has the sites from near that mode.
    """
    density, mode = _higher_of_two(problem, resumed(type(problem.criterion), problem.start))
    remember(type(problem.criterion), mode)
    return density, mode


def _higher_of_two(
    problem: FamilyEvidence, start: Vector
) -> tuple[FamilyEvidence | FixedWorkingLikelihood, Mode]:
    density, mode = _climbed(problem, start)
    if not problem.layout.smooths:
        return density, mode
    solution = density.first_guess(mode.point[None])
    n_for_dispersion = problem.n if problem.learns_dispersion else None
    moves = rougher_by(problem.prior, solution.factor, solution.point.flat[0], n_for_dispersion)
    if not moves.any():
        return density, mode
    rough_start = mode.point + np.pad(moves, (int(problem.learns_dispersion), 0))
    rough_density, rough_mode = _climbed(_as_searched(problem, density), rough_start)
    height = density.log_density(mode.point[None])[0]
    if rough_mode.converged and rough_density.log_density(rough_mode.point[None])[0] > height:
        return rough_density, rough_mode
    return density, mode


def _climbed(
    problem: FamilyEvidence, start: Vector
) -> tuple[FamilyEvidence | FixedWorkingLikelihood, Mode]:
    if not len(start):
        return problem, Mode(np.zeros(0), np.zeros((0, 0)), True)
    if problem.strategy.holds_sites and (held := searched_by_holding(problem, start)):
        working, mode = held
        if not may_trade_with_noise(problem, mode):
            return working, mode
        # Sites that are held at a few dispersions can't follow it so far.
        problem, start = replace(problem, warm=working.sites.take(working.middle)), mode.point
    return _refitting(problem).searched(start)


def _refined(problem: FamilyEvidence, integrated: Integrated) -> tuple[FamilyEvidence, Integrated]:
    """Take the strategy's refinement, and strike it out if it finds nothing to mend."""
    if problem.strategy.refinement is Refinement.SKEW:
        mixture = with_skew(problem.rows, problem.family, integrated.posterior)
    else:
        mixture = resampled(problem, integrated)
    if mixture is None:
        strategy = replace(problem.strategy, refinement=Refinement.NONE)
        return replace(problem, strategy=strategy), integrated
    return problem, replace(integrated, posterior=mixture)


def _if_separated(problem: FamilyEvidence, integrated: Integrated) -> Integrated | None:
    """Give each node its closest Gaussian, if several classes are nearly separated."""
    family, strategy = problem.family, problem.strategy
    if not isinstance(family, Softmax) or problem.layout.paths:
        return None
    if strategy.approximation is not Approximation.CORRECTED:
        return None
    points, weights = integrated.nodes.points, integrated.nodes.weights
    mode = problem.using(Approximation.LAPLACE).solve(points[[weights.argmax()]], np.zeros(1))
    likeliest = closest_if_separated(problem.rows, family, mode, strategy)
    if likeliest is None:
        return None
    nodes = []
    for point in points:
        # It starts from the Gaussian that the likeliest node's averaged rows give it.
        start = likeliest.sites.solved(problem.structure, problem.roots(point[None]))
        nodes.append(conditionals_of(closest_gaussian(problem.rows, family, start)))
    pooled = Conditionals.joined(nodes).pooled(weights, pools_of(problem, points))
    return replace(integrated, posterior=replace(integrated.posterior, nodes=pooled))
