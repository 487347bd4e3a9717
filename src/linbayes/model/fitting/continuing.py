"""Learning from a fitted curve how it is best continued beyond its range."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.posterior.predictor import Predictor
from linbayes.formula.design import Design
from linbayes.formula.terms.continuation import N_UNKNOWN
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.surface import Smoothing, Surface


def with_continuations(design: Design, fit: RegressionFit) -> Design:
    """Return the design with a trend for each end of its grown smooths. No fitted row changes."""
    predictor = fit.predictors()[0]
    continuations = {}
    starts = {piece.owner: piece.start for piece in design.coding.pieces}
    for term in design.smooths:
        columns = 1 + starts[(term,)] + np.arange(term.width)
        for margin, curve in enumerate(term.parts()):
            if isinstance(curve, Smooth) and curve.continuation is not None:
                by_curve = _columns_by_curve(term, margin, curve, columns)
                coefficients = np.atleast_2d(predictor.centred)[:, by_curve]
                ends = curve.continuation.learned(coefficients.reshape(-1, curve.n_columns))
                unit = _sd_of_fine_part(predictor, by_curve)
                ends[1::2] = [error / unit if unit > 0 else 0.0 for error in ends[1::2]]
                continuations[curve.node.text] = ends
    return replace(design, continuations=continuations) if continuations else design


def _columns_by_curve(term: Smoothing, margin: int, curve: Smooth, columns: Indices) -> Indices:
    """Arrange a term's columns as (curves, columns of one curve).

    A smooth has a curve for each level of its `by`, and a surface one for each B-spline of its
    other margin.
    """
    if not isinstance(term, Surface):
        return columns.reshape(-1, curve.n_columns)
    if margin == 0:
        return columns.reshape(-1, curve.n_columns)[: term.margins[1].k]
    return columns.reshape(curve.n_columns, -1).T[: term.margins[0].k]


def _sd_of_fine_part(predictor: Predictor, by_curve: Indices) -> float:
    """Return the sd of a coefficient that no row informs, which is the unit of that part's size."""
    mixture = predictor.as_mixture
    if mixture and not (predictor.classical or mixture.stretch) and (nodes := mixture.conditionals):
        # At each node its posterior is its prior, which spares factoring and keeping them all.
        columns, places = nodes.roots.columns, by_curve[:, -N_UNKNOWN]
        loadings = columns.mixed(1.0 * (np.arange(columns.shape[0])[:, None] == places))
        variances = columns.values**2 @ loadings**2
        return float(np.sqrt(np.mean(mixture.weights * nodes.unit**2 @ variances)))
    contrasts = np.zeros((len(by_curve), len(predictor.mean)))
    contrasts[np.arange(len(by_curve)), by_curve[:, -N_UNKNOWN]] = 1.0
    return float(np.sqrt(np.mean(predictor.error_distribution(contrasts).std() ** 2)))
