"""The predictive distribution of a row that lacks some predictors.

Such a row is replaced by several completed versions, which are the nodes of a quadrature rule over
what it lacks. Its distribution is the mixture of theirs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common.arrays import Array, Indices, Vector, or_one
from linbayes.core.predictive.conditional_survival import ConditionalSurvival

_TOLERANCE = 1e-7  # of a quantile: as a share of its first bracket, or in normal scores
_MOST_STEPS = 80  # of which 20 are bisections, and so alone narrow a bracket a millionfold


@dataclass(frozen=True)
class Shares:
    """The mixture weights of the completed versions of some rows."""

    owners: Indices  # the row of each version, in ascending order
    weights: Vector  # which sum to 1 for each row

    @cached_property
    def starts(self) -> Indices:
        """Return the place of each row's first version."""
        return np.flatnonzero(np.diff(self.owners, prepend=-1))

    def mean(self, values: Array) -> Array:
        """Average each row's versions, which are on the first axis."""
        return np.add.reduceat((values.T * self.weights).T, self.starts)

    def log_mean(self, logs: Array) -> Array:
        """Return the log of the mean of the values that have these logs."""
        with np.errstate(invalid="ignore", divide="ignore"):  # a Cox model has no densities
            return np.logaddexp.reduceat((logs.T + np.log(self.weights)).T, self.starts)

    def drawn(self, rng: np.random.Generator, n: int) -> Indices:
        """Draw n versions of each row by their weights, and return their places: (rows, n)."""
        marks = np.arange(len(self.starts))[:, None] + rng.random((len(self.starts), n))
        ends = np.append(self.starts[1:], len(self.owners))[:, None] - 1
        return np.clip(np.searchsorted(self.weights.cumsum(), marks), self.starts[:, None], ends)

    def times(self, factors: Vector) -> Shares:
        """Multiply the weights by these factors, and normalise each row's again."""
        weights = self.weights * factors
        totals = or_one(np.add.reduceat(weights, self.starts))
        return replace(self, weights=weights / totals[self.owners])

    def quantile(
        self,
        cdf: Callable[[Vector], Vector],
        version_quantiles: Vector,
        probability: float | Vector,
        whole: bool = False,
    ) -> Vector:
        """Return each row's quantile, which lies between the least and greatest of its versions'.

        `cdf` takes a value for each version. The root is found by false position on the scale of
        normal scores, where the mixture's distribution function is nearly straight. Every fourth
        step is a bisection, for a distribution that has jumps. A `whole` quantile is an integer.
        """
        low = np.minimum.reduceat(version_quantiles, self.starts)
        high = np.maximum.reduceat(version_quantiles, self.starts)
        narrow_enough = 1 if whole else _TOLERANCE * (high - low)
        target = ndtri(probability)

        def excess(y: Vector) -> Vector:
            return ndtri(np.clip(self.mean(cdf(y[self.owners])), 1e-300, 1 - 1e-16)) - target

        at_low, at_high = excess(low), np.abs(excess(high))
        high = np.where(at_low >= 0, low, high)  # as at a zero, which has a probability of its own
        for step in range(_MOST_STEPS):
            unsettled = high - low > narrow_enough
            if not unsettled.any():
                break
            share: float | Vector = 0.5
            if step % 4 != 3:
                share = np.clip(-at_low / or_one(at_high - at_low), 1e-9, 1 - 1e-9)
            middle = np.where(unsettled, low + share * (high - low), high)
            if whole:
                middle = np.where(unsettled, np.clip(np.rint(middle), low + 1, high - 1), high)
            at_middle = excess(middle)
            reached = (at_middle >= 0) | ~unsettled
            is_root = np.zeros_like(reached) if whole else np.abs(at_middle) < _TOLERANCE
            low = np.where(reached & ~is_root, low, middle)
            high = np.where(reached | is_root, middle, high)
            at_low = np.where(reached, at_low, at_middle)
            at_high = np.where(reached, at_middle, at_high)
        return np.where(np.isnan(at_low), np.nan, high)

    def interval(self, ends: tuple[Vector, Vector], level: float) -> tuple[Vector, Vector]:
        """Return each row's interval for a quantity, from that in each of its versions.

        Within a version, the quantity is taken to be the Gaussian that has those ends.
        """
        lower, upper = ends
        tail = (1 - level) / 2
        centre = (lower + upper) / 2
        sd = np.maximum((upper - lower) / (-2 * ndtri(tail)), 1e-9 * np.abs(centre) + 1e-300)

        def cdf(y: Vector) -> Vector:
            return ndtr((y - centre) / sd)

        return self.quantile(cdf, lower, tail), self.quantile(cdf, upper, 1 - tail)


