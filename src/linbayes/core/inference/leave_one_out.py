"""Leave-one-out with no refitting: exact for a Gaussian response, else by a cavity or one step."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, cast

import numpy as np

from linbayes.core.decision.loss import log_of
from linbayes.core.families.family import Law
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.lifetime_laws import InPeriods
from linbayes.core.families.precise import WithPrecisions
from linbayes.core.fits.classes import link_of, nominal
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.probabilities import averaged_log_proba
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture, t_log_density
from linbayes.core.latent.ep import cavity, opening_sites, refit_sites
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, log_softmax, log_sum_exp, row_squares
from linbayes.core.posterior.classical import Maximised
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.summaries.blocks import Block, Source, one_response, weighted_sum
from linbayes.core.summaries.precisions import packed

_MOST_LEVERAGE, _MOST_STEP = 0.7, 0.3  # past these, one step is no guide to a refit
_SLIGHT = 0.02  # the leverage below which Laplace's site is as good as EP's


def removed_weight(weight: Vector | None, precisions: bool) -> Matrix | float:
    """Leaving a row out removes one count, or all of a precision."""
    if weight is None:
        return 1.0
    return (weight if precisions else np.minimum(weight, 1.0))[:, None]


@dataclass(frozen=True)
class LeftOut:
    """For each row, what the fit would predict without one count of it."""

    forecast: Any  # a law for each response, or the log probabilities
    log_density: Matrix  # of what was seen, by response
    unsafe: Mask
    leverage: Vector


def is_maximised(fit: Fit) -> bool:
    """Say whether the hyperparameters took a search of their own, which makes a refit costly."""
    regression = fit.regression
    return regression is not None and isinstance(regression.responses[0].posterior, Maximised)


def fixed_parameters(fit: Fit) -> float:
    """Count the estimates that `left_out` holds fixed. Each adds an optimism of about 1 / N."""
    if fit.regression is None or fit.no_intervals or fit.is_widened or is_maximised(fit):
        return math.inf
    return fit.regression.outcome.n_held_fixed(fit.regression)


def left_out(fit: Any, rows: Block) -> LeftOut:
    """The rows must be among those that it was fitted on, and its errors the model's own."""
    if fit.periods is not None and rows.bounds is not None:
        spanned = left_out(replace(fit, periods=None), fit.as_fitted(rows))
        logs = spanned.log_density - fit.periods.within_periods(rows.bounds)[1][:, None]
        laws = [InPeriods(law, fit.periods) for law in spanned.forecast]
        return replace(spanned, forecast=laws, log_density=logs)
    each = [_of_response(fit, p, one_response(rows, at)) for at, p in enumerate(fit.predictors())]
    forecast = each[0].forecast if rows.y.ndim == 1 else [own.forecast for own in each]
    logs = np.column_stack([own.log_density for own in each])
    unsafe = reduce(operator.or_, (own.unsafe for own in each)) | ~np.isfinite(logs).all(axis=1)
    return LeftOut(forecast, logs, unsafe, np.max([own.leverage for own in each], axis=0))


def _of_response(fit: Any, predictor: Predictor, rows: Block) -> LeftOut:
    removed = 1.0 if fit.precisions else removed_weight(rows.weight, False)
    if isinstance(fit.family, Gaussian):  # any model of its noise is held fixed
        eta, errors, dispersions = fit.outcome.gaussian_rows(fit, predictor, rows)
        return _exactly(eta, errors, dispersions, rows, removed)
    if fit.classical or len(predictor.centred) > 1:
        return _by_one_step(fit, predictor, rows, removed)
    return _by_cavities(fit, predictor, rows, removed)


def _reweighted(weights: Vector, log_densities: Matrix) -> tuple[Matrix, Vector]:
    """Without a row, each component's weight loses the density that it gave the row."""
    logs = np.log(weights) - log_densities
    return np.exp(log_softmax(logs)), -log_sum_exp(logs)


def _law(family: Any, means: Matrix, spread: Mixture, dispersions: Matrix, weights: Matrix) -> Law:
    eta = (weights * means).sum(axis=1)
    noise = family.at(dispersions).link_variance(eta[:, None])
    few, pooled = replace(spread, offsets=means - eta[:, None]).pooled(dispersions, noise, weights)
    return family.law(eta, few, pooled, plug_in=False)


def _exactly(
    eta: Vector, spread: Mixture, dispersion: Matrix, rows: Block, removed: Any
) -> LeftOut:
    residual = (rows.y - eta)[:, None] - spread.offsets
    leverage = spread.squares / dispersion
    slack = 1 - removed * leverage
    # In a mixture, components that interpolate the rows have next to no weight.
    slack = np.where(slack > 1e-11, slack, np.nan if len(spread.weights) == 1 else 1e-11)
    errors, noise = residual / slack, dispersion + 0 * residual
    dof = math.inf if np.ndim(spread.dof) else spread.dof
    with np.errstate(divide="ignore", invalid="ignore"):
        if math.isfinite(dof):
            remaining = dof * noise - removed * residual * errors
            noise, dof = np.maximum(remaining, 1e-11 * noise) / (dof - 1), dof - 1
        square, densities = noise * (1 + leverage / slack), np.full_like(errors, np.nan)
        if dof > 0:
            densities = t_log_density(errors**2 / square, dof) - np.log(square) / 2
        weights, logs = _reweighted(spread.weights, densities)
        weights = weights if len(spread.weights) > 1 else np.ones_like(errors)
        own = Mixture(spread.weights, errors, square - noise, dof)
        law = _law(Gaussian(), rows.y[:, None] - errors, own, noise, weights)
    return LeftOut(law, logs, np.zeros(len(rows), dtype=bool), removed * leverage @ spread.weights)


