"""Learning how a Gaussian fit's errors vary and are shaped, from its leave-one-out residuals."""

from __future__ import annotations

import math

import numpy as np

from linbayes.common.arrays import Matrix, Vector, dense, or_one, with_ties
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.residual_noise import ResidualNoise
from linbayes.core.predictive.noise_shape import NoiseShape
from linbayes.core.predictive.residuals import ResidualDistribution
from linbayes.core.priors.flexible import FlexibleBasis
from linbayes.core.selection.responses import sizes_of
from linbayes.core.selection.working import WorkingModel
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.margin import Margin

_WAVES = 6  # of the mean, that the log sd may follow
_WIDEST = 50  # columns of a term that the log sd may follow
_NEEDED = 2.0  # in log evidence, beside the log of the number of terms that are tried
# Leaving a row out doesn't undo its part in choosing the terms and their scales. Each input of a
# term flatters the variance by about this, over the residual degrees of freedom. That is twice what
# Akaike allows a parameter, and gave new rows a mean squared z near 1 in public tables of 700 rows.
_OPTIMISM = 4.0
_MOST_LEVERAGE = 0.95


def residual_noise(
    fit: RegressionFit, layout: Layout, rows: Block, copies: Vector, n_inputs: int
) -> ResidualNoise | None:
    """Return the noise of some of a fit's own rows, each of which stands for so many `copies`.

    `n_inputs` counts those of all its terms that have a learned scale.
    """
    posterior, eta = fit.posterior, fit.linear_predictor(rows, 0)
    noise = float(posterior.weights @ posterior.dispersions) / fit.weight_precisions(rows)
    leverage = np.minimum(posterior.of_rows(rows, fit.centre).std() ** 2 / noise, _MOST_LEVERAGE)
    # Without its row, a residual is 1 / (1 - h) times as large, and so is its variance.
    z = (rows.y[:, 0] - eta) / np.sqrt(noise * (1 - leverage))
    if not np.abs(z).max() > 1e-3:  # the fit is exact
        return None

    x = dense(rows.x) - fit.centre
    of_mean = FlexibleBasis.of([Margin.of_numbers(eta, copies)], _WAVES)
    units = np.ones(layout.n_slopes)
    units[: layout.n_plain] = or_one(np.sqrt(copies @ x[:, : layout.n_plain] ** 2 / copies.sum()))
    spans = {owner.name: owner.columns for owner in layout.owners if len(owner.columns) <= _WIDEST}
    candidates = {name: (x[:, at] / units[at]).T for name, at in spans.items() if at}
    model = _model_of_sizes(z, copies, {"": of_mean.columns([eta])} | candidates)

    slopes, heights = np.zeros(layout.n_slopes), np.zeros(len(of_mean.margins[0].knots))
    for name in filter(model.terms.__contains__, spans):
        slopes[spans[name]] = model.mean[model.places(name)] / units[spans[name]]
    if "" in model.terms:
        heights = of_mean.table(model.mean[model.places("")])[:-1]
    knots = np.array(of_mean.margins[0].knots)
    logs = x @ slopes + np.interp(eta, knots, heights)
    z = z * np.exp(-logs)
    typical = float(np.average(leverage, weights=copies))
    optimism = (
        _OPTIMISM * n_inputs / (fit.n * (1 - typical)) + 2 * (len(model.terms) - 1) / copies.sum()
    )
    level = math.log(np.average(z**2, weights=copies) * (1 + optimism)) / 2
    residuals = ResidualDistribution.of(z / math.exp(level), copies)
    return ResidualNoise(
        fit.centre,
        np.append(level, slopes),
        knots,
        heights,
        level + np.array([logs.min(), logs.max()]),
        typical / (1 - typical),
        NoiseShape.of(residuals, float(copies.sum()), typical),
    )


def _model_of_sizes(z: Vector, copies: Vector, candidates: dict[str, Matrix]) -> WorkingModel:
    """Regress the residuals' sizes on the terms that have the evidence, taking the best first."""
    model, needed = WorkingModel(sizes_of(z, copies)), _NEEDED + math.log(len(candidates))
    while candidates:
        tried = dict(zip(candidates, model.tried(list(candidates.values())), strict=True))
        best = max(tried, key=lambda name: float(with_ties(tried[name].gain)))
        if tried[best].gain <= needed:
            break
        model.add(best, candidates.pop(best), tried[best].sd)
        model.refit()
        candidates = {name: x for name, x in candidates.items() if tried[name].gain > needed / 4}
    return model
