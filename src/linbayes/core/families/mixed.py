"""The law of a row that lacks some predictors: a mixture over values that could fill them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.core.families.lasted import Lasted
from linbayes.core.linalg.arrays import Array, Indices, Vector, or_one

_TOLERANCE, _MOST_STEPS = 1e-7, 80  # of a quantile, in its bracket's width


@dataclass(frozen=True)
class Shares:
    """Each filled row's owner, in order, and its share of that row."""

    owners: Indices
    weights: Vector

    @cached_property
    def starts(self) -> Indices:
        return np.flatnonzero(np.diff(self.owners, prepend=-1))

    def mean(self, values: Array) -> Array:
        """Over the first axis."""
        return np.add.reduceat((values.T * self.weights).T, self.starts)

    def log_mean(self, logs: Array) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):  # a Cox model has no densities
            return np.logaddexp.reduceat((logs.T + np.log(self.weights)).T, self.starts)

    def drawn(self, rng: np.random.Generator, n: int) -> Indices:
        """For each row, n of its versions."""
        marks = np.arange(len(self.starts))[:, None] + rng.random((len(self.starts), n))
        ends = np.append(self.starts[1:], len(self.owners))[:, None] - 1
        return np.clip(np.searchsorted(self.weights.cumsum(), marks), self.starts[:, None], ends)

    def times(self, factors: Vector) -> Shares:
        weights = self.weights * factors
        return replace(
            self, weights=weights / or_one(np.add.reduceat(weights, self.starts))[self.owners]
        )

    def solved(self, cdf: Any, each: Vector, probability: Any, whole: bool = False) -> Vector:
        """The quantiles of the mixtures, which lie among `each` filled row's own."""
        low, high = np.minimum.reduceat(each, self.starts), np.maximum.reduceat(each, self.starts)
        width, target = high - low, ndtri(probability)

        def miss(y: Vector) -> Vector:
            return ndtri(np.clip(self.mean(cdf(y[self.owners])), 1e-300, 1 - 1e-16)) - target

        under, over = miss(low), np.abs(miss(high))
        high = np.where(under >= 0, low, high)  # as at a zero, which has a chance of its own
        for step in range(_MOST_STEPS):
            unsettled = high - low > (1 if whole else _TOLERANCE * width)
            if not unsettled.any():
                break
            # The false position, but by halves now and then, for a law that has steps.
            share = 0.5 if step % 4 == 3 else np.clip(-under / or_one(over - under), 1e-9, 1 - 1e-9)
            middle = np.where(unsettled, low + share * (high - low), high)
            if whole:
                middle = np.where(unsettled, np.clip(np.rint(middle), low + 1, high - 1), high)
            found = miss(middle)
            reached, near = (found >= 0) | ~unsettled, (np.abs(found) < _TOLERANCE) & (not whole)
            low, under = np.where(reached & ~near, low, middle), np.where(reached, under, found)
            high, over = np.where(reached | near, middle, high), np.where(reached, found, over)
        return np.where(np.isnan(under), np.nan, high)

    def interval(self, ends: tuple[Vector, Vector], level: float) -> tuple[Vector, Vector]:
        """Of a quantity that has these ends in each filled row, where it is taken as Gaussian."""
        tail, (lower, upper) = (1 - level) / 2, ends
        centre, sd = (lower + upper) / 2, (upper - lower) / (-2 * ndtri(tail))
        sd = np.maximum(sd, 1e-9 * np.abs(centre) + 1e-300)

        def cdf(y: Vector) -> Vector:
            return ndtr((y - centre) / sd)

        return self.solved(cdf, lower, tail), self.solved(cdf, upper, 1 - tail)


@dataclass(frozen=True)
class MixedLaw:
    each: Any  # the law of the filled rows
    shares: Shares
    whole: bool = False
    last: Vector | None = None  # of a hazard model: the time past which it knows nothing

    def _for_each(self, values: Any) -> Any:
        return values[self.shares.owners] if np.ndim(values) else values

    @property
    def eta(self) -> Vector:
        return self.shares.mean(self.each.eta)

    @cached_property
    def mean(self) -> Vector:
        return self.shares.mean(self.each.mean) if self.last is None else self.quantile(0.5)

    def std(self) -> Vector:
        between = (self.each.mean - self._for_each(self.mean)) ** 2
        return np.sqrt(self.shares.mean(self.each.std() ** 2 + between))

    def quantile(self, probability: Any) -> Vector:
        own = self.each.quantile(self._for_each(probability))
        if self.last is None:
            return self.shares.solved(self._cdf, own, probability, self.whole)
        found = self.shares.solved(self._cdf, np.fmin(own, self.last), probability)
        return np.where(self.shares.mean(self._cdf(self.last)) >= probability, found, np.nan)

    def _cdf(self, y: Vector) -> Vector:
        return np.asarray(self.each.cdf_and_sf(y)[0])

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        if self.last is None:
            return self.shares.interval(self.each.mean_interval(level), level)
        ends, last = (
            np.fmin(self.each.mean_interval(level), self.last),
            self.last[self.shares.starts],
        )
        lower, upper = self.shares.interval((ends[0], ends[1]), level)
        beyond = self.shares.mean(1.0 * (ends[1] >= self.last)) > (1 - level) / 2
        return np.where(lower < last, lower, np.nan), np.where(beyond, np.nan, upper)

    def log_density(self, y: Vector) -> Vector:
        return self.shares.log_mean(self.each.log_density(self._for_each(y)))

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        below, above = map(self.shares.mean, self.each.cdf_and_sf(self._for_each(y)))
        return below, above

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below, above = map(self.shares.mean, self.each.partial_expectations(self._for_each(amount)))
        return below, above

    def lasted(self, since: Vector) -> MixedLaw:
        """Having lasted is evidence of what a row lacks."""
        own = self._for_each(since)
        alive = np.where(own > 0, self.each.cdf_and_sf(own)[1], 1.0)
        return replace(self, each=Lasted(self.each, own), shares=self.shares.times(alive))

    def survival_interval(self, time: float, level: float) -> tuple[Vector, Vector]:
        return self.shares.interval(self.each.survival_interval(time, level), level)
