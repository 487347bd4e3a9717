"""What `reml` and `bayes-linear` do with us(visit | id), which makes either of them an MMRM."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import gammainccinv

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.factors.level_sums import LevelSums, sum_levels
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.visit_noise import VisitNoise, sds_and_correlations
from linbayes.core.integration.mixture import t_quantile
from linbayes.core.latent.criterion import Bayes
from linbayes.core.latent.gaussian_evidence import GaussianRows
from linbayes.core.latent.maximum import Maximum, highest_maximum
from linbayes.core.latent.reml_estimate import STEP, Perturbations
from linbayes.core.latent.restricted import Restricted
from linbayes.core.latent.unstructured import Unstructured, VisitModel
from linbayes.core.latent.visit_posterior import integrate_visits
from linbayes.core.methods.aliased import aliased_columns
from linbayes.core.methods.latent_fit import latent_fit
from linbayes.core.methods.method import Method, refuse_update, require_one_response
from linbayes.core.methods.multilevel import GaussianModel
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.posterior.visit_covariance import VisitCovariance
from linbayes.core.priors.flexible import FLEX
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, quoted

_MOST_EFFECTS = 500  # of the groupings beside the visits, which all stand in one dense matrix
_FAR, _MOST_RESTARTS = 1.0, 4  # in Bartlett's coordinates, where that is a factor of e on an sd


def require_beside_visits(method: Method[Any], layout: Layout) -> None:
    """Refuse the options and the terms that can't go with a covariance of visits."""
    visits, rows = layout.visits, method.row_design
    assert visits is not None
    name, instead = visits.name, f"use (1 | {visits.subject}) in its place"
    require_one_response(layout, name)
    if layout.noise or method.known_sigma is not None:
        option = "noise" if layout.noise else "se" if rows.weight_type == "se" else "sigma"
        raise InputError(
            f"{name} learns the noise at each visit, so it can't go with {option}. Drop {option}, "
            f"or {instead}."
        )
    if rows.survey_strata or rows.sampled:
        raise InputError(
            f"{name} has no survey errors, and takes no sampling weights. For "
            f"those, drop it and give cluster={quoted(visits.subject)}."
        )
    if rows.subject:
        raise InputError(f"subject is for the spans of Surv(), and {name} names its own. Drop it.")
    if layout.paths:
        raise InputError(
            f"{layout.paths[0].name} is a series, which can't go with {name}. Keep one of the two."
        )
    for smooth in (smooth for smooth in layout.smooths if smooth.kind == FLEX):
        raise InputError(f"{smooth.name} can't go with {name}. For a curve, write s(x).")
    effects = sum(group.n_levels * len(group.terms) for group in layout.groups)
    if effects > _MOST_EFFECTS:
        raise InputError(
            f"Beside {name}, groups may have {_MOST_EFFECTS} effects in all, and these have "
            f"{effects:,}. Use a coarser grouping, or {instead}."
        )


def sums_of_visits(method: Method[Any], source: Source, previous: object) -> LevelSums:
    """Sum the rows as if they were independent, which gives the prior its units."""
    visits = source.layout.visits
    assert visits is not None
    if previous is not None:
        raise refuse_update(method.name, f"the covariance in {visits.name} is")
    if not method.precisions and source.fold(_has_counts, operator.or_):
        raise InputError(
            f"A count makes several rows of one, and {visits.name} takes one row for each subject "
            f"and visit. Give each subject its own {visits.subject} and rows. If a row is an "
            'average of that many, give weight_type="precision".'
        )
    return sum_levels(source, kind="dense")


def _has_counts(block: Block) -> bool:
    return block.weight is not None and bool((block.weight != 1).any())


def maximum_of_visits(even: Restricted, source: Source) -> Maximum[Restricted]:
    """Maximise a likelihood over the visits' covariance, in place of its even noise.

    The coordinates suit only covariances near their origin, so a search that ends far away is made
    again from there.
    """
    model = VisitModel.of(source, even.problem.prior.predictors[0], even.problem.structure)
    noise = Unstructured(model, model.coordinates())
    maximum = highest_maximum(replace(even, noise=noise))
    for _ in range(_MOST_RESTARTS):
        slopes = maximum.mode.point[: noise.n_slopes]
        if np.abs(slopes).max() < _FAR:
            break
        noise = noise.about(slopes)
        maximum = highest_maximum(replace(even, noise=noise))
    noise.require_determined(maximum.mode)
    return maximum


