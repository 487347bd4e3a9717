"""Laws of a time that answer as another law does, except in one respect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.families.family import Lifetime
from linbayes.core.linalg.arrays import Vector
from linbayes.core.summaries.bounds import are_bounds
from linbayes.core.summaries.clock import Clock

_NARROW = 0.01  # the level of an interval whose two ends are as good as the median


@dataclass(frozen=True)
class _Like:
    """A law that passes every question on to another."""

    law: Any

    @property
    def eta(self) -> Any:
        return self.law.eta

    @property
    def mean(self) -> Any:
        return self.law.mean

    def std(self) -> Any:
        return self.law.std()

    def interval(self, level: float) -> Any:
        return self.law.interval(level)

    def mean_interval(self, level: float) -> Any:
        return self.law.mean_interval(level)

    def log_density(self, y: Any) -> Any:
        return self.law.log_density(y)

    def quantile(self, probability: Any) -> Any:
        return self.law.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> Any:
        return self.law.cdf_and_sf(y)

    def partial_expectations(self, amount: Vector) -> Any:
        return self.law.partial_expectations(amount)

    def survival_interval(self, time: float, since: Vector, level: float) -> Any:
        return self.law.survival_interval(time, since, level)

    def typical(self, since: Vector) -> Any:
        return self.law.typical(since)

    def typical_interval(self, since: Vector, level: float) -> Any:
        return self.law.typical_interval(since, level)


@dataclass(frozen=True)
class InPeriods(_Like):
    """An event that was recorded by period has its probability over the period's length."""

    clock: Clock

    def log_density(self, y: Any) -> Any:
        if not are_bounds(y):
            return self.law.log_density(y)
        spans, log_lengths = self.clock.within_periods(y)
        return self.law.log_density(spans) - log_lengths


@dataclass(frozen=True)
class MedianOfMean(_Like):
    """The posterior median of the mean time stands for its posterior mean.

    With few events, σ and η have long tails, and the mean of exp(η) Γ(1 + σ) over them is infinite.
    So are a new time's sd and its expected excess over any amount, which are left undefined.
    """

    @property
    def mean(self) -> Any:
        return np.mean(self.law.mean_interval(_NARROW), axis=0)

    def std(self) -> Any:
        return np.full(len(self.law.mean), np.nan)

    def typical(self, since: Vector) -> Any:
        return np.mean(self.law.typical_interval(since, _NARROW), axis=0), self.std()

    def partial_expectations(self, amount: Vector) -> Any:
        return self.law.partial_expectations(amount)[0], self.std()


@dataclass(frozen=True)
class MeanAtEstimates(_Like):
    """A classical fit's law is averaged over its scales, and its mean stays at their estimates."""

    estimated: Lifetime

    @property
    def eta(self) -> Any:
        return getattr(self.estimated, "eta", None)

    @property
    def mean(self) -> Any:
        return self.estimated.mean

    def typical(self, since: Vector) -> Any:
        return self.estimated.typical(since)[0], self.law.typical(since)[1]
