"""The predictive distribution of y, from that of a model of log(y + shift)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common.arrays import Vector, capped_exp, runs
from linbayes.core.families.jet import Values
from linbayes.core.integration.mixture import Mixture
from linbayes.core.predictive.gaussian import GaussianPredictive
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.predictive.residuals import ResidualDistribution

_AT_ONCE = 2**16  # residuals times rows, so that the arrays stay in the processor's cache


def _with_normal_tails(mixture: Mixture) -> Mixture:
    return Mixture(mixture.weights, mixture.offsets, mixture.squares, np.inf)


@dataclass(frozen=True)
class ExponentialPredictive:
    """The distribution of exp(L) - shift, where L has the predictive distribution `logs`.

    Quantiles and probabilities are exact. Expectations are those of a log-normal with the mean and
    sd of L, since the exponential of a t variable has no mean.
    """

    logs: Predictive
    shift: float
    n: float  # the number of rows that the noise was estimated from, or infinity if it is known
    plug_in: bool = False  # whether expectations leave out what a t's tails add to the variances

    @cached_property
    def _for_means(self) -> Predictive:
        """The distribution of L from which expectations are taken."""
        logs = self.logs
        if not (self.plug_in and isinstance(logs, GaussianPredictive)):
            return logs
        return GaussianPredictive(
            logs.mean, _with_normal_tails(logs.of_mean), _with_normal_tails(logs.of_new)
        )

    @cached_property
    def _log_sd(self) -> Vector:
        """The predictive sd of L."""
        return self._for_means.std()

    def _from_log(self, logs: Vector) -> Vector:
        return capped_exp(logs) - self.shift

    def _to_log(self, y: Vector) -> Vector:
        return np.log(np.maximum(y + self.shift, 1e-300))

    @property
    def mean(self) -> Vector:
        return self._from_log(self.logs.mean + self._log_sd**2 / 2)

    def std(self) -> Vector:
        return (self.mean + self.shift) * np.sqrt(np.expm1(np.minimum(self._log_sd**2, 300.0)))

    def interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self.logs.interval(level)
        return self._from_log(lower), self._from_log(upper)

    @property
    def noise(self) -> Vector:
        """The noise variance σ² of L, which is its predictive variance less that of its mean."""
        if (of_mean := getattr(self._for_means, "of_mean", None)) is not None:
            mean_sd = of_mean.std()  # with few groups, far more than its central interval shows
        else:
            mean_sd = np.diff(self.logs.mean_interval(2 * ndtr(1) - 1), axis=0)[0] / 2
        return np.maximum(self._log_sd**2 - mean_sd**2, 0.0)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        """Return the interval for the mean, exp(η + σ² / 2) - shift.

        The estimate of σ² / 2 has the standard error σ² / √(2 n). The squares of its half-width
        and of η's are added.
        """
        ends = np.array(self.logs.mean_interval(level))
        z, noise = ndtri((1 + level) / 2), self.noise
        down, up = np.hypot(ends - self.logs.mean, z * noise / np.sqrt(2 * self.n))
        centre = self.logs.mean + noise / 2
        return self._from_log(centre - down), self._from_log(centre + up)

    def log_density(self, y: Vector) -> Vector:
        log_y = self._to_log(y)
        return self.logs.log_density(log_y) - log_y

    def quantile(self, probability: Values) -> Vector:
        return self._from_log(self.logs.quantile(probability))

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        below, above = self.logs.cdf_and_sf(self._to_log(y))
        is_possible = y + self.shift > 0
        return np.where(is_possible, below, 0.0), np.where(is_possible, above, 1.0)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        z = (self._to_log(amount) - self.logs.mean) / self._log_sd
        shifted_mean = self.mean + self.shift
        below = (amount + self.shift) * ndtr(z) - shifted_mean * ndtr(z - self._log_sd)
        return below, below + self.mean - amount


@dataclass(frozen=True, kw_only=True)
class SmearedPredictive(ExponentialPredictive):
    """The same distribution, with expectations by Duan's smearing estimate.

    They average exp(σ ε) over the fit's own standardised residuals ε, in place of normal ones.
    Quantiles and probabilities are still the model's.
    """

    plug_in: bool = True
    residuals: ResidualDistribution
    level_change: float  # what smearing adds to the variance of the log of a mean

    @cached_property
    def _noise_sd(self) -> Vector:
        return np.sqrt(self.noise)

    @cached_property
    def _log_mean_variance(self) -> Vector:
        """The variance of `_log_mean` as an estimate."""
        return np.maximum(self._log_sd**2 - self._noise_sd**2 + self.level_change, 1e-20)

    @cached_property
    def _log_mean(self) -> Vector:
        """The estimate of log E(y + shift), which is η + log mean(exp(σ ε))."""
        return self.logs.mean + self.residuals.log_factor(self._noise_sd)

    @property
    def mean(self) -> Vector:
        return self._from_log(self._log_mean + self._log_mean_variance / 2)

    def std(self) -> Vector:
        # For independent factors, the ratios E X² / (E X)² multiply.
        noise_ratio = 1 + self.residuals.relative_variance(self._noise_sd)
        ratio = noise_ratio * capped_exp(self._log_mean_variance)
        return (self.mean + self.shift) * np.sqrt(ratio - 1)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        ends = np.array(self.logs.mean_interval(level))
        z = ndtri((1 + level) / 2)
        down, up = np.sqrt(np.maximum((ends - self.logs.mean) ** 2 + z**2 * self.level_change, 0.0))
        return self._from_log(self._log_mean - down), self._from_log(self._log_mean + up)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Average over the residuals. Given one, a row is log-normal, as its mean is uncertain."""
        residuals = self.residuals.values
        below = np.empty(len(amount))
        for rows in runs(np.arange(len(amount)), _AT_ONCE // len(residuals)):
            logs = self.logs.mean[rows] + np.outer(residuals, self._noise_sd[rows])
            sd = np.sqrt(self._log_mean_variance[rows])
            z = (self._to_log(amount[rows]) - logs) / sd
            means = capped_exp(logs + sd**2 / 2)
            given_residual = (amount[rows] + self.shift) * ndtr(z) - means * ndtr(z - sd)
            below[rows] = self.residuals.shares @ given_residual
        return below, np.maximum(below + self.mean - amount, 0.0)
