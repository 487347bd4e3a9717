"""This module holds a score test of whether residuals curve more finely than a spline basis can.

The rows enter as sums over narrow cells along the curve, so the test takes one pass. Its variance
comes from the squared scores, so that uneven noise, outliers and overdispersion don't pass for a
bend. Its null distribution is Satterthwaite's scaled chi-square.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.summaries.blocks import Block

_RIDGE = 1e-8  # for the splines that no row informs
_LARGEST_SQUARE = 10.0  # of a row's score, against the information that it is credited with
_FEWEST_CELLS = 10  # beyond what the finest basis can fit, to judge their scatter by
_SLOWEST_CYCLE = 4.0  # turns along the curve; any basis follows slower ones
_OVERSAMPLING = 8  # frequencies in a periodogram for each turn
_TRIES_PER_TURN = 4.0  # about how many independent tests those amount to, at a high peak
_ROUNDING = 1e-12  # a sum of squares this small, against the predictor's, is no misfit


class RowGradient(NamedTuple):
    """The gradient of one count of each row's loss, its curvature and η: (predictors, rows)."""

    score: Matrix
    information: Matrix
    eta: Matrix


class Cycle(NamedTuple):
    """The highest peak in the periodogram of the residuals."""

    turns: float  # along the whole curve
    p_value: float


class Bends(NamedTuple):
    """How far the residuals follow the present basis, and what each finer one adds to it."""

    p_values: Vector
    strengths: Vector  # in standard deviations, which tell apart p-values that are all 0
    slack: float  # about the share of the present basis that the fit leaves unused
    cycle: Cycle


def row_scores(fit: RegressionFit, rows: Block, formulas: Sequence[str]) -> dict[str, RowGradient]:
    """Return the scores of the first formula, under "", and those of each further formula."""
    eta = fit.predictors()[0].eta(rows)
    gradients, hessians = fit.outcome.row_terms(fit, rows, eta)
    score, information = gradients.T, np.einsum("rjj->jr", hessians)
    if fit.stacking.shared:
        # The baseline class is tested like the others, so that its choice doesn't matter.
        score = np.vstack([-score.sum(axis=0), score])
        information = np.vstack([hessians.sum(axis=(1, 2)), information])
        return {"": RowGradient(score, information, np.zeros_like(score))}
    scores = [RowGradient(score[[k]], information[[k]], eta[[k]]) for k in range(len(score))]
    if fit.outcome.noise is not None:
        squares = score**2 / information
        scores.append(RowGradient(1 - squares, np.full_like(squares, 2.0), np.zeros_like(squares)))
    return dict(zip(("", *formulas), scores, strict=False))


def summands(scores: RowGradient, counts: Vector | None, typical_eta: float) -> Array:
    """Return what `missed_bends` needs the sums of: shape (4, predictors, rows).

    They are the score, the information, the squared score, and the information times the square of
    η less its typical value. The last tells how large a misfit rounding could make.
    """
    squares = scores.score**2
    information = np.maximum(scores.information, squares / _LARGEST_SQUARE)
    signal = information * (scores.eta - typical_eta) ** 2
    terms = np.array([scores.score, information, squares, signal])
    return terms if counts is None else terms * counts


class NestedBases(NamedTuple):
    """A constant, the present basis and then finer ones, at the cells along a curve."""

    values: Matrix  # of the four splines of the finest basis that cover each cell
    places: Indices  # and which those are
    coarser: Sequence[Matrix]  # each basis but the finest, in terms of that one

    def cross(self, weights: Matrix) -> Array:
        """Return the finest basis's banded cross-products, for each curve's weights by cell."""
        size = len(self.coarser[0])
        pairs = (self.places[:, :, None] * size + self.places[:, None]).ravel()
        products = self.values[:, :, None] * self.values[:, None]
        by_curve = [
            np.bincount(pairs, (w[:, None, None] * products).ravel(), size**2) for w in weights
        ]
        return np.reshape(by_curve, (-1, size, size))


class _Projection(NamedTuple):
    """The score statistic of one basis, by curve. P is the inverse information within it."""

    statistic: Vector  # gᵀPg, for the gradient g
    rank: Vector  # the number of directions that the rows inform
    mean: Vector  # tr(PV), for the variance V of g
    square: Vector  # tr(PVPV)
    basis: Matrix | None  # in terms of the finest, or None for that one
    inverse: Array  # P

    @staticmethod
    def onto(
        basis: Matrix | None, gram: Array, variance: Array, ridge: Vector, gradient: Matrix
    ) -> _Projection:
        """Return the statistic of a coarser basis, or with None, of the finest.

        `gram`, `variance` and `gradient` are the information, V and g, in the finest basis.
        """
        if basis is not None:
            gram, variance = basis.T @ gram @ basis, basis.T @ variance @ basis
            gradient = gradient @ basis
        size = gram.shape[1]
        inverse = np.linalg.inv(gram + ridge[:, None, None] / size * np.eye(size))
        product = inverse @ variance
        return _Projection(
            ((inverse @ gradient[:, :, None])[:, :, 0] * gradient).sum(axis=1),
            np.einsum("cij,cij->c", inverse, gram),
            np.einsum("cii->c", product),
            np.einsum("cij,cji->c", product, product),
            basis,
            inverse,
        )

    def overlap(self, coarse: _Projection, variance: Array) -> Vector:
        """Return tr(PVQV), where Q is the P of a coarser basis."""
        assert coarse.basis is not None
        between = variance @ coarse.basis
        between = between if self.basis is None else self.basis.T @ between
        return np.einsum("cij,cij->c", self.inverse @ between, between @ coarse.inverse)


