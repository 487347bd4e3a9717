"""Making a fit from a latent model's posterior."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from linbayes.core.fits.coefficient_priors import of_latent_model
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.latent.criterion import Bayes
from linbayes.core.latent.integral import Integrated
from linbayes.core.latent.problem import HyperparameterDensity
from linbayes.core.methods.default_rules import FLAT_NOISE
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.posterior.levels import LevelCovariance
from linbayes.core.priors.learned import SHARED_SCALE
from linbayes.core.summaries.layout import Layout


def latent_fit(problem: HyperparameterDensity, integrated: Integrated) -> RegressionFit:
    """Return the fit that has this posterior, and the problem's strategy."""
    prior = problem.prior.predictors[0]
    moments = prior.column_summary.moments
    centred = prior.dense.mean + integrated.posterior.mean.plain(len(prior.dense.mean))[0]
    stats = {}
    if dispersion := problem.family.dispersion_parameter:
        stats[dispersion.name] = float(dispersion.value(integrated.scales.estimates[-1]))
    stats["log_evidence"] = integrated.log_evidence
    if SHARED_SCALE in prior.dense.scale_names:
        sample = integrated.sample
        log_sds = problem.theta(sample.points)[:, prior.dense.scale_names.index(SHARED_SCALE)]
        stats["slope_sd"] = math.exp(sample.weights @ log_sds)
    raw = prior.layout.raw(centred, prior.shift)
    marginals = of_latent_model(prior, integrated.posterior)
    return RegressionFit(
        prior.shift,
        (ResponseFit(centred, raw, stats, integrated.posterior, prior=marginals),),
        moments,
        problem.family,
        scales=integrated.scales,
        method=problem.strategy.approximation.value,
        strategy=problem.strategy,
        n_rows=moments.n_rows,
        weight=moments.weight,
        notices=tuple(integrated.notices),
        improper=_improper_parts(problem),
    )


def _improper_parts(problem: HyperparameterDensity) -> str:
    """Name the improper parts of the prior, which two models must share to compare evidence."""
    names = []
    if not problem.prior.predictors[0].dense.precision.all():
        scale = problem.family.link.scale
        names.append(f"a flat intercept on the {scale} scale" if scale else "a flat intercept")
    if problem.learns_dispersion and problem.criterion == Bayes(proper_dispersion=False):
        names.append(FLAT_NOISE)
    return " and ".join(names)


def with_level_columns(fit: RegressionFit, layout: Layout) -> RegressionFit:
    """Return a fit that took the large category as a grouping, in the design's own columns."""
    assert layout.large is not None and fit.scales is not None
    (response,) = fit.responses
    columns = layout.large.columns
    centred, posterior = LevelCovariance.of(columns.start, fit.posterior)
    centred[0] += response.centred[0] - fit.posterior.mean.plain(1)[0, 0]  # the prior's mean
    centre = np.insert(fit.centre, columns.start, np.zeros(len(columns)))
    assert response.prior is not None
    prior = response.prior.with_levels(columns, fit.posterior.group_roots[0][0, 0, 0])
    raw = layout.raw(centred, centre)
    response = ResponseFit(centred, raw, response.stats, posterior, prior=prior)
    scales = Hyperparameters(
        fit.scales.estimates[-1:], fit.scales.values[-1:], fit.scales.weights, {}, {}
    )
    return replace(fit, centre=centre, responses=(response,), scales=scales)
