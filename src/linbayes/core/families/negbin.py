"""Counts with variance μ + μ²/θ. The dispersion is 1/θ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betainc, betaln, expit

from linbayes.core.families.poisson import Poisson
from linbayes.core.families.scalar import Scalar
from linbayes.core.linalg.arrays import Array, capped_exp, or_one


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    dispersion_name = "theta"

    def at(self, dispersion: Any, curvature: str = "observed") -> Any:
        limit = np.ndim(dispersion) == 0 and dispersion == 0
        return Poisson().at(1.0, curvature) if limit else super().at(dispersion, curvature)

    def loss(self, y: Array, score: Array) -> Array:
        theta, mean = 1 / self.dispersion, capped_exp(score)
        gap = np.minimum(score, 300.0) - np.log(or_one(y))
        # log((μ + θ) / (y + θ)), from whichever side keeps its digits
        change = np.log1p(np.abs(mean - y) / (np.minimum(mean, y) + theta))
        return (y + theta) * np.copysign(change, mean - y) - y * gap

    def log_peak(self, y: Array) -> Array:
        theta, some = 1 / self.dispersion, or_one(y)
        ways = -np.log(some) - betaln(some, theta)
        return (y > 0) * (ways - theta * np.log1p(some / theta) - some * np.log1p(theta / some))

    def derivatives(self, y: Array, score: Array) -> tuple[Array, Array]:
        mean = capped_exp(score)
        damping = 1 / (1 + self.dispersion * mean)
        return (mean - y) * damping, (1 + self.dispersion * y) * (mean * damping) * damping

    def third(self, y: Array, score: Array) -> Array:
        damping = 1 / (1 + self.dispersion * capped_exp(score))
        return self.derivatives(y, score)[1] * (2 * damping - 1)

    def information(self, score: Array) -> Array:
        mean = capped_exp(score)
        return mean / (1 + self.dispersion * mean)

    def cdf(self, y: Array, score: Array) -> Array:
        chance = expit(score + np.log(self.dispersion))
        return 1 - betainc(np.maximum(y + 1, 1e-300), 1 / self.dispersion, chance)

    def survival(self, y: Array, score: Array) -> Array:
        return betainc(y + 1, 1 / self.dispersion, expit(score + np.log(self.dispersion)))

    def shortfall(self, amount: Array, score: Array) -> Array:
        # Weighted by y, the law is that of one more than a count of the next θ.
        rest = expit(-score - np.log(self.dispersion))
        weighted = (amount > 1) * betainc(1 / self.dispersion + 1, np.maximum(amount - 1, 1), rest)
        return amount * self.cdf(amount - 1, score) - capped_exp(score) * weighted

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return mean + self.dispersion * mean_square

    def limit(self) -> tuple[Scalar, str]:
        return Poisson(), (
            "The counts show no overdispersion, so theta is infinite and this is the Poisson fit."
        )

    def doubt(self, excess: float, square: float, total: float) -> None:
        return None
