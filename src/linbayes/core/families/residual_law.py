"""The distribution of a fit's standardised residuals, which smears a mean (Duan, 1983)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.families.jet import Values
from linbayes.core.linalg.arrays import Array, Vector, log_sum_exp
from linbayes.core.linalg.stacks import by_level

_BINS_IN_AN_SD, _FARTHEST = 32, 60.0
_N_BINS = int(2 * _FARTHEST * _BINS_IN_AN_SD) + 1
_SDS = np.linspace(0.0, 4.0, 801) ** 2  # of the noise, at which its factor is tabulated
# Scores that Gaussian residuals pass about one time in 300 each, from 50 rows up. The sample
# kurtosis has a long upper tail.
_CLEAR, _CLEARLY_PEAKED = 2.9, 5.0


@dataclass(frozen=True)
class ResidualLaw:
    """A histogram of residuals, with each bin's weight and the mean of the residuals in it."""

    values: Vector
    weights: Vector

    @staticmethod
    def of(residuals: Vector, weights: Vector) -> ResidualLaw:
        """Bin weighted residuals that are in units of their sd."""
        bins = np.rint((np.clip(residuals, -_FARTHEST, _FARTHEST) + _FARTHEST) * _BINS_IN_AN_SD)
        summands = np.array([weights, weights * residuals])
        totals, sums = by_level(bins.astype(np.intp), _N_BINS, summands)
        return ResidualLaw(sums[totals > 0] / totals[totals > 0], totals[totals > 0])

    def merge(self, other: ResidualLaw) -> ResidualLaw:
        return ResidualLaw.of(
            np.append(self.values, other.values), np.append(self.weights, other.weights)
        )

    @cached_property
    def shares(self) -> Vector:
        return self.weights / self.weights.sum()

    def moment(self, power: int) -> float:
        return float(self.shares @ self.values**power)

    def centred(self) -> ResidualLaw:
        return ResidualLaw(self.values - self.moment(1), self.weights)

    def scaled(self) -> ResidualLaw:
        """Rescale to a mean square of 1, which gives back what fitting took from residuals."""
        return ResidualLaw(self.values / (math.sqrt(self.moment(2)) or 1.0), self.weights)

    def denies_gaussian(self, n: float) -> bool:
        """Test the mean, the skewness and the kurtosis of this many independent residuals."""
        shape = self.centred().scaled()
        mean, skewness = self.scaled().moment(1) * math.sqrt(n), shape.moment(3) * math.sqrt(n / 6)
        kurtosis = (shape.moment(4) - 3) * math.sqrt(n / 24)
        return max(abs(mean), abs(skewness), -kurtosis) > _CLEAR or kurtosis > _CLEARLY_PEAKED

    @cached_property
    def _log_factors(self) -> Vector:
        return log_sum_exp(np.outer(_SDS, self.values) + np.log(self.shares))

    def log_factor(self, sd: Values) -> Array:
        """Return the log of the mean of exp(sd × residual), which is sd² / 2 for Gaussian ones."""
        return np.asarray(np.interp(sd, _SDS, self._log_factors))

    def relative_variance(self, sd: Values) -> Array:
        """Return the variance of exp(sd × residual), over the square of its mean."""
        logs = self.log_factor(2 * sd) - 2 * self.log_factor(sd)
        return np.expm1(np.clip(logs, 0.0, 300.0))

    def drawn(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return self.values[np.searchsorted(self.shares.cumsum()[:-1], rng.random(shape))]
