"""The likelihood statistics of a classical fit to classes, against the model with no slopes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc, xlogy

from linbayes.common.arrays import Vector, column_norms
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.history import History
from linbayes.core.solvers.likelihood import GlmLikelihood
from linbayes.core.solvers.newton import newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.start import ClassTally, mean_offset
from linbayes.core.summaries.blocks import Block, Source


def null_start(objective: Objective, family: Binomial | Softmax, tally: ClassTally) -> Vector:
    """Return the best point with no slopes. With an offset it is only near the best."""
    coefficients = np.zeros(objective.likelihood.shape)
    log_weights = np.log(tally.weights)
    if isinstance(family, Binomial):
        eta = family.link.from_log_odds(log_weights[1] - log_weights[0])
        coefficients[0, 0] = eta - mean_offset(objective.source)
    else:
        scores = log_weights - log_weights.mean()
        coefficients[:, 0] = scores @ family.coding / column_norms(family.coding) ** 2
    return objective.pull_back(coefficients.ravel())


def likelihood_ratio_statistics(
    source: Source,
    family: Binomial | Softmax,
    tally: ClassTally,
    log_likelihood: float,
    n_parameters: float,
    *,
    intercept: bool,
) -> dict[str, float]:
    """Return the test against the null model, McFadden's R², AIC and BIC.

    Those that need `n_parameters` are NaN where it is. `intercept` says if the null model has one.
    """
    null = _null_log_likelihood(source, family, tally, intercept)
    dof = n_parameters - (len(tally.weights) - 1) if intercept else n_parameters
    statistic = max(2 * (log_likelihood - null), 0.0) if dof > 0 else math.nan
    return {
        "log_likelihood": log_likelihood,
        "null_log_likelihood": null,
        "pseudo_r_squared": 1 - log_likelihood / null,
        "lr_statistic": statistic,
        "lr_df": dof,
        "lr_p_value": float(chdtrc(dof, statistic)),
        "aic": 2 * n_parameters - 2 * log_likelihood,
        "bic": math.log(tally.weights.sum()) * n_parameters - 2 * log_likelihood,
    }


def _null_log_likelihood(
    source: Source, family: Binomial | Softmax, tally: ClassTally, intercept: bool
) -> float:
    """Return the maximum with no slopes, which takes a search only if there is an offset."""
    if source.layout.offset:
        likelihood = GlmLikelihood(family, (), np.zeros(0), np.zeros(0))
        free = np.arange(intercept)
        null = Objective(source.map(_without_columns), likelihood, free, np.zeros(len(free)))
        return -newton(null, null_start(null, family, tally), History(), 1e-9, 200).evaluation.loss
    if intercept:
        return float(xlogy(tally.weights, tally.weights / tally.weights.sum()).sum())
    classes = np.arange(len(tally.weights))
    losses = family.terms(classes, np.zeros((family.n_predictors, len(classes))), False)[0]
    return float(-tally.weights @ losses)


def _without_columns(block: Block) -> Block:
    return replace(block, x=np.zeros((len(block), 0)), rows=None)
