"""The Bayesian twin of a classical fit whose scales are in doubt, which gives predictions' errors.

`posterior.scale_errors` says why they need it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.families.joint import CompoundFamily, JointFamily
from linbayes.core.fits.strategy import Approximation
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.criterion import Bayes
from linbayes.core.latent.drafts import is_draft
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.latent.integral import integrate_scales
from linbayes.core.latent.problem import HyperparameterDensity
from linbayes.core.latent.reml_estimate import Perturbations
from linbayes.core.latent.variance_errors import has_loose_groups
from linbayes.core.latent.walks import may_wander
from linbayes.core.methods.latent import LatentModel
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.summaries.layout import Layout

F = TypeVar("F", bound=GaussianMixture)

_WELL_KNOWN = 0.1  # a standard error of a log sd, below which derivatives allow for it well
_FURTHER_SD = 3.0  # of the standardised coefficients of a second predictor, which are log odds


def _needs_integral(problem: HyperparameterDensity, mode: Mode) -> bool:
    """Say whether a series or a surface has hyperparameters that are in doubt."""
    has_surface = any(smooth.shares is not None for smooth in problem.layout.smooths)
    if not (problem.layout.paths or has_surface):
        return False
    is_loose = Proposal.around(mode, mode.point != 0, _WELL_KNOWN).n_free > 0
    return is_loose or may_wander(problem, mode.point)


def _groups_need_it(problem: HyperparameterDensity, point: Vector, axes: Matrix) -> bool:
    """Say whether a grouping's variance is in doubt. A draft leaves that to the whole fit."""
    return not is_draft() and has_loose_groups(problem.prior, point, axes)


def with_reml_scale_errors(posterior: F, nodes: Perturbations, *, for_groups: bool) -> F:
    """Attach the posterior of the same rows under the hyperparameters' priors, if it is needed.

    Without `for_groups`, only a series or a surface can call for it.
    """
    problem = nodes.maximum.likelihood.problem
    groups_need_it = for_groups and _groups_need_it(problem, nodes.points[0], nodes.axes)
    if not (groups_need_it or _needs_integral(problem, nodes.maximum.mode)):
        return posterior
    problem = replace(problem, criterion=Bayes(), rows=nodes.rows[0])
    integrated = integrate_scales(problem, problem.mode()).posterior
    # Where the noise has a formula, that holds σ and a dispersion is a factor on it.
    unit = posterior.dispersions[0] / nodes.sigmas[0] ** 2
    integrated = replace(integrated, dispersions=unit * integrated.dispersions)
    return replace(posterior, integrated=integrated)


def with_scale_errors(
    posterior: F, problem: FamilyEvidence, mode: Mode, n_first: int, *, for_groups: bool
) -> F:
    """Attach that posterior to a fit by maximum likelihood, if it is needed.

    The first `n_first` flat coordinates are those of the first formula.
    """
    axes = Proposal.around(mode, problem.is_sd).axes
    groups_need_it = for_groups and _groups_need_it(problem, mode.point, axes)
    if not (groups_need_it or _needs_integral(problem, mode)):
        return posterior
    bayesian = problem.as_kind(FamilyEvidence, criterion=Bayes()).using(Approximation.CORRECTED)
    if isinstance(problem.family, JointFamily):
        # At some sds a series explains the extra zeros, and a flat prior has no posterior.
        (first,) = problem.prior.predictors
        precision = first.dense.precision.copy()
        precision[np.flatnonzero(precision == 0)[n_first:]] = _FURTHER_SD**-2
        first = replace(first, dense=replace(first.dense, precision=precision))
        bayesian = replace(bayesian, prior=replace(problem.prior, predictors=(first,)))
    if problem.layout.noise and isinstance(problem.family, CompoundFamily):
        bayesian = replace(bayesian, family=replace(problem.family, noise_unit=problem.unit))
    return replace(posterior, integrated=LatentModel(bayesian).integrated().posterior)


def averaged_sentences(posterior: object, layout: Layout) -> list[str]:
    """Return what a summary says of a twin that serves the groups."""
    if not (
        layout.plain_groups and isinstance(posterior, GaussianMixture) and posterior.integrated
    ):
        return []
    return ["The scales are in doubt, so intervals for groups and rows are averaged over them."]
