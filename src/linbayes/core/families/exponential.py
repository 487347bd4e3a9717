"""The predictive distribution of y, from that of log(y + shift)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.core.families.family import Law
from linbayes.core.families.gaussian import GaussianLaw
from linbayes.core.families.jet import Values
from linbayes.core.families.residual_law import ResidualLaw
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Vector, capped_exp, runs


@dataclass(frozen=True)
class ExponentialLaw:
    """The distribution of exp(L) - shift, where L has the predictive distribution `logs`.

    Quantiles and probabilities are exact. Means are those of a log-normal of the same log sd, since
    the exponential of a t variable has no mean, because of tails that no row supports.
    """

    logs: Law
    shift: float
    n: float  # of the rows that the noise was learned from
    plug_in: bool = False  # whether means leave out what a t's tails add to the variances

    @cached_property
    def _for_means(self) -> Law:
        """The distribution of the logs from which means are taken."""
        if not (self.plug_in and isinstance(self.logs, GaussianLaw)):
            return self.logs
        mixtures = self.logs.of_mean, self.logs.of_new
        return GaussianLaw(
            self.logs.mean, *(Mixture(m.weights, m.offsets, m.squares, np.inf) for m in mixtures)
        )

    @cached_property
    def _sd(self) -> Vector:
        return self._for_means.std()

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
        if (of_mean := getattr(self._for_means, "of_mean", None)) is not None:
            mean_sd = of_mean.std()  # with few groups, far more than its central interval shows
        else:
            mean_sd = np.diff(self.logs.mean_interval(2 * ndtr(1) - 1), axis=0)[0] / 2
        return np.maximum(self._sd**2 - mean_sd**2, 0.0)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        """Return the interval for the mean, whose log is η plus half the noise variance."""
        ends, z = np.array(self.logs.mean_interval(level)), ndtri((1 + level) / 2)
        noise = self.noise
        half_widths = np.hypot(ends - self.logs.mean, z * noise / np.sqrt(2 * self.n))
        centre = self.logs.mean + noise / 2
        return self._back(centre - half_widths[0]), self._back(centre + half_widths[1])

    def log_density(self, y: Vector) -> Vector:
        return self.logs.log_density(self._log(y)) - self._log(y)

    def quantile(self, probability: Values) -> Vector:
        return self._back(self.logs.quantile(probability))

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        (below, above), possible = self.logs.cdf_and_sf(self._log(y)), y + self.shift > 0
        return np.where(possible, below, 0.0), np.where(possible, above, 1.0)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        z, mean = (self._log(amount) - self.logs.mean) / self._sd, self.mean + self.shift
        below = (amount + self.shift) * ndtr(z) - mean * ndtr(z - self._sd)
        return below, below + self.mean - amount


@dataclass(frozen=True, kw_only=True)
class SmearedLaw(ExponentialLaw):
    """A distribution whose means are Duan's smearing estimates. Its quantiles are the model's."""

    plug_in: bool = True
    residuals: ResidualLaw
    level_change: float  # what smearing adds to the variance of the log of a mean

    @cached_property
    def _noise_sd(self) -> Vector:
        return np.sqrt(self.noise)

    @cached_property
    def _log_mean_variance(self) -> Vector:
        """The variance of the log of each row's mean."""
        return np.maximum(self._sd**2 - self._noise_sd**2 + self.level_change, 1e-20)

    @cached_property
    def _log_mean(self) -> Vector:
        return self.logs.mean + self.residuals.log_factor(self._noise_sd)

    @property
    def mean(self) -> Vector:
        return self._back(self._log_mean + self._log_mean_variance / 2)

    def std(self) -> Vector:
        square = (1 + self.residuals.relative_variance(self._noise_sd)) * capped_exp(
            self._log_mean_variance
        )
        return (self.mean + self.shift) * np.sqrt(square - 1)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        ends, z = np.array(self.logs.mean_interval(level)), ndtri((1 + level) / 2)
        half_widths = np.sqrt(
            np.maximum((ends - self.logs.mean) ** 2 + z**2 * self.level_change, 0.0)
        )
        return self._back(self._log_mean - half_widths[0]), self._back(
            self._log_mean + half_widths[1]
        )

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Average over the residuals. Given one, a row is log-normal, as its mean is uncertain."""
        values, below = self.residuals.values, np.empty(len(amount))
        for rows in runs(np.arange(len(amount)), 2**16 // len(values)):
            logs = self.logs.mean[rows] + np.outer(values, self._noise_sd[rows])
            sd = np.sqrt(self._log_mean_variance[rows])
            z, means = (self._log(amount[rows]) - logs) / sd, capped_exp(logs + sd**2 / 2)
            given_residual = (amount[rows] + self.shift) * ndtr(z) - means * ndtr(z - sd)
            below[rows] = self.residuals.shares @ given_residual
        return below, np.maximum(below + self.mean - amount, 0.0)
