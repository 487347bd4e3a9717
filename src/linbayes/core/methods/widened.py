"""Widening a Bayesian fit of counts or amounts, where the rows vary more than its family allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.fits.fit import NewRows, VarianceTest
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.excess_variance import variance_test
from linbayes.core.inference.residual_mixture import row_effects
from linbayes.core.inference.sandwich import Sampling, Sandwich, at_least
from linbayes.core.inference.score_sums import Units
from linbayes.core.methods.method import Method
from linbayes.core.methods.precisions import weights_as_precisions
from linbayes.core.posterior.factored import Stretch
from linbayes.core.summaries.blocks import Block, Source


def widened_if_denied(
    fit: RegressionFit,
    method: Method[Any],
    source: Source,
    previous: RegressionFit | None,
    refit: Callable[[Source], RegressionFit],
) -> RegressionFit:
    """Test the fit's variance on its rows and, if they deny it, allow for theirs.

    The mean can be right where the variance is wrong, so it stays. The coefficients take the
    sandwich, and a new row the residuals' own distribution.
    """
    (predictor,), units = fit.predictors(), source.parts.map(partial(Units.of, method.row_design))
    by_level = bool(source.layout.groups) or fit.levels is not None
    test, relative_variance = variance_test(predictor, units, by_leverage=not by_level)
    if previous is not None:
        test = (previous.variance_test or VarianceTest()).merge(test)
    if not test.denies:
        return replace(fit, variance_test=test)
    if previous is not None:
        fit = _scaled(fit, test.ratio)
    elif by_level and not method.sandwiched:
        fit = _tempered(fit, source, test.ratio, refit)
        if source.layout.groups:  # one ratio is too little for the rows that vary most
            discounted = units.map(partial(_with_less_power, 1 / test.ratio))
            fit = _sandwiched(Sandwich(fit, 0, Sampling(discounted)), source)
    elif not method.sandwiched:
        sandwich = Sandwich(fit, 0, Sampling(units))
        fit = replace(_sandwiched(sandwich, source), new_rows=sandwich.new_rows())
    effects = previous.row_effects if previous else None
    effects = effects or row_effects(fit.predictors()[0], units, relative_variance)
    return replace(fit, variance_test=test, row_effects=effects)


def _sandwiched(sandwich: Sandwich, source: Source) -> Any:
    """Give its fit the sandwich, in each direction where that is wider than its own errors."""
    covariance = at_least(sandwich.covariance(sandwich.meat), 1.0)
    return sandwich.applied(sandwich.fit, covariance, max(sandwich.design_dof, 1.0), source.layout)


def _with_less_power(share: float, units: Units) -> Units:
    return replace(units, power=share * units.power)


def _scaled(fit: Any, ratio: float) -> Any:
    """Multiply the covariance by the ratio, since the earlier rows' scores are gone."""
    response = fit.responses[0]
    matrix = (math.sqrt(ratio) - 1) * np.eye(len(response.centred))
    posterior = replace(response.posterior, stretch=Stretch(matrix, math.inf))
    responses = (replace(response, posterior=posterior),)
    return replace(fit, responses=responses, new_rows=NewRows(share=1 / ratio))


def _tempered(
    fit: RegressionFit, source: Source, ratio: float, refit: Callable[[Source], RegressionFit]
) -> RegressionFit:
    """Fit again with the likelihood to the power 1 / ratio, as quasi-likelihood does."""
    source = source.map(weights_as_precisions) if fit.precisions else source
    tempered = refit(source.map(partial(_discounted, 1 / ratio)))
    evidence = {"log_evidence": fit.responses[0].stats["log_evidence"]}
    counts = {name: v for name, v in fit.responses[0].stats.items() if name.startswith("n_")}
    return replace(
        tempered.with_statistics([evidence | counts]),
        weight=fit.weight,
        moments=fit.moments,
        levels=fit.levels,
        notices=tuple(
            dict.fromkeys([*fit.notices, *(n for n in tempered.notices if n.kind != "data")])
        ),
        new_rows=NewRows(share=1 / ratio),
    )


def _discounted(share: float, block: Block) -> Block:
    return replace(block, weight=share * block.weighted(np.ones(len(block))))


def widening_sentences(fit: RegressionFit, method: Method[Any]) -> list[str]:
    if fit.variance_test is None or not fit.is_widened:
        return []
    errors = "" if method.sandwiched else "the errors are widened to match (the sandwich), and "
    return [
        f"The rows vary {fit.variance_test.ratio:.3g} times as much as this family allows, so "
        f"{errors}new rows follow the residuals' own distribution. "
        'errors="classical" gives the family\'s own.'
    ]
