"""A score test of whether residuals bend more finely than a spline basis can.

The rows enter as sums over narrow cells along the curve, so the test takes one pass. Its variance
comes from the squared scores, so that uneven noise, outliers and overdispersion don't pass for a
bend, and its law is Satterthwaite's scaled chi-square.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from linbayes.core.families.family import Family
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.classes import OrdinalFit
from linbayes.core.fits.compound import CompoundFit
from linbayes.core.fits.hazards import PiecewiseFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.fits.stacked import StackedFit
from linbayes.core.linalg.arrays import Array, Matrix, Vector, or_one
from linbayes.core.summaries.blocks import Block, one_response

_STEP = 1e-3  # in a log hazard
_RIDGE = 1e-8  # for the splines that no row informs
_LARGEST_SQUARE = 10.0  # of a row's score, against the information that it is credited with
_FEWEST_CELLS = 10  # beyond what the finest basis can fit, to judge their scatter by
_ROUNDING = 1e-12  # a sum of squares this small, against the predictor's, is no misfit


class RowScores(NamedTuple):
    """For one count of each row, by predictor and row."""

    score: Matrix
    information: Matrix
    eta: Matrix


class Bends(NamedTuple):
    """How far the residuals follow the present basis, and what each finer one adds to it."""

    p_values: Vector
    strengths: Vector  # in standard deviations, which tell apart p-values that are all 0
    slack: float  # about the share of the present basis that the fit leaves unused


def _hazard_terms(fit: PiecewiseFit, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
    steps, coefficients = eta.T + _STEP * np.array([-1.0, 0.0, 1.0]), fit.responses[0].centred
    below, at, above = fit.log_likelihood(rows, steps, np.tile(coefficients, (3, 1))).T
    slope, bend = (below - above) / (2 * _STEP), (2 * at - above - below) / _STEP**2
    return slope[:, None], bend[:, None, None]


def _joint_terms(family: Family, y: Any, eta: Matrix) -> tuple[Matrix, Array]:
    _, slopes, curvatures = family.terms(y, eta, True)
    assert curvatures is not None
    return slopes.T, family.row_hessians(curvatures)


def _ordinal_terms(family: Ordinal, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
    """Return the terms in η, which moves the log odds of both cut points around a row."""
    y = family.prepared(rows)
    passing = eta[0] + np.take_along_axis(eta[1:], family.constants_of(y), axis=0)
    slopes, hessians = _joint_terms(family, y, passing)
    return slopes.sum(axis=1, keepdims=True), hessians.sum(axis=(1, 2), keepdims=True)


def _row_terms(fit: ScaledFit, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
    """Return each row's slope of the loss in each predictor, and its Hessian."""
    if isinstance(fit, PiecewiseFit):
        return _hazard_terms(fit, rows, eta)
    if isinstance(fit, OrdinalFit):
        return _ordinal_terms(fit.whole_family, rows, eta)
    rows = one_response(rows, 0)
    if not isinstance(fit, CompoundFit):
        return fit.predictors()[0].row_terms(rows)
    family = fit.whole_family.with_precisions(fit.predictors()[0].precision(rows))
    return _joint_terms(family.for_responses(rows.y), rows.y, eta[: family.n_predictors])


def row_scores(fit: ScaledFit, rows: Block, formulas: Sequence[str]) -> dict[str, RowScores]:
    """Return the scores of the first formula, under "", and those of each further formula."""
    eta = fit.predictors()[0].eta(rows)
    slopes, hessians = _row_terms(fit, rows, eta)
    score, information = slopes.T, np.einsum("rjj->jr", hessians)
    if isinstance(fit, StackedFit) and fit.stacking.shared:
        # The baseline class is tested like the others, so that its choice doesn't matter.
        score = np.vstack([-score.sum(axis=0), score])
        information = np.vstack([hessians.sum(axis=(1, 2)), information])
        return {"": RowScores(score, information, np.zeros_like(score))}
    scores = [RowScores(score[[at]], information[[at]], eta[[at]]) for at in range(len(score))]
    if fit.noise is not None:
        squares = score**2 / information
        scores.append(RowScores(1 - squares, np.full_like(squares, 2.0), np.zeros_like(squares)))
    return dict(zip(("", *formulas), scores, strict=False))


