"""The errors of R's `glm`, for a Tweedie of a given power, or a Gaussian under the log link.

They are from the expected information and Pearson's dispersion, with t on the residual degrees of
freedom. So they rest on the variance function alone, and not on the shape of the distribution.
"""

from __future__ import annotations

from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.common.row_design import RowDesign
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.sandwich import Sampling, Sandwich
from linbayes.core.inference.score_sums import Units
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Source, add_each

PEARSON = "Errors are from Pearson's dispersion, as in R's glm."


def with_pearson_errors(fit: RegressionFit, source: Source, row_design: RowDesign) -> RegressionFit:
    """Return a fit of one formula, without groups or smooths, with those errors."""
    units = source.parts.map(partial(Units.of, row_design))
    sandwich = Sandwich(fit, 0, Sampling(units))
    work = partial(_sums, sandwich.predictor, sandwich.directions.flat())
    count, squares, information = units.fold(work, add_each) or ()
    dof = count - np.linalg.matrix_rank(information)  # a direction may move no coefficient
    return sandwich.applied(fit, squares / dof * np.linalg.pinv(information), dof, source.layout)


def _sums(predictor: Predictor, directions: Matrix, units: Units) -> tuple[float, float, Matrix]:
    """Sum the rows, their squared Pearson residuals, and their information along the directions."""
    squares, information = 0.0, np.zeros((directions.shape[1],) * 2)
    weights = units.copies * units.power
    for span in units.rows.spans(width=len(information)):
        rows = units.rows.piece(span)
        eta, columns = predictor.eta(rows), predictor.times(rows, directions)[0]
        family = predictor.family.with_precisions(predictor.precision(rows))
        family = family.univariate(eta) if isinstance(family, CompoundFamily) else family
        mean, (slope, _) = family.link.inverse(eta[0]), family.link.derivatives(eta[0])
        variance = cast(UnivariateFamily, family).variance(mean, mean**2)
        squares += float(weights[span] @ ((rows.y.reshape(len(rows)) - mean) ** 2 / variance))
        information += (columns.T * (weights[span] * slope**2 / variance)) @ columns
    return float(weights.sum()), squares, information