def _overdispersion(sums: Array, finest: _Projection) -> float:
    """Return how much more the cells scatter about the finest basis than their rows explain.

    That is noise which rows at one place share, as repeated rows and overdispersed trials do.
    """
    score, information, squares, _ = sums
    dof = np.count_nonzero(information) - finest.rank.sum()
    seen = (score**2 / or_one(information)).sum() - finest.statistic.sum()
    expected = (squares / or_one(information)).sum() - finest.mean.sum()
    is_clear = dof >= _FEWEST_CELLS and expected > 0 and chdtrc(dof, dof * seen / expected) < 0.01
    return float(seen / expected) if is_clear else 1.0


def missed_bends(sums: Array, bases: NestedBases, inflation: float) -> Array:
    """Return the statistic, its mean and variance, and its rank: shape (4, bases, curves).

    `sums` has shape (4, curves, cells). The present basis is tested beyond the constant, and the
    others beyond it. `inflation` makes up for what the fit took from the squared scores. The
    results add up over independent curves.
    """
    score, information, squares, signal = sums
    gram, variance = bases.cross(information), bases.cross(squares)
    places = bases.places.ravel()
    size = gram.shape[1]
    gradient: Matrix = np.array(
        [np.bincount(places, (s[:, None] * bases.values).ravel(), size) for s in score]
    )
    ridge = _RIDGE * or_one(information.sum(axis=1))
    constant, present, *finer = (
        _Projection.onto(basis, gram, variance, ridge, gradient) for basis in (*bases.coarser, None)
    )
    if finer:
        inflation *= _overdispersion(sums, finer[-1])
    moments = []
    for fine, coarse in (present, constant), *((basis, present) for basis in finer):
        statistic = fine.statistic - coarse.statistic
        square = fine.square - 2 * fine.overlap(coarse, variance) + coarse.square
        moments.append(
            [
                statistic * (statistic > _ROUNDING * signal.sum(axis=1)),
                inflation * (fine.mean - coarse.mean),
                2 * inflation**2 * square,
                fine.rank - coarse.rank,
            ]
        )
    return np.swapaxes(moments, 0, 1)


def judged(moments: Array, cycle: Cycle) -> Bends:
    """Return each basis's strongest result over the curves, from `missed_bends`'s moments.

    The p-values have Bonferroni's correction for the number of curves, so they may exceed 1.
    """
    statistic, mean, variance, rank = moments
    testable = (rank > 0.5) & (mean > 0) & (variance > 0)
    mean, variance = np.where(testable, mean, 1.0), np.where(testable, variance, 1.0)
    statistic = np.where(testable, statistic, 0.0)
    scale = variance / (2 * mean)  # of the chi-square with that mean and variance
    p_values = chdtrc(mean / scale, statistic / scale).min(axis=1) * moments.shape[2]
    strengths = ((statistic - mean) / np.sqrt(variance)).max(axis=1)
    slack = float(np.where(testable, statistic / mean, 1.0)[0].min())
    return Bends(p_values, strengths, slack, cycle)


def strongest_cycle(sums: Array, most: float, inflation: float) -> Cycle:
    """Return the clearest cycle of up to `most` turns, from sums of shape (4, curves, cells).

    One frequency stands out long before the many directions of a finer basis do together.
    """
    score, _, squares, signal = sums
    powers = np.abs(np.fft.rfft(score, _OVERSAMPLING * score.shape[1])) ** 2
    counts = np.arange(powers.shape[1]) / _OVERSAMPLING
    if not (tested := (counts >= _SLOWEST_CYCLE) & (counts <= most)).any():
        return Cycle(0.0, 1.0)
    powers = powers[:, tested]
    # Noise that neighbours share raises the whole periodogram, and so its median.
    noise = np.maximum(inflation * squares.sum(axis=1), np.median(powers, axis=1) / np.log(2))
    noise += _ROUNDING * signal.sum(axis=1) * sums[1].sum(axis=1)
    peaks = (powers / or_one(noise)[:, None]).max(axis=0)
    n_tries = len(powers) * _TRIES_PER_TURN * max(most - _SLOWEST_CYCLE, 1.0)
    return Cycle(float(counts[tested][peaks.argmax()]), float(n_tries * np.exp(-peaks.max())))