def summands(scores: RowScores, counts: Vector | None, typical_eta: float) -> Array:
    """Return what `missed_bends` needs the sums of: shape (4, predictors, rows)."""
    squares = scores.score**2
    information = np.maximum(scores.information, squares / _LARGEST_SQUARE)
    signal = information * (scores.eta - typical_eta) ** 2
    each = np.array([scores.score, information, squares, signal])
    return each if counts is None else each * counts


def _overdispersion(
    sums: Array, inverse: Array, gradient: Matrix, gram: Array, variance: Array
) -> float:
    """Return how much more the cells scatter about the finest basis than their rows explain.

    That is noise which rows at one place share, as repeated rows and overdispersed trials do.
    """
    score, information, squares, _ = sums
    dof = np.count_nonzero(information) - np.vdot(inverse, gram)
    seen = (score**2 / or_one(information)).sum()
    seen -= np.einsum("ci,cij,cj->", gradient, inverse, gradient)
    expected = (squares / or_one(information)).sum() - np.vdot(inverse, variance)
    is_plain = dof >= _FEWEST_CELLS and expected > 0 and chdtrc(dof, dof * seen / expected) < 0.01
    return float(seen / expected) if is_plain else 1.0


def missed_bends(sums: Array, finest: Matrix, nested: Sequence[Matrix], inflation: float) -> Array:
    """Return the statistic, its mean and variance, and its rank: shape (4, bases, curves).

    `sums` has shape (4, curves, cells), and `finest` holds the finest basis at the cells. Each of
    `nested` gives a basis in terms of that one: a constant, the present basis, then finer ones.
    The present basis is tested beyond the constant, and the others beyond it. `inflation` makes up
    for what the fit took from the squared scores. The results add up over independent curves.
    """
    score, information, squares, signal = sums
    gram, variance = (finest.T * each[:, None] @ finest for each in (information, squares))
    gradient = score @ finest
    ridge = _RIDGE * or_one(information.sum(axis=1))[:, None, None]

    def inverse(basis: Matrix) -> Array:
        size = basis.shape[1]
        return basis @ np.linalg.inv(basis.T @ gram @ basis + ridge / size * np.eye(size)) @ basis.T

    constant, present, *finer = map(inverse, nested)
    if finer:
        inflation *= _overdispersion(sums, finer[-1], gradient, gram, variance)
    moments = []
    for added in present - constant, *(each - present for each in finer):
        spread = inflation * added @ variance
        statistic = np.einsum("ci,cij,cj->c", gradient, added, gradient)
        moments.append(
            [
                statistic * (statistic > _ROUNDING * signal.sum(axis=1)),
                np.einsum("cii->c", spread),
                2 * np.einsum("cij,cji->c", spread, spread),
                np.einsum("cij,cij->c", added, gram),
            ]
        )
    return np.swapaxes(moments, 0, 1)


def judged(moments: Array) -> Bends:
    """Return the strongest sign for each basis, allowing for the number of tests."""
    statistic, mean, variance, rank = moments
    testable = (rank > 0.5) & (mean > 0) & (variance > 0)
    mean, variance = np.where(testable, mean, 1.0), np.where(testable, variance, 1.0)
    statistic, scale = np.where(testable, statistic, 0.0), variance / (2 * mean)
    p_values = chdtrc(mean / scale, statistic / scale).min(axis=1) * moments.shape[2]
    strengths = ((statistic - mean) / np.sqrt(variance)).max(axis=1)
    return Bends(p_values, strengths, float(np.where(testable, statistic / mean, 1.0)[0].min()))
