"""Widening a Bayesian fit of counts or amounts, where the rows vary more than its family allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.fits.fit import NewRows, VarianceTest
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.excess_variance import variance_test
from linbayes.core.inference.residual_mixture import row_effects
from linbayes.core.inference.sandwich import Sampling, Sandwich, at_least
from linbayes.core.inference.score_sums import Units
from linbayes.core.latent.drafts import Slot, next_slot
from linbayes.core.methods.method import Method
from linbayes.core.methods.precisions import weights_as_precisions
from linbayes.core.posterior.gaussian_mixture import Stretch
from linbayes.core.predictive.row_effects import RowEffects
from linbayes.core.summaries.blocks import Block, Source


def widened_if_denied(
    fit: RegressionFit,
    method: Method[RegressionFit],
    source: Source,
    previous: RegressionFit | None,
    refit: Callable[[Source], RegressionFit],
) -> RegressionFit:
    """Test the fit's variance on its rows and, if they deny it, allow for theirs.

    The mean can be right where the variance is wrong, so it stays. The coefficients take the
    sandwich, and a new row the residuals' own distribution.
    """
    (predictor,) = fit.predictors()
    units = source.parts.map(partial(Units.of, method.row_design))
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
    slot = next_slot(RowEffects) or Slot()  # drafts of like tables share theirs
    slot.anchor = effects = (
        effects or slot.anchor or row_effects(fit.predictors()[0], units, relative_variance)
    )
    return replace(fit, variance_test=test, row_effects=effects)


def _sandwiched(sandwich: Sandwich, source: Source) -> RegressionFit:
    """Give its fit the sandwich, in each direction where that is wider than its own errors."""
    covariance = at_least(sandwich.covariance(sandwich.meat), 1.0)
    dof = max(sandwich.design_dof, 1.0)
    fit: RegressionFit = sandwich.applied(sandwich.fit, covariance, dof, source.layout)
    return fit


def _with_less_power(share: float, units: Units) -> Units:
    return replace(units, power=share * units.power)


def _scaled(fit: RegressionFit, ratio: float) -> RegressionFit:
    """Multiply the covariance by the ratio, since the earlier rows' scores are gone."""
    matrix = (math.sqrt(ratio) - 1) * np.eye(len(fit.responses[0].centred))
    posterior = replace(fit.posterior, stretch=Stretch(matrix, math.inf))
    return replace(fit.with_posterior(posterior), new_rows=NewRows(share=1 / ratio))


def _tempered(
    fit: RegressionFit, source: Source, ratio: float, refit: Callable[[Source], RegressionFit]
) -> RegressionFit:
    """Fit again with the likelihood to the power 1 / ratio, as quasi-likelihood does."""
    source = source.map(weights_as_precisions) if fit.precisions else source
    tempered = refit(source.map(partial(_discounted, 1 / ratio)))
    stats = fit.responses[0].stats
    untempered = {name: stats[name] for name in stats if name == "log_evidence" or name[:2] == "n_"}
    further = (notice for notice in tempered.notices if notice.kind != "data")
    return replace(
        tempered.with_statistics([untempered]),
        weight=fit.weight,
        moments=fit.moments,
        levels=fit.levels,
        notices=tuple(dict.fromkeys([*fit.notices, *further])),
        new_rows=NewRows(share=1 / ratio),
    )


def _discounted(share: float, block: Block) -> Block:
    return replace(block, weight=share * block.weighted(np.ones(len(block))))


def widening_sentences(fit: RegressionFit, method: Method[RegressionFit]) -> list[str]:
    """Return what a summary says of a fit that was widened, or nothing."""
    if fit.variance_test is None or not fit.is_widened:
        return []
    errors = "" if method.sandwiched else "the errors are widened to match (the sandwich), and "
    return [
        f"The rows vary {fit.variance_test.ratio:.3g} times as much as this family allows, so "
        f"{errors}new rows follow the residuals' own distribution. "
        'errors="classical" gives the family\'s own.'
    ]
