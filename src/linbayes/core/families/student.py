"""Numbers with outliers: Student t noise about the score. The dispersion is σ²."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.families.scalar import Scalar
from linbayes.core.integration.mixture import t_cdf, t_log_density, t_shortfall, t_variance
from linbayes.core.linalg.arrays import Array


@dataclass(frozen=True)
class StudentT(Scalar):
    df: float = 4.0

    log_concave = False
    dispersion_name = "sigma"

    def _parts(self, y: Array, score: Array) -> tuple[Array, Array, Array]:
        """The error, its weight in the scale mixture, and its share of the denominator."""
        error = score - y
        total = self.df * self.dispersion + error**2
        return error, (self.df + 1) / total, error**2 / total

    def loss(self, y: Array, score: Array) -> Array:
        return (self.df + 1) / 2 * np.log1p((y - score) ** 2 / (self.df * self.dispersion))

    def log_peak(self, y: Array) -> Array:
        return t_log_density(0 * y, self.df) - np.log(self.dispersion) / 2

    def derivatives(self, y: Array, score: Array) -> tuple[Array, Array]:
        error, weight, share = self._parts(y, score)
        return weight * error, weight * (1 - 2 * share)

    def steady(self, y: Array, score: Array) -> tuple[Array, Array]:
        error, weight, _ = self._parts(y, score)
        return weight * error, weight

    def third(self, y: Array, score: Array) -> Array:
        error, weight, share = self._parts(y, score)
        return 2 * weight**2 * error * (4 * share - 3) / (self.df + 1)

    def information(self, score: Array) -> Array:
        return np.ones_like(score) * (self.df + 1) / ((self.df + 3) * self.dispersion)

    def link_variance(self, scores: Array) -> Any:
        return self.dispersion * (t_variance(self.df) if self.df > 2 else 1.0)

    def cdf(self, y: Array, score: Array) -> Array:
        return t_cdf((y - score) / np.sqrt(self.dispersion), self.df)

    def survival(self, y: Array, score: Array) -> Array:
        return self.cdf(score, y)

    def shortfall(self, amount: Array, score: Array) -> Array:
        sigma = np.sqrt(self.dispersion)
        return sigma * t_shortfall((amount - score) / sigma, self.df)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return np.ones_like(mean) * self.dispersion * t_variance(self.df)
