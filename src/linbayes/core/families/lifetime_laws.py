"""Predictive distributions of a time that answer as another does, except in one respect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.families.family import Lifetime, Responses
from linbayes.core.families.jet import Values
from linbayes.core.linalg.arrays import Vector
from linbayes.core.summaries.bounds import are_bounds
from linbayes.core.summaries.clock import Clock

_NARROW = 0.01  # the level of an interval whose two ends are as good as the median


@dataclass(frozen=True)
class _Forwarding:
    """A distribution that passes every question on to another."""

    law: Any  # a `Lifetime`, or a drawn distribution of totals that has only some of its methods

    @property
    def eta(self) -> Vector | None:
        return getattr(self.law, "eta", None)

    @property
    def mean(self) -> Vector:
        return self.law.mean

    def std(self) -> Vector:
        return self.law.std()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.law.interval(level)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.law.mean_interval(level)

    def log_density(self, y: Responses) -> Vector:
        return self.law.log_density(y)

    def quantile(self, probability: Values) -> Vector:
        return self.law.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self.law.cdf_and_sf(y)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        return self.law.partial_expectations(amount)

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        return self.law.survival_interval(time, since, level)

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        return self.law.typical(since)

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        return self.law.typical_interval(since, level)


@dataclass(frozen=True)
class InPeriods(_Forwarding):
    """An event that was recorded by period has its probability over the period's length."""

    clock: Clock

    def log_density(self, y: Responses) -> Vector:
        if not are_bounds(y):
            return self.law.log_density(y)
        spans, log_lengths = self.clock.within_periods(y)
        return self.law.log_density(spans) - log_lengths


@dataclass(frozen=True)
class MedianOfMean(_Forwarding):
    """The posterior median of the mean time stands for its posterior mean.

    With few events, σ and η have long tails, and the mean of exp(η) Γ(1 + σ) over them is infinite.
    So are a new time's sd and its expected excess over any amount, which are left undefined.
    """

    @property
    def mean(self) -> Vector:
        return np.mean(self.law.mean_interval(_NARROW), axis=0)

    def std(self) -> Vector:
        return np.full(len(self.law.mean), np.nan)

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        return np.mean(self.law.typical_interval(since, _NARROW), axis=0), self.std()

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        return self.law.partial_expectations(amount)[0], self.std()


@dataclass(frozen=True)
class MeanAtEstimates(_Forwarding):
    """A classical prediction that is averaged over its sds, with the mean at their estimates."""

    estimated: Lifetime

    @property
    def eta(self) -> Vector | None:
        return getattr(self.estimated, "eta", None)

    @property
    def mean(self) -> Vector:
        return self.estimated.mean

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        return self.estimated.typical(since)[0], self.law.typical(since)[1]
