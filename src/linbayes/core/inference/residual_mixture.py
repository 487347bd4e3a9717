"""This module estimates the residuals' own distribution, for rows that are overdispersed.

The model is that of `predictive.row_effects`: a row's mean is multiplied by a random factor, and
the row comes from a narrower form of the family, called the kernel. The factor's distribution is a
nonparametric maximum-likelihood estimate on a grid, held to a mean of 1. One pass bins the rows
into cells, and the fit uses each cell's average row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import add

import numpy as np

from linbayes.common.arrays import Matrix, Vector, capped_exp, or_one
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.inference.influence import typical_dispersion
from linbayes.core.inference.score_sums import Units
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.predictive.row_effects import Kernel, Narrowing, RowEffects, model_means
from linbayes.parallel.parts import Parts

_CELL_WIDTH = 0.5  # in each linear predictor, and in the log of a precision
_CELLS_IN_SD = 8  # cells to one sd of the residual log y - η
_SMALL_COUNT = 12  # up to which each count has cells of its own
_NARROWER = 3.0 ** -np.arange(4)  # the kernel's dispersions that are tried, as shares of the widest
_WIDEST = 2.0  # the cap on that widest dispersion, unless the fit's own is larger
_POWERS = (0.5, 1.0)  # of a narrowing; a sum of independent counts has the power 1
_PRICE_OF_POWER = 3.0  # the log likelihood that a narrowing must gain
_SPACING = 1.5  # between two factors' logs, in sds of the kernel's log
_MOST_FACTORS = 24  # steps of the grid across the residuals' range
_EM_STEPS = 80
_RARE = 2e-4  # a factor with less than this of the rows, and of the mean, is dropped


@dataclass(frozen=True)
class ResidualBins:
    """Bins of rows that are alike in their linear predictors, precision and residual."""

    keys: Matrix  # (cells, coordinates): the whole numbers that identify each cell
    # By cell, the sums of the weight, and of it times each of: y > 0, log y, the log precision
    # and each η.
    sums: Matrix

    @staticmethod
    def gathered(keys: Matrix, values: Matrix) -> ResidualBins:
        """Add up the rows of `values` that have the same row of `keys`."""
        order = np.lexsort(keys.T)
        starts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=np.inf).any(axis=1))
        return ResidualBins(keys[order[starts]], np.add.reduceat(values[order], starts))

    def __add__(self, other: ResidualBins) -> ResidualBins:
        return ResidualBins.gathered(
            np.vstack([self.keys, other.keys]), np.vstack([self.sums, other.sums])
        )


def _cells(predictor: Predictor, step: float, units: Units) -> ResidualBins:
    """Bin some rows. `step` is a cell's width in the residual log y - η."""
    rows = units.rows
    precisions = predictor.precision(rows)
    family = predictor.family.at(typical_dispersion(predictor.family) / precisions)
    kernel = Kernel.of(family, predictor.eta(rows), precisions)
    y, eta = rows.y.reshape(len(rows)), kernel.eta
    log_y = np.log(or_one(y))
    log_precisions = np.broadcast_to(np.log(kernel.precisions), y.shape)
    # Zeros, and each small count, share no cell with other values.
    size_class = np.minimum(y, _SMALL_COUNT + 1) if predictor.family.response.whole else y > 0
    residuals = np.where(y > 0, log_y - eta[0], 0.0)
    keys = np.column_stack(
        [size_class, residuals / step, log_precisions / _CELL_WIDTH, eta.T / _CELL_WIDTH]
    )
    values = np.column_stack([np.ones(len(y)), y > 0, log_y, log_precisions, eta.T])
    # The odd offset keeps round values, such as a predictor of 0, away from the cells' edges.
    return ResidualBins.gathered(
        np.floor(keys + 0.382), values * (units.copies * units.power)[:, None]
    )


