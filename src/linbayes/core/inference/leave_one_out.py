"""This module predicts each training row as if it had been left out, without refitting.

That is exact for a Gaussian response. A Bayesian fit of another family with one predictor takes
the cavity distributions of expectation propagation, and any other fit takes one Newton step.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, log_softmax, log_sum_exp, row_squares
from linbayes.core.decision.loss import log_of
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.precisions import WithPrecisions
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.fits.classes import link_of, nominal
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.probabilities import averaged_log_proba
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture, t_log_density
from linbayes.core.latent.ep import cavity, opening_sites, refit_sites
from linbayes.core.posterior.classical import is_maximum_likelihood
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.lifetimes import InPeriods
from linbayes.core.predictive.of_family import predictive_distribution
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, Source, one_response, weighted_sum
from linbayes.core.summaries.precisions import packed

# Past this leverage, or this length of a step in η, the approximations are no guide to a refit.
_MOST_LEVERAGE = 0.7
_MOST_STEP = 0.3
# Where the rows' variances are estimates, past this their error is much of one less the leverage.
_MOST_ESTIMATED_LEVERAGE = 0.9
_SLIGHT = 0.02  # the leverage below which Laplace's site is as good as EP's


def removed_weight(weight: Vector | None, precisions: bool) -> Matrix | float:
    """Return the weight that leaving a row out removes: one count, or all of a precision."""
    if weight is None:
        return 1.0
    return (weight if precisions else np.minimum(weight, 1.0))[:, None]


@dataclass(frozen=True)
class LeftOut:
    """For each row, what the fit would predict without one count of it."""

    forecast: Any  # a `Predictive` for each response, or a classifier's matrix of log probabilities
    log_density: Matrix  # of what was seen, by response
    unsafe: Mask  # the rows that need a refit
    leverage: Vector


def is_maximised(fit: Fit) -> bool:
    """Say whether the hyperparameters took a search of their own, which makes a refit costly."""
    regression = fit.regression
    return regression is not None and is_maximum_likelihood(regression.responses[0].posterior)


def fixed_parameters(fit: Fit) -> float:
    """Count the estimates that `left_out` holds fixed. Each adds an optimism of about 1 / N."""
    if fit.regression is None or fit.no_intervals or fit.is_widened or is_maximised(fit):
        return math.inf
    if fit.regression.predictors()[0].is_curved:  # whose design moves with its estimates
        return math.inf
    return fit.regression.outcome.n_held_fixed(fit.regression)


def left_out(fit: Fit, rows: Block) -> LeftOut:
    """Return each row's prediction and log density, from the fit without it.

    The rows must be among those that it was fitted on, and its errors the model's own.
    """
    fit = linear(fit)
    if fit.periods is not None and rows.bounds is not None:
        spanned = left_out(replace(fit, periods=None), fit.as_fitted(rows))
        logs = spanned.log_density - fit.periods.within_periods(rows.bounds)[1][:, None]
        predictives = [InPeriods(predictive, fit.periods) for predictive in spanned.forecast]
        return replace(spanned, forecast=predictives, log_density=logs)
    by_response = [
        _left_out_of_response(fit, predictor, one_response(rows, number))
        for number, predictor in enumerate(fit.predictors())
    ]
    forecasts = [result.forecast for result in by_response]
    logs = np.column_stack([result.log_density for result in by_response])
    unsafe = np.any([result.unsafe for result in by_response], axis=0)
    return LeftOut(
        forecast=forecasts[0] if rows.y.ndim == 1 else forecasts,
        log_density=logs,
        unsafe=unsafe | ~np.isfinite(logs).all(axis=1),
        leverage=np.max([result.leverage for result in by_response], axis=0),
    )


def _left_out_of_response(fit: RegressionFit, predictor: Predictor, rows: Block) -> LeftOut:
    """Leave out each row of one response, by the method that suits the fit."""
    removed = 1.0 if fit.precisions else removed_weight(rows.weight, False)
    if isinstance(fit.family, Gaussian):  # any model of its noise is held fixed
        eta, errors, dispersions = fit.outcome.gaussian_rows(fit, predictor, rows)
        result = _exactly(eta, errors, dispersions, rows, removed)
        if predictor.as_mixture is None or not predictor.as_mixture.structure.estimates_variances:
            return result
        return replace(result, unsafe=result.leverage > _MOST_ESTIMATED_LEVERAGE)
    if fit.classical or len(predictor.centred) > 1:
        return _by_one_step(fit, predictor, rows, removed)
    return _by_cavities(fit, predictor, rows, removed)


def _reweighted(weights: Vector, log_densities: Matrix) -> tuple[Matrix, Vector]:
    """Return the components' weights without each row, and that row's log density.

    `log_densities` are the row's in each component without it. A weight w becomes proportional to
    w / density, and the row's density is the harmonic mean, 1 / Σ (w / density).
    """
    logs = np.log(weights) - log_densities
    return np.exp(log_softmax(logs)), -log_sum_exp(logs)


def _predictive(
    family: Family, means: Matrix, errors: Mixture, dispersions: Matrix, weights: Matrix
) -> Predictive:
    """Return the predictive distribution of rows that each have their own components' weights.

    `means`, `dispersions` and `weights` have shape (rows, components). `errors` has η's variances.
    """
    eta = (weights * means).sum(axis=1)
    noise = family.at(dispersions).link_variance(eta[:, None])
    about_eta = replace(errors, offsets=means - eta[:, None])
    merged, merged_dispersions = about_eta.pooled(dispersions, noise, weights)
    return predictive_distribution(family, eta, merged, merged_dispersions, plug_in=False)


def _exactly(
    eta: Vector, posterior: Mixture, dispersion: Matrix, rows: Block, removed: Matrix | float
) -> LeftOut:
    """Leave out each row of a Gaussian response, in closed form within each component.

    With leverage h and residual r, the deleted residual is r / (1 - h), and its variance is
    σ² / (1 - h). Under a t, σ² loses the row's part of the squares and a degree of freedom.
    """
    residual = (rows.y - eta)[:, None] - posterior.offsets
    leverage = posterior.squares / dispersion
    slack = 1 - removed * leverage
    # In a mixture, components that interpolate the rows have next to no weight.
    slack = np.where(slack > 1e-11, slack, np.nan if len(posterior.weights) == 1 else 1e-11)
    deleted = residual / slack
    noise = dispersion + 0 * residual
    dof = math.inf if np.ndim(posterior.dof) else posterior.dof
    with np.errstate(divide="ignore", invalid="ignore"):
        if math.isfinite(dof):
            remaining = dof * noise - removed * residual * deleted
            dof = dof - 1
            noise = np.maximum(remaining, 1e-11 * noise) / dof
        squared_scale = noise * (1 + leverage / slack)
        densities = np.full_like(deleted, np.nan)
        if dof > 0:
            densities = t_log_density(deleted**2 / squared_scale, dof) - np.log(squared_scale) / 2
        weights, logs = _reweighted(posterior.weights, densities)
        weights = weights if len(posterior.weights) > 1 else np.ones_like(deleted)
        without_row = Mixture(posterior.weights, deleted, squared_scale - noise, dof)
        predictive = _predictive(Gaussian(), rows.y[:, None] - deleted, without_row, noise, weights)
    return LeftOut(
        predictive, logs, np.zeros(len(rows), dtype=bool), removed * leverage @ posterior.weights
    )


def _by_one_step(
    fit: RegressionFit, predictor: Predictor, rows: Block, removed: Matrix | float
) -> LeftOut:
    """Leave out each row by one Newton step from the estimate (Pregibon's approximation).

    A row's predictors have covariance V, and its loss has gradient g and Hessian H. Without the row
    their covariance is V (I - H V)⁻¹, and they move by that times g.
    """
    gradients, hessians = predictor.row_terms(rows)
    covariances = predictor.covariances(rows)
    size = gradients.shape[1]
    leverage = np.reshape(removed, (-1, 1, 1)) * hessians @ covariances
    traces = leverage.trace(axis1=1, axis2=2)
    unsafe = ~(traces < _MOST_LEVERAGE)
    slack = np.eye(size) - np.where(unsafe[:, None, None], 0.0, leverage)
    covariances = covariances / slack if size == 1 else covariances @ np.linalg.inv(slack)
    step = np.einsum("nij,nj->ni", covariances, removed * gradients)
    eta = predictor.eta(rows).T + step
    unsafe |= row_squares(step) > _MOST_STEP**2
    if fit.classifies:
        symmetric = (covariances + covariances.swapaxes(-1, -2)) / 2
        log_proba = nominal(fit).log_proba_of_moments(fit, eta, symmetric)
        return LeftOut(log_proba, log_proba[np.arange(len(rows)), rows.y], unsafe, traces)
    posterior = predictor.require_posterior()
    errors = Mixture.single(covariances[:, 0, 0], posterior.dof)
    dispersions = posterior.dispersions / np.reshape(predictor.precision(rows), (-1, 1))
    predictive = predictive_distribution(fit.family, eta[:, 0], errors, dispersions, plug_in=True)
    return LeftOut(predictive, predictive.log_density(rows.y), unsafe, traces)


def _by_cavities(
    fit: RegressionFit, predictor: Predictor, rows: Block, removed: Matrix | float
) -> LeftOut:
    """Leave out each row by removing its site from the marginal of its η, at each node.

    The site is the Gaussian factor whose cavity, times the row's likelihood, has that marginal's
    moments. Arrays of sites are (nodes, rows).
    """
    posterior = predictor.require_posterior()
    errors = posterior.of_rows(rows, predictor.centre)
    y = rows.y
    family = cast(OnePredictor, predictor.family.for_responses(y))
    row_precisions = np.broadcast_to(predictor.precision(rows), len(y))
    if fit.precisions:
        family, y = WithPrecisions(base=family), packed(y, row_precisions)
    family = family.at(posterior.dispersions[:, None])
    mean = errors.offsets.T + predictor.eta(rows)
    variance = np.maximum(errors.squares.T, 1e-300)
    power = np.broadcast_to(np.ravel(removed), len(y))
    precision, natural = opening_sites(family, y, mean, variance, power)
    strong = np.flatnonzero(errors.weights @ (precision * variance) > _SLIGHT)
    for _ in range(5 if len(strong) else 0):
        marginal = mean[:, strong], variance[:, strong]
        sites = precision[:, strong], natural[:, strong]
        refitted, moved, _ = refit_sites(family, y[strong], power[strong], marginal, sites, 1.0)
        precision[:, strong] = np.minimum(refitted, 0.95 / variance[:, strong])
        natural[:, strong] = moved - (refitted - precision[:, strong]) * mean[:, strong]
    means, variances = cavity((mean, variance), (precision, natural))
    densities = family.tilted(y, means, variances, 1.0)[0] + family.log_saturated(y)
    weights, logs = _reweighted(errors.weights, densities.T)
    leverage = (weights * (precision * variance).T).sum(axis=1)
    unsafe = leverage > _MOST_LEVERAGE
    # So is a row whose absence puts the weight on far fewer nodes.
    unsafe |= row_squares(weights) > max(10 * float(errors.weights @ errors.weights), 0.3)
    if fit.classifies:
        by_node = averaged_log_proba(
            link_of(fit), means.T.ravel(), variances.T.ravel(), fit.classes.predictive
        )
        log_proba = log_sum_exp(
            by_node.reshape(len(y), -1, 2) + log_of(weights)[:, :, None], axis=1
        )
        return LeftOut(log_proba, log_proba[np.arange(len(y)), y], unsafe, leverage)
    cavities = replace(errors, squares=variances.T)
    dispersions = posterior.dispersions / row_precisions[:, None]
    return LeftOut(
        _predictive(predictor.family, means.T, cavities, dispersions, weights),
        logs,
        unsafe,
        leverage,
    )


def with_leave_one_out(fit: RegressionFit, source: Source) -> RegressionFit:
    """Add `press`, `loo_rmse` and `loo_log_score`. They are NaN if some row alone fixes a term."""
    responses = []
    for number, response in enumerate(fit.responses):
        press = log_score = math.nan
        if response.posterior is not None and response.posterior.dispersions.any():
            press, log_score = source.total(partial(_sums, fit, fit.predictors()[number], number))
        stats = {
            "press": press,
            "loo_rmse": math.sqrt(press / fit.weight),
            "loo_log_score": log_score / fit.n,
        }
        responses.append(replace(response, stats=response.stats | stats))
    return replace(fit, responses=tuple(responses))


def _sums(
    fit: RegressionFit, predictor: Predictor, response: int, block: Block
) -> tuple[float, float]:
    """Return a block's sums of squared deleted residuals and of left-out log densities."""
    press = log_score = 0.0
    for rows in block.pieces(width=fit.width):
        result = _left_out_of_response(fit, predictor, one_response(rows, response))
        press += weighted_sum((rows.y[:, response] - result.forecast.mean) ** 2, rows.weight)
        log_score += weighted_sum(result.log_density, None if fit.precisions else rows.weight)
    return press, log_score
