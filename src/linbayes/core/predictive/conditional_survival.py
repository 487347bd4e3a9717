"""Conditional survival: the predictive distribution of a time T, given that T > since."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.families.jet import Values
from linbayes.core.predictive.protocol import Lifetime, LifetimeWithMean

_LEAST_SURVIVAL = 1e-10  # below this P(T > since), the conditional answers have no digits left


def conditional_mean_and_sd(
    survival: Vector, first: Vector, second: Vector
) -> tuple[Vector, Vector]:
    """Return the mean and sd of T given T > s, from P(T > s), E[T; T > s] and E[T²; T > s]."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return first / survival, np.sqrt(np.maximum(second * survival - first**2, 0.0)) / survival


@dataclass(frozen=True)
class ConditionalSurvival:
    """The distribution of T for rows that are known to have had no event until `since`.

    T is still counted from time 0, so it is not the time that remains.
    """

    unconditional: Lifetime
    since: Vector

    @cached_property
    def _survival(self) -> Vector:
        """P(T > since), or NaN where that is too small to divide by."""
        survival = np.where(self.since > 0, self.unconditional.cdf_and_sf(self.since)[1], 1.0)
        return np.where(survival > _LEAST_SURVIVAL, survival, np.nan)

    @cached_property
    def _typical(self) -> tuple[Vector, Vector]:
        return self.unconditional.typical(self.since)

    @property
    def mean(self) -> Vector:
        return self._typical[0]

    def std(self) -> Vector:
        return self._typical[1]

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.unconditional.typical_interval(self.since, level)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, probability: Values) -> Vector:
        quantiles = self.unconditional.quantile(1 - (1 - probability) * self._survival)
        return np.maximum(quantiles, self.since)

    def log_density(self, y: Vector) -> Vector:
        log_densities = self.unconditional.log_density(y) - np.log(self._survival)
        return np.where(y > self.since, log_densities, -np.inf)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        survival_to_y = self.unconditional.cdf_and_sf(np.maximum(y, self.since))[1]
        above = np.minimum(survival_to_y / self._survival, 1.0)
        return 1 - above, above

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Return the mean distances below and above an amount, which must be past `since`."""
        below, above = self.unconditional.partial_expectations(amount)
        below_since = self.unconditional.partial_expectations(self.since)[0]
        # This is E[amount - T; T ≤ since], the part that the condition rules out.
        excluded = below_since + (amount - self.since) * (1 - self._survival)
        return np.maximum(below - excluded, 0.0) / self._survival, above / self._survival

    def survival_interval(self, time: float, level: float) -> tuple[Vector, Vector]:
        """Return the credible or confidence interval for P(T > time | T > since)."""
        return self.unconditional.survival_interval(time, self.since, level)

    def median_interval(self, level: float) -> tuple[Vector, Vector]:
        return cast(LifetimeWithMean, self.unconditional).median_interval(self.since, level)
