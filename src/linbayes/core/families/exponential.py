"""The law of y, from that of log(y + shift)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.core.families.family import Law
from linbayes.core.linalg.arrays import Vector, capped_exp


@dataclass(frozen=True)
class ExponentialLaw:
    """Quantiles and probabilities are exact. Means are those of a log-normal of the same log sd.

    The exponential of a t law has no mean, because of tails that no row supports.
    """

    logs: Law
    shift: float
    n: float  # of the rows that the noise was learned from

    @cached_property
    def _sd(self) -> Vector:
        return self.logs.std()

    def _back(self, logs: Vector) -> Vector:
        return capped_exp(logs) - self.shift

    def _log(self, y: Vector) -> Vector:
        return np.log(np.maximum(y + self.shift, 1e-300))

    @property
    def mean(self) -> Vector:
        return self._back(self.logs.mean + self._sd**2 / 2)

    def std(self) -> Vector:
        return (self.mean + self.shift) * np.sqrt(np.expm1(np.minimum(self._sd**2, 300.0)))

    def interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self.logs.interval(level)
        return self._back(lower), self._back(upper)

    @property
    def noise(self) -> Vector:
        """The variance of a log about its own mean."""
        if (of_mean := getattr(self.logs, "of_mean", None)) is not None:
            mean_sd = of_mean.std()  # with few groups, far more than its central interval shows
        else:
            mean_sd = np.diff(self.logs.mean_interval(2 * ndtr(1) - 1), axis=0)[0] / 2
        return np.maximum(self._sd**2 - mean_sd**2, 0.0)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        """The log of the mean is the mean of the log plus half the noise variance."""
        ends, z = np.array(self.logs.mean_interval(level)), ndtri((1 + level) / 2)
        noise = self.noise
        reach = np.hypot(ends - self.logs.mean, z * noise / np.sqrt(2 * self.n))
        centre = self.logs.mean + noise / 2
        return self._back(centre - reach[0]), self._back(centre + reach[1])

    def log_density(self, y: Vector) -> Vector:
        return self.logs.log_density(self._log(y)) - self._log(y)

    def quantile(self, probability: Any) -> Vector:
        return self._back(self.logs.quantile(probability))

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        (below, above), possible = self.logs.cdf_and_sf(self._log(y)), y + self.shift > 0
        return np.where(possible, below, 0.0), np.where(possible, above, 1.0)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        z, mean = (self._log(amount) - self.logs.mean) / self._sd, self.mean + self.shift
        below = (amount + self.shift) * ndtr(z) - mean * ndtr(z - self._sd)
        return below, below + self.mean - amount
