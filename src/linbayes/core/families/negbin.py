"""Counts with variance μ + μ²/θ. The dispersion is 1/θ."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betainc, betaln, expit

from linbayes.core.families.family import Parameter
from linbayes.core.families.poisson import Poisson, counts_at
from linbayes.core.families.scalar import Scalar
from linbayes.core.linalg.arrays import Array, capped_exp, or_one


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    spread = Parameter("theta", -1, orthogonal=True)

    def at(self, dispersion: Any, curvature: str = "observed") -> Any:
        limit = np.ndim(dispersion) == 0 and dispersion == 0
        return Poisson().at(1.0, curvature) if limit else super().at(dispersion, curvature)

    def loss(self, y: Array, eta: Array) -> Array:
        theta, mean = 1 / self.dispersion, capped_exp(eta)
        gap = np.minimum(eta, 300.0) - np.log(or_one(y))
        # log((μ + θ) / (y + θ)), from whichever side keeps its digits
        change = np.log1p(np.abs(mean - y) / (np.minimum(mean, y) + theta))
        return (y + theta) * np.copysign(change, mean - y) - y * gap

    def log_saturated(self, y: Array) -> Array:
        most = y.max(initial=0.0)
        shared = y.ndim == 1 and np.shape(self.dispersion)[-1:] in ((), (1,))
        if shared and 4 * (most + 1) < len(y) and (y == (counts := y.astype(np.intp))).all():
            return self.log_saturated(np.arange(most + 1)).take(counts, axis=-1)
        theta, some = 1 / self.dispersion, or_one(y)
        ways = -np.log(some) - betaln(some, theta)
        logs = ways - theta * np.log1p(some / theta) - some * np.log1p(theta / some)
        return np.where(y > 0, logs, 0.0)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean = capped_exp(eta)
        damping = 1 / (1 + self.dispersion * mean)
        return (mean - y) * damping, (1 + self.dispersion * y) * (mean * damping) * damping

    def third(self, y: Array, eta: Array) -> Array:
        damping = 1 / (1 + self.dispersion * capped_exp(eta))
        return self.derivatives(y, eta)[1] * (2 * damping - 1)

    def information(self, eta: Array) -> Array:
        mean = capped_exp(eta)
        return mean / (1 + self.dispersion * mean)

    def cdf(self, y: Array, eta: Array) -> Array:
        chance = expit(eta + np.log(self.dispersion))
        return 1 - betainc(np.maximum(y + 1, 1e-300), 1 / self.dispersion, chance)

    def survival(self, y: Array, eta: Array) -> Array:
        return betainc(y + 1, 1 / self.dispersion, expit(eta + np.log(self.dispersion)))

    def shortfall(self, amount: Array, eta: Array) -> Array:
        # Weighted by y, the law is that of one more than a count of the next θ.
        rest = expit(-eta - np.log(self.dispersion))
        weighted = betainc(1 / self.dispersion + 1, np.maximum(amount - 1, 1), rest)
        weighted = np.where(amount > 1, weighted, 0.0)
        return amount * self.cdf(amount - 1, eta) - capped_exp(eta) * weighted

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return mean + self.dispersion * mean_square

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        dispersion = np.maximum(self.dispersion, 1e-15)
        return counts_at(rng.gamma(1 / dispersion, dispersion * capped_exp(eta)), rng)

    def simulated_above_zero(self, eta: Array, rng: np.random.Generator) -> Array:
        theta, mean = 1 / np.maximum(self.dispersion, 1e-15), capped_exp(eta)
        chance = -np.expm1(-theta * np.log1p(mean / theta))
        used = theta * np.expm1(-np.log1p(-rng.random(eta.shape) * chance) / theta)
        rate = rng.gamma(theta + 1, 1 / (theta + used))  # given when the first event came
        return 1 + counts_at(rate * np.maximum(mean - used, 0.0), rng)

    def limit(self) -> tuple[Scalar, str]:
        return Poisson(), (
            "The counts show no overdispersion, so theta is infinite and this is the Poisson fit."
        )

    def dispersion_warning(self, excess: float, square: float, total: float) -> None:
        return None
