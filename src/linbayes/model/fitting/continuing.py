"""Learning from a fitted curve how it is best continued beyond its range."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.core.fits.regression import RegressionFit
from linbayes.formula.design import Design
from linbayes.formula.terms.continuation import N_UNKNOWN
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.surface import Surface


def with_continuations(design: Design, fit: RegressionFit) -> Design:
    """Return the design with a trend for each end of its grown smooths. No fitted row changes."""
    predictor, choices = fit.predictors()[0], {}
    starts = {piece.owner: piece.start for piece in design.coding.pieces}
    for term in design.smooths:
        columns = 1 + starts[(term,)] + np.arange(term.width)
        for at, curve in enumerate(term.parts()):
            if not isinstance(curve, Smooth) or curve.continuation is None:
                continue
            if isinstance(term, Surface) and at:
                by_curve = columns.reshape(curve.n_columns, -1).T
            else:
                by_curve = columns.reshape(-1, curve.n_columns)
            if isinstance(term, Surface):
                by_curve = by_curve[: term.margins[1 - at].k]
            coefficients = np.atleast_2d(predictor.centred)[:, by_curve]
            learned = curve.continuation.learned(coefficients.reshape(-1, curve.n_columns))
            # No row informs the fine part's coefficients, so their sd is the unit of its size.
            unknown = np.zeros((len(by_curve), len(predictor.mean)))
            unknown[np.arange(len(by_curve)), by_curve[:, -N_UNKNOWN]] = 1.0
            unit = float(np.sqrt(np.mean(predictor.spread(unknown).std() ** 2)))
            learned[1::2] = [error / unit if unit > 0 else 0.0 for error in learned[1::2]]
            choices[curve.node.text] = learned
    return replace(design, continuations=choices) if choices else design