@dataclass(frozen=True)
class _CellMeans:
    """The average row of each cell."""

    weights: Vector
    y: Vector  # the geometric mean, or 0 in a cell of zeros
    means: Vector  # under the fitted model
    precisions: Vector
    eta: Matrix  # (the kernel's predictors, cells)

    @staticmethod
    def of(cells: ResidualBins, family: CompoundFamily) -> _CellMeans:
        """Divide each cell's sums by its weight."""
        sums = cells.sums
        if isinstance(family, ExtraZeros) and family.hurdle:  # its zeros say nothing of the rest
            sums = sums[sums[:, 1] > 0]
        positive, log_y, log_precisions, *eta = (sums[:, 1:] / sums[:, :1]).T
        y = np.where(positive > 0, np.exp(log_y), 0.0)
        # They are taken at the cell's own η. An average of its rows' means would be 1% higher, and
        # the factors would have to make that up.
        means = model_means(family, np.array(eta))
        return _CellMeans(sums[:, 0], y, means, np.exp(log_precisions), np.array(eta))

    def narrowings(self) -> list[Narrowing]:
        """Return the ways to try in which the relative variance may fall as the mean grows.

        The first is not at all. Others can show only if the means differ by a factor of 1.5,
        between their 2nd and 98th percentiles.
        """
        order = np.argsort(self.eta[0])
        ranks = self.weights[order].cumsum() / self.weights.sum()
        low, high = self.eta[0, order[np.searchsorted(ranks, [0.02, 0.98])]]
        powers = _POWERS if high - low > math.log(1.5) else ()
        return [Narrowing(), *(Narrowing(power, float(low)) for power in powers)]

    def range_of_factors(self, are_counts: bool) -> tuple[float, float]:
        """Return the logs of the least and the greatest factor that these rows could call for.

        They are the 0.2nd percentile and the maximum of log(y / mean) over the positive rows,
        widened to include 0. Counts get a half added, and more room at the ends.
        """
        half = 0.5 if are_counts else 0.0
        residuals = np.log((self.y + half + 1e-300) / (capped_exp(self.eta[0]) + half))
        order = np.argsort(residuals)
        order = order[self.y[order] > 0]
        first = np.searchsorted(self.weights[order].cumsum(), 0.002 * self.weights[order].sum())
        low = min(residuals[order[first]], 0.0)
        high = max(residuals[order[-1]], 0.0)
        if are_counts:
            high += 0.7
            if self.y.min() <= 1:  # a count of 0 or 1 may come from a far smaller mean
                low = min(low, -3.0)
        return low, high


def _mixture_weights(
    likelihoods: Matrix, weights: Vector, means: Vector, chances: Vector
) -> Vector:
    """Fit the factors' chances by EM, with a Lagrange multiplier λ to hold `chances @ means` at 1.

    `likelihoods` is (cells, factors), `weights` is by cell, and `chances` is the start. `means` is
    the overall mean under each factor, over the model's own. The M step takes each factor's
    posterior share s to s / (1 + λ (mean - 1)).
    """
    gaps = means - 1
    multiplier = 0.0
    for _ in range(_EM_STEPS):
        shares = chances * ((weights / (likelihoods @ chances)) @ likelihoods) / weights.sum()
        shares += 1e-10
        if gaps.min() < 0 < gaps.max():
            multiplier = _multiplier(shares, gaps, multiplier)
        chances = shares / (1 + multiplier * gaps)
        chances /= chances.sum()
    return chances


def _multiplier(shares: Vector, gaps: Vector, start: float) -> float:
    """Solve Σ shares gaps / (1 + λ gaps) = 0 for λ, by Newton's method safeguarded by bisection."""
    low, high = -1 / gaps.max(), -1 / gaps.min()  # between these, every 1 + λ gap is positive
    multiplier = start
    for _ in range(60):
        ratios = gaps / (1 + multiplier * gaps)
        if abs(miss := float(shares @ ratios)) < 1e-9:
            break
        if miss > 0:
            low = multiplier
        else:
            high = multiplier
        proposed = multiplier + miss / float(shares @ ratios**2)
        multiplier = proposed if low < proposed < high else (low + high) / 2
    return float(multiplier)


