"""Estimating the residuals' own distribution, from a table of cells that one pass makes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np

from linbayes.core.families.joint import Compound
from linbayes.core.families.row_effects import Kernel, Narrowing, RowEffects
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.inference.influence import typical_dispersion
from linbayes.core.inference.score_sums import Units
from linbayes.core.linalg.arrays import Matrix, Vector, capped_exp, or_one
from linbayes.core.posterior.predictor import Predictor
from linbayes.engine.parts import Parts

_CELL = 0.5  # its width in each predictor, and in the log of a precision
_CELLS_IN_SD = 8  # of the log of a residual
_SMALL_COUNT = 12  # up to which each count has cells of its own
_NARROWER = 3.0 ** -np.arange(4)  # the dispersions that are tried, as shares of the widest
_WIDEST = 2.0
_POWERS = (0.5, 1.0)  # of a narrowing; the last is that of sums
_PRICE_OF_POWER = 3.0  # in log likelihood
_SPACING = 1.5  # between two factors' logs, in sds of the family about each
_MOST_FACTORS, _STEPS = 24, 80
_RARE = 2e-4  # a factor with less than this of the rows, and of the mean, is dropped


@dataclass(frozen=True)
class Cells:
    """Rows that are alike in their predictors, their precision and their residual."""

    keys: Matrix
    sums: Matrix  # of the weight, and of it times each of: y > 0, log y, mean, log precision, η

    @staticmethod
    def gathered(keys: Matrix, values: Matrix) -> Cells:
        order = np.lexsort(keys.T)
        starts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=np.inf).any(axis=1))
        return Cells(keys[order[starts]], np.add.reduceat(values[order], starts))

    def __add__(self, other: Cells) -> Cells:
        return Cells.gathered(
            np.vstack([self.keys, other.keys]), np.vstack([self.sums, other.sums])
        )


def _cells(predictor: Predictor, step: float, units: Units) -> Cells:
    rows = units.rows
    precisions = predictor.precision(rows)
    family = predictor.family.at(typical_dispersion(predictor.family) / precisions)
    kernel = Kernel.of(family, predictor.eta(rows), precisions)
    y, eta = rows.y.reshape(len(rows)), kernel.eta
    log_y, log_precisions = np.log(or_one(y)), np.log(kernel.precisions) + 0 * y
    own_cells = np.minimum(y, _SMALL_COUNT + 1) if predictor.family.response.whole else y > 0
    residuals = np.where(y > 0, log_y - eta[0], 0.0)
    keys = np.column_stack([own_cells, residuals / step, log_precisions / _CELL, eta.T / _CELL])
    values = np.column_stack([1 + 0 * y, y > 0, log_y, kernel.means, log_precisions, eta.T])
    # The odd offset keeps round values, such as a predictor of 0, away from the cells' edges.
    return Cells.gathered(np.floor(keys + 0.382), values * (units.copies * units.power)[:, None])


@dataclass(frozen=True)
class _Rows:
    """The average row of each cell."""

    weights: Vector
    y: Vector
    means: Vector
    precisions: Vector
    eta: Matrix

    @staticmethod
    def of(cells: Cells, family: Compound) -> _Rows:
        sums = cells.sums
        if isinstance(family, ExtraZeros) and family.hurdle:  # its zeros say nothing of the rest
            sums = sums[sums[:, 1] > 0]
        positive, log_y, means, log_precisions, *eta = (sums[:, 1:] / sums[:, :1]).T
        return _Rows(
            sums[:, 0], (positive > 0) * np.exp(log_y), means, np.exp(log_precisions), np.array(eta)
        )

    def narrowings(self) -> list[Narrowing]:
        """Return those to try. None can show unless the means differ, by half or more."""
        order = np.argsort(self.eta[0])
        ranks = self.weights[order].cumsum() / self.weights.sum()
        low, high = self.eta[0, order[np.searchsorted(ranks, [0.02, 0.98])]]
        powers = _POWERS if high - low > math.log(1.5) else ()
        return [Narrowing(), *(Narrowing(power, float(low)) for power in powers)]

    def range_of_factors(self, whole: bool) -> tuple[float, float]:
        """Return the logs of the least and the greatest factor that these rows could call for."""
        residuals = np.log((self.y + whole / 2 + 1e-300) / (capped_exp(self.eta[0]) + whole / 2))
        order = np.argsort(residuals)
        order = order[self.y[order] > 0]
        first = np.searchsorted(self.weights[order].cumsum(), 0.002 * self.weights[order].sum())
        low, high = residuals[order[first]], residuals[order[-1]]
        return min(low, -3.0 if whole and self.y.min() <= 1 else 0.0), max(high, 0.0) + whole * 0.7


def _chances(likelihoods: Matrix, weights: Vector, means: Vector, chances: Vector) -> Vector:
    """Run the EM algorithm, with a Lagrange multiplier that holds `chances @ means` at 1."""
    gaps, multiplier = means - 1, 0.0
    for _ in range(_STEPS):
        shares = chances * ((weights / (likelihoods @ chances)) @ likelihoods) / weights.sum()
        shares += 1e-10
        if gaps.min() < 0 < gaps.max():
            multiplier = _multiplier(shares, gaps, multiplier)
        chances = shares / (1 + multiplier * gaps)
        chances /= chances.sum()
    return chances


def _multiplier(shares: Vector, gaps: Vector, start: float) -> float:
    """Solve Σ shares gaps / (1 + λ gaps) = 0 by Newton's method, within the range of λ."""
    low, high, multiplier = -1 / gaps.max(), -1 / gaps.min(), start
    for _ in range(60):
        ratios = gaps / (1 + multiplier * gaps)
        if abs(miss := float(shares @ ratios)) < 1e-9:
            break
        low, high = (multiplier, high) if miss > 0 else (low, multiplier)
        proposed = multiplier + miss / float(shares @ ratios**2)
        multiplier = proposed if low < proposed < high else (low + high) / 2
    return float(multiplier)


