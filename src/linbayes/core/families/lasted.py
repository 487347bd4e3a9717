"""Conditional survival: the predictive distribution of a time T, given that T > since."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.families.family import Lifetime
from linbayes.core.families.jet import Values
from linbayes.core.linalg.arrays import Vector

_LEAST = 1e-10  # a chance of having lasted, below which what follows has no digits left


@dataclass(frozen=True)
class Lasted:
    """A `whole` lifetime's distribution, for rows that are known to have lasted until `since`."""

    whole: Lifetime
    since: Vector

    @cached_property
    def _alive(self) -> Vector:
        """P(T > since), or NaN where that is too small to divide by."""
        alive = np.where(self.since > 0, self.whole.cdf_and_sf(self.since)[1], 1.0)
        return np.where(alive > _LEAST, alive, np.nan)

    @cached_property
    def _typical(self) -> tuple[Vector, Vector]:
        return self.whole.typical(self.since)

    @property
    def mean(self) -> Vector:
        return self._typical[0]

    def std(self) -> Vector:
        return self._typical[1]

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.whole.typical_interval(self.since, level)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, probability: Values) -> Vector:
        return np.maximum(self.whole.quantile(1 - (1 - probability) * self._alive), self.since)

    def log_density(self, y: Vector) -> Vector:
        return np.where(y > self.since, self.whole.log_density(y) - np.log(self._alive), -np.inf)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        above = np.minimum(self.whole.cdf_and_sf(np.maximum(y, self.since))[1] / self._alive, 1.0)
        return 1 - above, above

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Return the mean distances below and above an amount, which must be past `since`."""
        below, above = self.whole.partial_expectations(amount)
        before = self.whole.partial_expectations(self.since)[0] + (amount - self.since) * (
            1 - self._alive
        )
        return np.maximum(below - before, 0.0) / self._alive, above / self._alive

    def survival_interval(self, time: float, level: float) -> tuple[Vector, Vector]:
        return self.whole.survival_interval(time, self.since, level)