def _candidates(
    rows: _CellMeans, family: CompoundFamily, widest: float, narrowing: Narrowing
) -> Iterator[tuple[float, RowEffects]]:
    """Fit a mixture for each dispersion of the kernel, and yield each with its score.

    The score is the log likelihood less the effective number of factors, which is exp of the
    entropy of their chances. After the first, a kernel that would need too fine a grid is skipped.
    """
    low, high = rows.range_of_factors(family.response.whole)
    shares = narrowing.shares(rows.eta[0])
    widest = min(widest / np.average(shares, weights=rows.weights), max(widest, _WIDEST))
    for number, dispersion in enumerate(widest * _NARROWER):
        kernel = family.at(dispersion * shares / rows.precisions)
        spacing = _SPACING * math.sqrt(_log_variance(family.at(dispersion / rows.precisions), rows))
        if number > 0 and (high - low) / spacing > _MOST_FACTORS:
            return
        spacing = max(spacing, (high - low) / _MOST_FACTORS)
        steps = np.arange(math.floor(low / spacing) - 1, math.ceil(high / spacing) + 2)
        eta = np.repeat(rows.eta[:, None], len(steps), axis=1)  # (predictors, factors, cells)
        eta[0] = narrowing.moved(rows.eta[0], spacing * steps[:, None])
        log_likelihoods = kernel.log_likelihood(rows.y, eta).T
        top = log_likelihoods.max(axis=1)
        likelihoods = np.exp(log_likelihoods - top[:, None]) + 1e-300
        means = kernel.mean(eta) @ rows.weights
        means /= rows.means @ rows.weights
        start = np.exp(-np.abs(steps))
        chances = _mixture_weights(likelihoods, rows.weights, means, start / start.sum())
        penalty = math.exp(-chances @ np.log(chances))
        if narrowing.power:
            penalty += _PRICE_OF_POWER
        score = rows.weights @ (np.log(likelihoods @ chances) + top) - penalty
        used = np.maximum(chances, chances * means) > _RARE
        chances = chances[used] / chances[used].sum()
        log_factors = spacing * steps[used] - math.log(chances @ means[used])
        yield float(score), RowEffects(log_factors, chances, float(dispersion), narrowing)


def _log_variance(kernel: CompoundFamily, rows: _CellMeans) -> float:
    """Return the typical variance of log y under the kernel, without a count's Poisson part.

    That is the geometric mean over the rows of log(1 + variance / mean²), as for a lognormal.
    """
    means = capped_exp(rows.eta[0])
    family = kernel.univariate(rows.eta)
    variances = family.variance(means, means**2)
    if family.response.whole:
        variances = variances - means
    logs = np.log(np.log1p(np.maximum(variances / means**2, 1e-12)))
    return math.exp(np.average(logs, weights=rows.weights))


def row_effects(predictor: Predictor, units: Parts[Units], relative_variance: float) -> RowEffects:
    """Estimate the factors on the rows' means, and return the candidate with the best score.

    `relative_variance` is about the squared coefficient of variation of a row.
    """
    family = Kernel.of(predictor.family, np.zeros((3, 1)), 1.0).family
    step = math.sqrt(min(relative_variance, 1.0)) / _CELLS_IN_SD
    cells = units.fold(partial(_cells, predictor, step), add)
    assert cells is not None
    rows = _CellMeans.of(cells, family)
    widest = float(typical_dispersion(family))
    # The kernel of a Poisson or of extra zeros is a negative binomial that the fit never estimated.
    is_unfitted = predictor.family.dispersion_parameter is None or isinstance(family, ExtraZeros)
    if family.response.whole and is_unfitted:
        widest = min(relative_variance, _WIDEST)
    scored = (
        candidate
        for narrowing in rows.narrowings()
        for candidate in _candidates(rows, family, widest, narrowing)
    )
    return max(scored, key=lambda candidate: candidate[0])[1]