def _by_one_step(fit: Any, predictor: Predictor, rows: Block, removed: Any) -> LeftOut:
    slopes, curvatures = predictor.row_terms(rows)
    covariances, size = predictor.covariances(rows), slopes.shape[1]
    leverage = np.reshape(removed, (-1, 1, 1)) * curvatures @ covariances
    traces = leverage.trace(axis1=1, axis2=2)
    unsafe = ~(traces < _MOST_LEVERAGE)
    slack = np.eye(size) - np.where(unsafe[:, None, None], 0.0, leverage)
    covariances = covariances / slack if size == 1 else covariances @ np.linalg.inv(slack)
    step = np.einsum("nij,nj->ni", covariances, removed * slopes)
    eta, unsafe = predictor.eta(rows).T + step, unsafe | (row_squares(step) > _MOST_STEP**2)
    if fit.classifies:
        symmetric = (covariances + covariances.swapaxes(-1, -2)) / 2
        log_proba = nominal(fit).log_proba_of_moments(fit, eta, symmetric)
        return LeftOut(log_proba, log_proba[np.arange(len(rows)), rows.y], unsafe, traces)
    posterior = cast(SharedBasis, predictor.posterior)
    spread = Mixture.single(covariances[:, 0, 0], posterior.dof)
    dispersions = posterior.dispersions / np.reshape(predictor.precision(rows), (-1, 1))
    law = fit.family.law(eta[:, 0], spread, dispersions, plug_in=True)
    return LeftOut(law, law.log_density(rows.y), unsafe, traces)


def _by_cavities(fit: Any, predictor: Predictor, rows: Block, removed: Any) -> LeftOut:
    """Each row's site is the one whose cavity, times the likelihood, has the row's marginal."""
    posterior = cast(Posterior, predictor.posterior)
    spread = posterior.of_rows(rows, predictor.centre)
    family, y = cast(Any, predictor.family).for_responses(rows.y), rows.y
    row_precisions = np.broadcast_to(predictor.precision(rows), len(y))
    if fit.precisions:
        family, y = WithPrecisions(base=family), packed(y, row_precisions)
    family = family.at(posterior.dispersions[:, None])
    mean, variance = spread.offsets.T + predictor.eta(rows), np.maximum(spread.squares.T, 1e-300)
    power = np.broadcast_to(np.ravel(removed), len(y))
    precision, natural = opening_sites(family, y, mean, variance, power)
    at = np.flatnonzero(spread.weights @ (precision * variance) > _SLIGHT)
    for _ in range(5 if len(at) else 0):
        marginal, sites = (mean[:, at], variance[:, at]), (precision[:, at], natural[:, at])
        refitted, moved, _ = refit_sites(family, y[at], power[at], marginal, sites, 1.0)
        precision[:, at] = np.minimum(refitted, 0.95 / variance[:, at])
        natural[:, at] = moved - (refitted - precision[:, at]) * mean[:, at]
    means, variances = cavity((mean, variance), (precision, natural))
    densities = family.tilted(y, means, variances, 1.0)[0] + family.log_saturated(y)
    weights, logs = _reweighted(spread.weights, densities.T)
    leverage = (weights * (precision * variance).T).sum(axis=1)
    unsafe = leverage > _MOST_LEVERAGE
    unsafe |= row_squares(weights) > max(10 * float(spread.weights @ spread.weights), 0.3)
    if fit.classifies:
        each = averaged_log_proba(
            link_of(fit), means.T.ravel(), variances.T.ravel(), fit.classes.predictive
        )
        log_proba = log_sum_exp(each.reshape(len(y), -1, 2) + log_of(weights)[:, :, None], axis=1)
        return LeftOut(log_proba, log_proba[np.arange(len(y)), y], unsafe, leverage)
    own = replace(spread, squares=variances.T)
    dispersions = posterior.dispersions / row_precisions[:, None]
    return LeftOut(
        _law(predictor.family, means.T, own, dispersions, weights), logs, unsafe, leverage
    )


def with_leave_one_out(fit: RegressionFit, source: Source) -> RegressionFit:
    """Add `press`, `loo_rmse` and `loo_log_score`. They are NaN if some row alone fixes a term."""
    responses = []
    for at, response in enumerate(fit.responses):
        press = log_score = math.nan
        if response.posterior is not None and response.posterior.dispersions.any():
            press, log_score = source.total(partial(_sums, fit, fit.predictors()[at], at))
        stats = {
            "press": press,
            "loo_rmse": math.sqrt(press / fit.weight),
            "loo_log_score": log_score / fit.n,
        }
        responses.append(replace(response, stats=response.stats | stats))
    return replace(fit, responses=tuple(responses))


def _sums(fit: RegressionFit, predictor: Predictor, at: int, block: Block) -> tuple[float, float]:
    press = log_score = 0.0
    for rows in block.pieces(width=fit.width):
        found = _of_response(fit, predictor, one_response(rows, at))
        press += weighted_sum((rows.y[:, at] - found.forecast.mean) ** 2, rows.weight)
        log_score += weighted_sum(found.log_density, None if fit.precisions else rows.weight)
    return press, log_score
