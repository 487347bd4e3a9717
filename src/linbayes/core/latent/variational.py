"""The Gaussian closest to a posterior of several classes, where they are nearly separated.

Laplace's covariance fails there: at the mode the rows are all but certain, and so say nothing.
The Gaussian q of least KL(q, posterior) has the gradient and the Hessian of the loss averaged
over itself (Opper and Archambeau, 2009). Damped Newton steps find it, with each row's averages
taken at fixed points.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from linbayes.common.arrays import Array, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, Gaussians, Information, joined_information
from linbayes.core.families.softmax import Softmax
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows, summed_terms
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block
from linbayes.parallel.progress import report_step

_TOLERANCE = 5e-4  # in the divergence, for each coefficient: about 0.03 of its sd
_MOST_PASSES = 100
# The share of the way that the Hessian moves in a pass. The mean takes a longer step, and keeps
# some of its last one, since it has far to go along the ray that separates the classes.
_FIRST_RATE, _MEAN_RATE, _MOMENTUM = 0.5, 1.4, 0.4


@dataclass(frozen=True)
class _Trial:
    """One Gaussian, and the rows' loss, gradient and Hessian averaged over it."""

    point: Coefficients
    cross: Information
    factor: Factor
    divergence: float  # from the posterior, less the log evidence
    gradient: Coefficients
    mean_cross: Information


def closest_gaussian(
    rows: LatentRows, family: Softmax, start: Solution, growth: float = 1.0
) -> Solution:
    """Return the Gaussian of least divergence at one node. Its log mass is a bound on the evidence.

    It starts from `growth` times the mean of `start`, with a curvature to match.
    """
    family, roots = family.by_pairs(), start.factor.roots
    tried = partial(_trial, rows, family, roots, start.factor.prior.coefficients(start.point))
    times = np.full(1, growth)
    best = tried(start.point.scaled(times), start.sites.cross.summed(times**1.5))
    tolerance, rate = _TOLERANCE * start.point.flat.size, _FIRST_RATE
    move, converged = start.point.scaled(np.zeros(1)), False
    for _ in range(_MOST_PASSES):
        report_step("Refining the posterior")
        cross = joined_information([best.cross, best.mean_cross]).summed(np.array([1 - rate, rate]))
        factor = cross.factor(rows.designs.structure, roots)
        newton = factor.solve(best.gradient, best.point)
        step = newton.move.scaled(np.full(1, _MEAN_RATE * rate))
        move = step + move.scaled(np.full(1, _MOMENTUM))
        trial = tried(best.point + move, cross, factor)
        gain = best.divergence - trial.divergence
        converged = abs(gain) < tolerance and newton.squared_length[0] / 2 < 4 * tolerance
        if not gain > 0:
            rate, move = 0.6 * rate, move.scaled(np.zeros(1))
        if gain > -10 * tolerance:
            best = trial
        if converged:
            break
    return _solution(rows, start, best, converged)


def _trial(
    rows: LatentRows,
    family: Softmax,
    roots: Roots,
    ranked_by: Coefficients,
    point: Coefficients,
    cross: Information,
    factor: Factor | None = None,
) -> _Trial:
    """Evaluate the Gaussian that has this mean of u and this information.

    Its divergence is E loss + (Σ (E u² - 1) + log det A) / 2, for its precision A. `ranked_by`
    fixes the order of each row's classes, so that trials share their points.
    """
    factor = factor or cross.factor(rows.designs.structure, roots)
    work = partial(_averaged, family, factor.gaussians(point), ranked_by)
    loss, gradient, mean_cross = rows.total(1, work)
    # A term's gradient in its prior sds is (E u² - 1) over those sds.
    pairs = zip(roots.blocks, factor.evidence_gradients(point), strict=True)
    excess = sum(np.sum(block.values * gradient) for block, gradient in pairs)
    divergence = loss + (excess + factor.log_determinant) / 2
    return _Trial(point, cross, factor, float(divergence[0]), gradient, mean_cross)


def _averaged(
    family: Softmax, gaussians: Gaussians, ranked_by: Coefficients, designs: Designs, rows: Block
) -> tuple[Vector, Coefficients, Information]:
    """Sum the rows' loss, gradient and information, each averaged over the Gaussian."""
    eta, order = (
        designs.eta(rows, coefficients)[:, 0] for coefficients in (gaussians.mean, ranked_by)
    )
    loss, *derivatives = family.averaged_terms(
        rows.y, eta, designs.covariances(rows, gaussians)[0], order
    )
    gradient, curvatures = (part[:, None] for part in derivatives)
    return summed_terms(designs, rows, family, (loss[None], gradient, curvatures))


def _solution(rows: LatentRows, start: Solution, best: _Trial, converged: bool) -> Solution:
    """Return a trial as a solution, with sites that give its mean and covariance."""
    mean = best.factor.prior.coefficients(best.point)
    natural = best.gradient + best.cross.times(mean, rows.designs.structure)
    sites = Sites(best.cross, natural, np.zeros(1))
    log_mass: Array = np.full(1, -best.divergence)
    return Solution(
        sites=sites,
        factor=best.factor,
        point=best.point,
        log_mass=log_mass,
        converged=np.full(1, converged),
        history=start.history,
        variational=True,
    )