def _outcome(model: VisitModel, covariance: VisitCovariance, scales: Hyperparameters) -> VisitNoise:
    attendance = model.sums.attendance.astype(np.intp)
    return VisitNoise(covariance, scales, int(model.sums.counts.sum()), attendance)


def estimated_visits(nodes: Perturbations, noise: Unstructured) -> VisitNoise:
    """Return REML's covariance, with the errors that these nodes give it."""
    shapes = noise.shapes(nodes.points[:, : noise.n_slopes])
    covariances: Array = nodes.sigmas[:, None, None] ** 2 * shapes
    covariance = VisitCovariance(covariances[0], (covariances[1:] - covariances[0]) / STEP)
    values = sds_and_correlations(noise.model.layout, np.asarray(np.linalg.cholesky(covariances)))
    return _outcome(noise.model, covariance, _confidence_scales(values, len(covariances[0])))


def _confidence_scales(values: Matrix, n_visits: int) -> Hyperparameters:
    """Return confidence distributions, from the sds and correlations at and beside the estimate.

    A variance is a chi-square on Satterthwaite's degrees of freedom, which is exact without
    dropout. A correlation takes Fisher's z, as a t on the subjects that its error is worth.
    """
    unbounded = np.vstack([np.log(values[:n_visits]), np.arctanh(values[n_visits:])])
    errors = np.linalg.norm(unbounded[:, 1:] - unbounded[:, :1], axis=1)[:, None] / STEP
    halves, of_z = 1 / (4 * errors[:n_visits] ** 2), errors[n_visits:]

    def quantiles(probabilities: Vector) -> Matrix:
        sds = values[:n_visits, :1] * np.sqrt(halves / gammainccinv(halves, probabilities))
        z = unbounded[n_visits:, :1] + of_z * t_quantile(probabilities, np.maximum(of_z**-2, 1.0))
        return np.vstack([sds, np.tanh(z)])

    return Hyperparameters.of_quantiles(values[:, 0], quantiles)


def fit_visits(
    method: Method[Any], source: Source, previous: RegressionFit | None, stated: Prior | None
) -> RegressionFit:
    """Fit the Bayesian model."""
    layout, source = source.layout, source.kept()
    sums = sums_of_visits(method, source, previous)
    gaussian = GaussianModel(layout, sums.column_summary, method.precisions, stated)
    prior, mean = gaussian.prior(gaussian.weak(), sums.shift)
    problem = gaussian.problem(prior, GaussianRows.of_sums(sums, mean))
    problem = replace(problem, criterion=Bayes(proper_dispersion=False))
    model = VisitModel.of(source, prior, problem.structure)
    integrated, roots = integrate_visits(problem, model)
    weights = integrated.sample.weights
    covariance: Array = np.einsum("n,nij,nkj->ik", weights, roots, roots, optimize=True)
    scales = Hyperparameters.of_sample(sds_and_correlations(layout, roots), weights, {}, {})
    fit = latent_fit(problem, integrated)

    dense, theta = prior.dense, weights @ problem.log_scales(integrated.sample.points)
    (sds,) = problem.prior.roots(theta[None], 1.0, np.ones(1)).columns.values
    is_flat = dense.precision == 0
    marginals = MarginalPriors.of(
        layout, prior.shift, dense.mean, (dense.basis * sds)[:, ~is_flat], dense.basis[:, is_flat]
    )
    return replace(
        fit,
        responses=(replace(fit.responses[0], prior=marginals),),
        outcome=_outcome(model, VisitCovariance(covariance), scales),
        moments=None,
        notices=(*fit.notices, *aliased_columns(sums.column_summary.moments, layout)),
        precisions=method.precisions,
        method="importance sampling of the covariance",
    )
