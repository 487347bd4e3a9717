"""Averages of predictions over rows, and the uncertainty of their differences and ratios.

A classical fit takes the delta method. A Bayesian one under a curved link takes draws that all rows
share, but only for rows whose score is loose: for the others, the expansion is as good.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from linbayes.core.common import checks
from linbayes.core.fits.fit import Columns
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, runs
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

_LOOSE = 0.0025  # the variance of a row's score
_MOST_DRAWN_CELLS = 2**24
_DRAWS = ((100, 32_768), (2000, 8192), (50_000, 2048), (math.inf, 512))  # by the number of rows
_RANKS = np.linspace(-4, 4, 33)  # normal scores


def shared_draws(predictor: Predictor, n_rows: Callable[[], int], *, ratio: bool) -> Matrix | None:
    """None where they aren't needed. An average over many rows can afford fewer."""
    if predictor.classical or predictor.posterior is None or not (ratio or predictor.family.ratio):
        return None
    wanted = next(count for most, count in _DRAWS if n_rows() <= most)
    count = max(min(wanted, _MOST_DRAWN_CELLS // len(predictor.mean)), 128)
    return predictor.draws(count, np.random.default_rng(0))


@dataclass(frozen=True)
class Totals:
    """Some functions of the coefficients: at a draw, each is value + gradient @ draw + rest."""

    value: Vector
    gradient: Matrix
    rest: Matrix  # (functions, draws)

    def __add__(self, other: Totals) -> Totals:
        parts = self.value + other.value, self.gradient + other.gradient, self.rest + other.rest
        return Totals(*parts)

    def __mul__(self, factor: float) -> Totals:
        return Totals(factor * self.value, factor * self.gradient, factor * self.rest)

    def __sub__(self, other: Totals) -> Totals:
        return self + other * -1.0

    def drawn(self, draws: Matrix) -> Matrix:
        return self.value[:, None] + self.gradient @ draws + self.rest


def summed_means(
    predictor: Predictor, draws: Matrix | None, parts: Sequence[tuple[Block, Vector]]
) -> Totals:
    """Σ weight × mean response, over versions of the same rows that each have their weights."""
    width = predictor.centred.size * len(predictor.centred)
    tiles = (
        [(rows.piece(span), weight[span]) for rows, weight in parts]
        for span in parts[0][0].spans(width=width)
    )
    return reduce(operator.add, (_of_tile(predictor, draws, tile) for tile in tiles))


def _of_tile(
    predictor: Predictor, draws: Matrix | None, parts: list[tuple[Block, Vector]]
) -> Totals:
    family, first, k = predictor.family, parts[0][0], len(predictor.centred)
    curved = draws is not None and bool(family.ratio)
    covariances = [
        predictor.covariances(rows) if curved and not rows.groups else np.zeros((len(rows), k, k))
        for rows, _ in parts
    ]
    variance = reduce(np.maximum, (each.trace(axis1=1, axis2=2) for each in covariances))
    loose = (variance > _LOOSE) | (curved and bool(first.groups))
    found = []
    for (rows, weight), covariance in zip(parts, covariances, strict=True):
        scores = predictor.scores(rows)
        means, (slopes, rises) = family.means(scores), family.mean_derivatives(scores, covariance)
        rest = np.zeros((len(means), 1 if draws is None else draws.shape[1]))
        rest += (rises @ (weight * ~loose))[:, None]
        if draws is not None and loose.any():
            rest -= (means @ (weight * loose))[:, None]
            rest -= predictor.pulled(rows, slopes * (weight * loose)) @ draws
            for at in runs(np.flatnonzero(loose), 2**19 // rest.size):
                moves = predictor.times(rows.take(at).piece(slice(None)), draws)
                moves += scores[:, at, None]
                rest += weight[at] @ family.means(moves)
        found.append(Totals(means @ weight, predictor.pulled(rows, slopes * weight), rest))
    return reduce(operator.add, found)


class Scale(NamedTuple):
    """One on which a quantity has no bounds, and its interval is found."""

    forward: Callable[[Array], Array]
    back: Callable[[Array], Array]
    slope: Callable[[Array], Array]  # of `back`, as a function of its value


_TINY = 1e-300
AS_IT_IS = Scale(np.asarray, np.asarray, np.ones_like)
LOG = Scale(lambda v: np.log(np.maximum(v, _TINY)), capped_exp, np.asarray)
LOGIT = Scale(lambda p: logit(np.clip(p, _TINY, 1 - 1e-16)), expit, lambda p: p * (1 - p))


@dataclass(frozen=True)
class Quantity:
    value: Vector
    gradient: Matrix
    drawn: Matrix | None = None
    scale: Scale = AS_IT_IS

    @staticmethod
    def of(totals: Totals, draws: Matrix | None, scale: Scale = AS_IT_IS) -> Quantity:
        drawn = None if draws is None else totals.drawn(draws)
        return Quantity(totals.value, totals.gradient, drawn, scale)

    @staticmethod
    def ratio(top: Totals, bottom: Totals, draws: Matrix | None) -> Quantity:
        drawn = [] if draws is None else [top.drawn(draws), bottom.drawn(draws)]
        lowest = [np.quantile(each, 1e-3, axis=1) for each in drawn]
        if np.min([top.value, bottom.value, *lowest]) <= 0:
            raise InputError(
                "A ratio needs means that are clearly above zero, and these are not. Ask for the "
                "difference."
            )
        value = top.value / bottom.value
        gradient = (top.gradient - value[:, None] * bottom.gradient) / bottom.value[:, None]
        return Quantity(value, gradient, drawn[0] / drawn[1] if drawn else None, LOG)

    def table(self, predictor: Predictor, draws: Matrix | None, level: float) -> Columns:
        """With a test against no effect, which is 0 on the quantity's scale."""
        scale, tail = self.scale, (1 - checks.interval_level(level)) / 2
        slope = np.maximum(scale.slope(self.value), _TINY)
        gradient, centre = self.gradient / slope[:, None], scale.forward(self.value)
        spread = predictor.spread(gradient)
        if self.drawn is None or draws is None:
            error = np.sqrt(spread.squares[:, 0]) if predictor.classical else spread.std()
            estimate, error, (lower, upper) = (
                self.value,
                error * slope,
                spread.interval(level, centre),
            )
            below, above = spread.tails(-centre)
        else:
            values = np.sort(scale.forward(self.drawn) + _evened(gradient @ draws, spread))
            ranks = ndtri((np.arange(draws.shape[1]) + 0.5) / draws.shape[1])
            lower, upper = np.array(
                [np.interp(ndtri([tail, 1 - tail]), ranks, v) for v in values]
            ).T
            below = above = ndtr(-np.array([_rank_of_zero(v, ranks) for v in values]))
            if any(predictor.n_new) and predictor.family.log_link:
                # Far scales, which no row supports, would make a new group's mean infinite.
                values = np.clip(values, *np.quantile(values, [1e-3, 1 - 1e-3], 1, keepdims=True))
            estimate, error = scale.back(values).mean(axis=1), scale.back(values).std(axis=1)
        test = {"p_positive": above}
        if predictor.classical:
            test = {"p_value": 2 * np.minimum(below, above)}
        return {
            "estimate": np.where(predictor.undetermined(gradient), np.nan, estimate),
            "std_error": error,
            "lower": scale.back(lower),
            "upper": scale.back(upper),
            **test,
        }


def _evened(linear: Matrix, spread: Mixture) -> Matrix:
    """What moves draws of linear functions to the exact quantiles of their ranks.

    That takes the sampling error out of all but the curved part of a quantity.
    """
    count, n = linear.shape
    repeated = spread.take(np.repeat(np.arange(count), len(_RANKS)))
    quantiles = repeated.quantile(np.tile(ndtr(_RANKS), count)).reshape(count, -1)
    ranks = ndtri((linear.argsort().argsort() + 0.5) / n)
    exact = [np.interp(own, _RANKS, known) for own, known in zip(ranks, quantiles, strict=True)]
    return np.array(exact) - linear


def _rank_of_zero(values: Vector, ranks: Vector) -> float:
    """As a normal score, which goes on in a straight line beyond the draws."""
    if values[0] == values[-1]:
        return math.nan if values[0] == 0 else -math.copysign(math.inf, values[0])
    beyond = min(values[-1], 0.0) + max(values[0], 0.0)
    return float(np.interp(0.0, values, ranks) - beyond / values.std())


def holm(p_values: Vector) -> Vector:
    """Adjusted for being many. Undefined ones don't count."""
    order = np.argsort(p_values)[: int(np.isfinite(p_values).sum())]
    adjusted = p_values.copy()
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)
