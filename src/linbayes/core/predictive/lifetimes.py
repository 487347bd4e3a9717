"""Predictive distributions of a time that answer as another does, except in one respect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.families.family import Responses
from linbayes.core.families.jet import Values
from linbayes.core.predictive.protocol import Lifetime, LifetimeWithMean, Predictive
from linbayes.core.summaries.bounds import are_bounds
from linbayes.core.summaries.clock import Clock

_NARROW = 0.01  # the level of an interval whose two ends are as good as the median


@dataclass(frozen=True)
class _Forwarding:
    """A distribution that passes every question on to an `inner` one."""

    inner: Predictive

    @property
    def _lifetime(self) -> Lifetime:
        """The inner distribution. That of a total is no `Lifetime`, and is never asked to be."""
        return cast(Lifetime, self.inner)

    @property
    def eta(self) -> Vector | None:
        """The linear predictor, if the inner distribution has one. It ranks the rows by risk."""
        return getattr(self.inner, "eta", None)

    @property
    def mean(self) -> Vector:
        return self.inner.mean

    def std(self) -> Vector:
        return self.inner.std()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.inner.interval(level)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.inner.mean_interval(level)

    def log_density(self, y: Responses) -> Vector:
        return self.inner.log_density(y)

    def quantile(self, probability: Values) -> Vector:
        return self.inner.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self.inner.cdf_and_sf(y)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        return self.inner.partial_expectations(amount)

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        return self._lifetime.survival_interval(time, since, level)

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        return self._lifetime.typical(since)

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        return self._lifetime.typical_interval(since, level)

    def median_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        return cast(LifetimeWithMean, self.inner).median_interval(since, level)


@dataclass(frozen=True)
class InPeriods(_Forwarding):
    """The distribution of a time that is recorded only by the period in which it falls.

    An event's density is the probability of its period, divided by the period's length.
    """

    clock: Clock

    def log_density(self, y: Responses) -> Vector:
        if not are_bounds(y):
            return self.inner.log_density(y)
        spans, log_lengths = self.clock.within_periods(y)
        return self.inner.log_density(spans) - log_lengths


@dataclass(frozen=True)
class MedianOfMean(_Forwarding):
    """A distribution whose point prediction is the posterior median of the mean time.

    With few events, σ and η have long tails, and the mean of exp(η) Γ(1 + σ) over them is infinite.
    So are a new time's sd and its expected excess over any amount, which are left undefined.
    """

    @property
    def mean(self) -> Vector:
        return np.mean(self.inner.mean_interval(_NARROW), axis=0)

    def std(self) -> Vector:
        return np.full(len(self.inner.mean), np.nan)

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        return np.mean(self._lifetime.typical_interval(since, _NARROW), axis=0), self.std()

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        return self.inner.partial_expectations(amount)[0], self.std()


@dataclass(frozen=True)
class MeanByCurve(_Forwarding):
    """A prediction that pools a posterior's monotone curves, except for its mean."""

    unpooled: Predictive

    @property
    def mean(self) -> Vector:
        return self.unpooled.mean

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.unpooled.mean_interval(level)


@dataclass(frozen=True)
class MeanAtEstimates(_Forwarding):
    """A classical prediction that is averaged over the hyperparameters, except for its mean."""

    estimated: Predictive  # the prediction with the hyperparameters at their estimates

    @property
    def eta(self) -> Vector | None:
        return getattr(self.estimated, "eta", None)

    @property
    def mean(self) -> Vector:
        return self.estimated.mean

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        return cast(Lifetime, self.estimated).typical(since)[0], self._lifetime.typical(since)[1]
