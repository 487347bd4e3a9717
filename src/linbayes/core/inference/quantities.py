"""A mean, a difference or a ratio, with its uncertainty."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.core.common import checks
from linbayes.core.families.links import IDENTITY, LOG, Link
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.averages import MeanResponse, Totals
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Matrix, Vector, row_squares
from linbayes.core.posterior.classical import Estimated, Maximised
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.scale_errors import for_sums
from linbayes.errors import InputError

_RANKS = np.linspace(-4, 4, 33)  # normal scores
_Z = float(ndtri(0.975))


@dataclass(frozen=True)
class Drawn:
    coefficients: Matrix  # offsets from their mean, by column
    values: Matrix
    heavy_tailed: bool  # so that their mean and sd may be infinite


@dataclass(frozen=True)
class Quantity:
    value: Vector
    gradient: Matrix
    scale: Link = IDENTITY  # on which it has no bounds, and its interval is found
    drawn: Drawn | None = None
    changes: Matrix | None = None  # as each estimated variance moves by its standard error
    aligned: bool = False  # those are the moves that the coefficients' errors include

    @staticmethod
    def of(totals: Totals, mean: MeanResponse, scale: Link = IDENTITY) -> Quantity:
        if (values := mean.drawn(totals)) is None:
            return Quantity(totals.value, totals.gradient, scale, None, totals.rest, mean.aligned)
        return Quantity(totals.value, totals.gradient, scale, _drawn(mean, values))

    @staticmethod
    def ratio(top: Totals, bottom: Totals, mean: MeanResponse) -> Quantity:
        above, below = mean.drawn(top), mean.drawn(bottom)
        lowest = [np.quantile(each, 1e-3, axis=1) for each in (above, below) if each is not None]
        if np.min([top.value, bottom.value, *lowest]) <= 0:
            raise InputError(
                "A ratio needs means that are clearly above zero, and these are not. Ask for the "
                "difference."
            )
        value, divisor = top.value / bottom.value, bottom.value[:, None]
        gradient = (top.gradient - value[:, None] * bottom.gradient) / divisor
        if above is None or below is None:
            changes = (top.rest - value[:, None] * bottom.rest) / divisor
            return Quantity(value, gradient, LOG, None, changes, mean.aligned)
        return Quantity(value, gradient, LOG, _drawn(mean, above / below))

    @property
    def _slope(self) -> Vector:
        """Of the quantity, in its value on the unbounded scale."""
        return np.maximum(self.scale.derivatives(self.scale(self.value))[0], 1e-300)

    def spread(self, predictor: Predictor) -> Mixture:
        """Of its linear part, on the unbounded scale."""
        dense, *groups = predictor.split(self.gradient)
        predictor = replace(predictor, posterior=for_sums(predictor.posterior, dense, groups))
        found = predictor.spread(self.gradient / self._slope[:, None])
        if self.changes is not None and self.changes.size:
            found.squares[:] += row_squares(self.changes / self._slope[:, None])[:, None]
            if self.aligned and isinstance(predictor.posterior, Maximised):
                moves = predictor.posterior.with_moves(dense)
                found.squares[:, 0] += 2 * (moves * self.changes).sum(axis=1) / self._slope**2
        return found

    def table(self, predictor: Predictor, level: float) -> Columns:
        """With a test against no effect, which is 0 on the unbounded scale."""
        scale, level = self.scale, checks.interval_level(level)
        centre, spread = scale(self.value), self.spread(predictor)
        gradient = self.gradient / self._slope[:, None]
        if self.drawn is None:
            is_t = predictor.classical and len(spread.weights) == 1
            error = np.sqrt(spread.squares[:, 0]) if is_t else spread.std()
            estimate, error = self.value, error * self._slope
            lower, upper = spread.interval(level, centre)
            below, above = spread.cdf_and_sf(-centre)
        else:
            linear = gradient @ self.drawn.coefficients
            values = np.sort(scale(self.drawn.values) + _evened(linear, spread))
            lower, upper = _at_ranks(values, ndtri((1 + level) / 2) * np.array([-1, 1]))
            below = above = ndtr(-np.array([_rank_of_zero(each) for each in values]))
            estimate, error = self._centre_and_error(predictor, values, self.drawn.heavy_tailed)
        table = {
            "estimate": np.where(predictor.undetermined(gradient), np.nan, estimate),
            "std_error": error,
            "lower": scale.inverse(lower),
            "upper": scale.inverse(upper),
        }
        if not predictor.classical:
            return table | {"p_positive": above}
        table["p_value"] = np.minimum(2 * np.minimum(below, above), 1.0)
        if np.isfinite(spread.dof).any() or isinstance(predictor.posterior, Estimated):
            table["df"] = np.where(np.isnan(error), np.nan, spread.dof)
        return table

    def _centre_and_error(
        self, predictor: Predictor, values: Matrix, heavy_tailed: bool
    ) -> tuple[Vector, Vector]:
        if heavy_tailed or (predictor.median_of_mean and predictor.family.link.mean_can_diverge):
            lower, median, upper = self.scale.inverse(_at_ranks(values, np.array([-_Z, 0, _Z])))
            return median, (upper - lower) / (2 * _Z)
        if predictor.family.link.mean_can_diverge:
            # Far scales, which no row supports, would leave the sd to one draw.
            tail = 1e-3 if any(predictor.n_new) else 1e-4
            values = np.clip(values, *np.quantile(values, [tail, 1 - tail], 1, keepdims=True))
        values = self.scale.inverse(values)
        return values.mean(axis=1), values.std(axis=1)


def _drawn(mean: MeanResponse, values: Matrix) -> Drawn:
    assert mean.draws is not None
    return Drawn(mean.draws, values, mean.typical is not None and mean.link.mean_can_diverge)


def _normal_ranks(n: int) -> Vector:
    return ndtri((np.arange(n) + 0.5) / n)


def _at_ranks(values: Matrix, wanted: Vector) -> Matrix:
    """Quantiles of sorted draws, by normal score. Beyond the draws they go on in a line."""
    ranks = _normal_ranks(values.shape[1])
    beyond = wanted - np.clip(wanted, ranks[0], ranks[-1])
    return np.array([np.interp(wanted, ranks, each) + beyond * each.std() for each in values]).T


def _evened(linear: Matrix, spread: Mixture) -> Matrix:
    """What moves draws of linear functions to the exact quantiles of their ranks.

    That takes the sampling error out of all but the curved part of a quantity.
    """
    count, n = linear.shape
    repeated = spread.take(np.repeat(np.arange(count), len(_RANKS)))
    quantiles = repeated.quantile(np.tile(ndtr(_RANKS), count)).reshape(count, -1)
    ranks = _normal_ranks(n)[linear.argsort().argsort()]
    exact = [np.interp(own, _RANKS, known) for own, known in zip(ranks, quantiles, strict=True)]
    return np.array(exact) - linear


def _rank_of_zero(values: Vector) -> float:
    """As a normal score, which goes on in a straight line beyond the draws."""
    if values[0] == values[-1]:
        return math.nan if values[0] == 0 else -math.copysign(math.inf, values[0])
    beyond = min(values[-1], 0.0) + max(values[0], 0.0)
    return float(np.interp(0.0, values, _normal_ranks(len(values))) - beyond / values.std())
