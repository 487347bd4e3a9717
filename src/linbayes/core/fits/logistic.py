"""Building the fit of a logistic model that has no hyperparameters, and so one Gaussian."""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.links import Link
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.fits.classes import NominalClasses, TwoClasses
from linbayes.core.fits.many_classes import PLAIN_POINTS, ManyClasses
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.stacking import Stacking


def unordered_classes(
    coding: Matrix, n_points: int = PLAIN_POINTS, **fields: Any
) -> NominalClasses:
    """Return the outcome of the classes whose scores are coding @ the predictors.

    Two classes need no points to average over. `fields` are those of `Classes`.
    """
    if len(coding) == 2:
        return TwoClasses(**fields)
    return ManyClasses(coding=coding, n_points=n_points, **fields)


def gaussian_posterior(root: Matrix | None) -> Posterior | None:
    """Return the Gaussian whose covariance has this root, if there is one."""
    return None if root is None else SharedBasis.single(root, 1.0, math.inf)


def raw_coefficients(layout: Layout, centre: Vector, centred: Vector) -> Vector:
    """Return the raw coefficients of each predictor in turn, where all have the one formula."""
    by_predictor = centred.reshape(-1, layout.n_slopes + 1)
    return layout.raw(by_predictor.T, centre[: layout.n_slopes]).T.ravel()


def logistic_fit(
    layout: Layout,
    outcome: NominalClasses,
    centre: Vector,
    centred: Matrix,
    posterior: Posterior | None,
    stats: dict[str, float],
    *,
    link: Link,
    **fields: Any,
) -> RegressionFit:
    """Return the fit whose free predictors each have a row of `centred`, about one centre.

    `fields` are any others of `RegressionFit`.
    """
    n_predictors = len(centred)
    several = None
    if n_predictors > 1:
        several = Stacking(
            layout.outcomes[1 - n_predictors :], (len(centre),) * n_predictors, (), shared=True
        )
    flat = centred.ravel()
    return RegressionFit(
        np.tile(np.append(0.0, centre), n_predictors)[1:],
        (ResponseFit(flat, raw_coefficients(layout, centre, flat), stats, posterior),),
        None,
        Binomial(link=cast(ProbabilityLink, link)),
        outcome,
        several,
        weight=float(outcome.class_weights.sum()),
        **fields,
    )


def too_wide(n_coefficients: int) -> str:
    """Say why a fit of so many coefficients has no intervals."""
    return (
        f"With {n_coefficients:,} coefficients the fit was found without a covariance matrix, "
        "which would be too large. It has point estimates, but no intervals."
    )