def _candidates(
    rows: _Rows, family: Compound, widest: float, narrowing: Narrowing
) -> Iterator[tuple[float, RowEffects]]:
    """Fit a mixture for each dispersion, and give its log likelihood less its effective size."""
    low, high = rows.range_of_factors(family.response.whole)
    shares = narrowing.shares(rows.eta[0])
    widest = min(widest / np.average(shares, weights=rows.weights), max(widest, _WIDEST))
    for number, dispersion in enumerate(widest * _NARROWER):
        kernel = family.at(dispersion * shares / rows.precisions)
        spacing = _SPACING * math.sqrt(_log_variance(family.at(dispersion / rows.precisions), rows))
        if (high - low) / spacing > _MOST_FACTORS and number:
            return
        spacing = max(spacing, (high - low) / _MOST_FACTORS)
        steps = np.arange(math.floor(low / spacing) - 1, math.ceil(high / spacing) + 2)
        eta = np.repeat(rows.eta[:, None], len(steps), axis=1)
        eta[0] = narrowing.moved(rows.eta[0], spacing * steps[:, None])
        logs = kernel.log_likelihood(rows.y, eta).T
        top, means = logs.max(axis=1), kernel.mean(eta) @ rows.weights
        means /= rows.means @ rows.weights
        likelihoods, start = np.exp(logs - top[:, None]) + 1e-300, np.exp(-np.abs(steps))
        chances = _chances(likelihoods, rows.weights, means, start / start.sum())
        size = math.exp(-chances @ np.log(chances)) + _PRICE_OF_POWER * bool(narrowing.power)
        score = rows.weights @ (np.log(likelihoods @ chances) + top) - size
        kept = np.maximum(chances, chances * means) > _RARE
        chances = chances[kept] / chances[kept].sum()
        log_factors = spacing * steps[kept] - math.log(chances @ means[kept])
        yield float(score), RowEffects(log_factors, chances, float(dispersion), narrowing)


def _log_variance(kernel: Compound, rows: _Rows) -> float:
    """Return the typical variance of the log of a row about its mean, but for a count's own."""
    means, family = capped_exp(rows.eta[0]), kernel.scalar(rows.eta)
    ratios = (family.variance(means, means**2) - family.response.whole * means) / means**2
    logs = np.log(np.log1p(np.maximum(ratios, 1e-12)))
    return math.exp(np.average(logs, weights=rows.weights))


def row_effects(predictor: Predictor, units: Parts[Units], relative_variance: float) -> RowEffects:
    """Estimate them. `relative_variance` is about the squared coefficient of variation of a row."""
    family = Kernel.of(predictor.family, np.zeros((3, 1)), 1.0).family
    step = math.sqrt(min(relative_variance, 1.0)) / _CELLS_IN_SD
    cells = units.fold(partial(_cells, predictor, step), add)
    assert cells is not None
    rows, widest = _Rows.of(cells, family), float(typical_dispersion(family))
    has_own_dispersion = predictor.family.spread is None or isinstance(family, ExtraZeros)
    if family.response.whole and has_own_dispersion:
        widest = min(relative_variance, _WIDEST)
    each = (pair for own in rows.narrowings() for pair in _candidates(rows, family, widest, own))
    return max(each, key=lambda pair: pair[0])[1]