@dataclass(frozen=True)
class MixedPredictive:
    """Each row's predictive distribution, as the mixture of those of its completed versions."""

    # The versions' distribution. It has `eta` or `survival_interval` only if its model does.
    versions: Any
    shares: Shares
    whole: bool = False  # whether the response is an integer
    last: Vector | None = None  # in a hazard model, by version: the time past which it is silent

    def _by_version(self, values: Any) -> Any:
        """Repeat each row's value for its versions. A scalar stays as it is."""
        return values[self.shares.owners] if np.ndim(values) else values

    @property
    def eta(self) -> Vector:
        return self.shares.mean(self.versions.eta)

    @cached_property
    def mean(self) -> Vector:
        """Return the mean, or the median in a hazard model, whose tail is unknown."""
        return self.shares.mean(self.versions.mean) if self.last is None else self.quantile(0.5)

    def std(self) -> Vector:
        between = (self.versions.mean - self._by_version(self.mean)) ** 2
        return np.sqrt(self.shares.mean(self.versions.std() ** 2 + between))

    def quantile(self, probability: float | Vector) -> Vector:
        """Return the quantiles, which are NaN where they would pass a hazard model's last time."""
        by_version = self.versions.quantile(self._by_version(probability))
        if self.last is None:
            return self.shares.quantile(self._cdf, by_version, probability, self.whole)
        times = self.shares.quantile(self._cdf, np.fmin(by_version, self.last), probability)
        return np.where(self.shares.mean(self._cdf(self.last)) >= probability, times, np.nan)

    def _cdf(self, y: Vector) -> Vector:
        return np.asarray(self.versions.cdf_and_sf(y)[0])

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        """Return the interval for the mean. An end past a hazard model's last time is NaN."""
        if self.last is None:
            return self.shares.interval(self.versions.mean_interval(level), level)
        lowers, uppers = np.fmin(self.versions.mean_interval(level), self.last)
        lower, upper = self.shares.interval((lowers, uppers), level)
        is_beyond = self.shares.mean((uppers >= self.last).astype(float)) > (1 - level) / 2
        last = self.last[self.shares.starts]
        return np.where(lower < last, lower, np.nan), np.where(is_beyond, np.nan, upper)

    def log_density(self, y: Vector) -> Vector:
        return self.shares.log_mean(self.versions.log_density(self._by_version(y)))

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        below, above = self.versions.cdf_and_sf(self._by_version(y))
        return self.shares.mean(below), self.shares.mean(above)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below, above = self.versions.partial_expectations(self._by_version(amount))
        return self.shares.mean(below), self.shares.mean(above)

    def lasted(self, since: Vector) -> MixedPredictive:
        """Condition on survival until these times, which is also evidence of what a row lacks."""
        times = self._by_version(since)
        survival = np.where(times > 0, self.versions.cdf_and_sf(times)[1], 1.0)
        return replace(
            self,
            versions=ConditionalSurvival(self.versions, times),
            shares=self.shares.times(survival),
        )

    def survival_interval(self, time: float, level: float) -> tuple[Vector, Vector]:
        return self.shares.interval(self.versions.survival_interval(time, level), level)

    def median_interval(self, level: float) -> tuple[Vector, Vector]:
        """Pool the versions' intervals on the log scale, on which they are about Gaussian."""
        lower, upper = np.log(self.versions.median_interval(level))
        lower, upper = np.exp(self.shares.interval((lower, upper), level))
        return lower, upper
