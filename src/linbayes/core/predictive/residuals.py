"""The distribution of a fit's standardised residuals, which smears a mean (Duan, 1983)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Vector, log_sum_exp
from linbayes.core.families.jet import Values
from linbayes.core.linalg.stacks import by_level

_BINS_IN_AN_SD = 32
_FARTHEST = 60.0  # sds, beyond which residuals share the outermost bins
_N_BINS = int(2 * _FARTHEST * _BINS_IN_AN_SD) + 1
TABULATED_SDS = np.linspace(0.0, 4.0, 801) ** 2  # of the noise, at which its factor is tabulated
# Critical z scores, which Gaussian residuals pass about one time in 300 each, from 50 rows up.
_CRITICAL = 2.9
_CRITICAL_KURTOSIS = 5.0  # higher, since the sample kurtosis has a long upper tail


@dataclass(frozen=True)
class ResidualDistribution:
    """A histogram of residuals, of which only the occupied bins are kept."""

    values: Vector  # the mean of the residuals in each bin
    weights: Vector  # their total weight

    @staticmethod
    def of(residuals: Vector, weights: Vector) -> ResidualDistribution:
        """Bin weighted residuals that are in units of their sd."""
        bins = np.rint((np.clip(residuals, -_FARTHEST, _FARTHEST) + _FARTHEST) * _BINS_IN_AN_SD)
        summands = np.array([weights, weights * residuals])
        totals, sums = by_level(bins.astype(np.intp), _N_BINS, summands)
        return ResidualDistribution(sums[totals > 0] / totals[totals > 0], totals[totals > 0])

    def merge(self, other: ResidualDistribution) -> ResidualDistribution:
        """Return the histogram of both sets of residuals."""
        return ResidualDistribution.of(
            np.append(self.values, other.values), np.append(self.weights, other.weights)
        )

    @cached_property
    def shares(self) -> Vector:
        """The probability of each bin."""
        return self.weights / self.weights.sum()

    def moment(self, power: int) -> float:
        """Return the mean of this power of the residuals."""
        return float(self.shares @ self.values**power)

    def centred(self) -> ResidualDistribution:
        """Shift the residuals to a mean of 0."""
        return ResidualDistribution(self.values - self.moment(1), self.weights)

    def scaled(self) -> ResidualDistribution:
        """Rescale to a mean square of 1, which gives back what fitting took from residuals."""
        return ResidualDistribution(self.values / (math.sqrt(self.moment(2)) or 1.0), self.weights)

    def denies_gaussian(self, n: float) -> bool:
        """Say whether the mean, skewness or kurtosis of n independent residuals is not normal.

        Each is divided by its large-sample standard error: √(1 / n), √(6 / n) and √(24 / n).
        """
        shape = self.centred().scaled()
        mean = self.scaled().moment(1) * math.sqrt(n)
        skewness = shape.moment(3) * math.sqrt(n / 6)
        kurtosis = (shape.moment(4) - 3) * math.sqrt(n / 24)
        return max(abs(mean), abs(skewness), -kurtosis) > _CRITICAL or kurtosis > _CRITICAL_KURTOSIS

    @cached_property
    def _log_factors(self) -> Vector:
        """The table that `log_factor` interpolates, with an entry for each of `TABULATED_SDS`."""
        return log_sum_exp(np.outer(TABULATED_SDS, self.values) + np.log(self.shares))

    def log_factor(self, sd: Values) -> Array:
        """Return the log of the mean of exp(sd × residual), which is sd² / 2 for Gaussian ones."""
        return np.asarray(np.interp(sd, TABULATED_SDS, self._log_factors))

    def relative_variance(self, sd: Values) -> Array:
        """Return the variance of exp(sd × residual), over the square of its mean."""
        logs = self.log_factor(2 * sd) - 2 * self.log_factor(sd)
        return np.expm1(np.clip(logs, 0.0, 300.0))

    def drawn(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draw residuals from the histogram."""
        return self.values[np.searchsorted(self.shares.cumsum()[:-1], rng.random(shape))]
