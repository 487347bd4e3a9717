"""Shares: Beta(μφ, (1 - μ)φ), with η the log odds of the mean μ. The dispersion is 1/φ."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, betaln, digamma, expit, zeta

from linbayes.core.families.family import Parameter
from linbayes.core.families.links import LOGIT
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT
from linbayes.core.families.response import Response
from linbayes.core.families.scalar import Scalar
from linbayes.core.linalg.arrays import Array


@dataclass(frozen=True)
class Beta(Scalar):
    link = LOGIT
    response = Response(
        "share",
        low=0.0,
        high=1.0,
        requirement="beta needs shares from 0 to 1. Divide a percentage by 100.",
        closed=True,
    )
    spread = Parameter("precision", -1)
    log_concave = False

    def constants(self, has_low: bool, has_high: bool) -> tuple[str, ...]:
        return (LOWER_CUT,) * has_low + (UPPER_CUT,) * has_high

    def _shapes(self, eta: Array) -> tuple[Array, Array]:
        eta = np.clip(eta, -100.0, 100.0)
        return expit(eta) / self.dispersion, expit(-eta) / self.dispersion

    def _log_peak(self) -> Array:
        """The greatest density that the log odds of a share can have."""
        half = 0.5 / self.dispersion
        return -2 * half * math.log(2) - betaln(half, half)

    def loss(self, y: Array, eta: Array) -> Array:
        (a, b), y = self._shapes(eta), np.clip(y, 1e-300, 1 - 1e-16)
        return self._log_peak() + betaln(a, b) - a * np.log(y) - b * np.log1p(-y)

    def log_saturated(self, y: Array) -> Array:
        """An end has no chance, in a model that was fitted to none."""
        inside = (y > 0) & (y < 1)
        y = np.where(inside, y, 0.5)
        return np.where(inside, self._log_peak() - np.log(y) - np.log1p(-y), -np.inf)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        a, b = self._shapes(eta)
        slope = a * b * self.dispersion * (digamma(a) - digamma(b) - self.link(y))
        return slope, self.information(eta) + slope * (b - a) * self.dispersion

    def information(self, eta: Array) -> Array:
        a, b = self._shapes(eta)
        return (a * b * self.dispersion) ** 2 * (zeta(2, a) + zeta(2, b))

    def link_variance(self, eta: Array) -> Array:
        return 1 / self.information(eta)

    def cdf(self, y: Array, eta: Array) -> Array:
        return betainc(*self._shapes(eta), np.clip(y, 0.0, 1.0))

    def survival(self, y: Array, eta: Array) -> Array:
        return self.cdf(1 - y, -eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        a, b = self._shapes(eta)
        weighted = betainc(a + 1, b, np.clip(amount, 0.0, 1.0))
        return amount * self.cdf(amount, eta) - expit(eta) * weighted

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return rng.beta(*self._shapes(eta))

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return (mean - mean_square) * self.dispersion / (1 + self.dispersion)
