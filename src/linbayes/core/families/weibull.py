"""Weibull times: ε is the log of a unit exponential, so the hazard goes as t ** (1/σ - 1)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincc, gammaln

from linbayes.common.arrays import Array, Vector, capped_exp
from linbayes.core.families.accelerated import Accelerated


@dataclass(frozen=True)
class Weibull(Accelerated):
    """The Weibull family, in which η is the log of the scale."""

    def _log_hazard(self, y: Array, eta: Array) -> Array:
        """Return the log of the cumulative hazard, which is the standardised log time."""
        return np.minimum((self.link(y) - eta) / np.sqrt(self.dispersion), 300.0)

    def loss(self, y: Array, eta: Array) -> Array:
        z = self._log_hazard(y, eta)
        return np.expm1(z) - z

    def log_saturated(self, y: Array) -> Array:
        return -1 - self.link(y) - np.log(self.dispersion) / 2

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        hazard = np.exp(self._log_hazard(y, eta))
        return (1 - hazard) / np.sqrt(self.dispersion), hazard / self.dispersion

    def third(self, y: Array, eta: Array) -> Array:
        return -np.exp(self._log_hazard(y, eta)) / self.dispersion**1.5

    def information(self, eta: Array) -> Array:
        return np.ones_like(eta) / self.dispersion

    def link_variance(self, eta: Array) -> Array:
        return np.asarray(self.dispersion) * math.pi**2 / 6

    def cdf(self, y: Array, eta: Array) -> Array:
        return -np.expm1(-np.exp(self._log_hazard(y, eta)))

    def survival(self, y: Array, eta: Array) -> Array:
        return np.exp(-np.exp(self._log_hazard(y, eta)))

    def log_tail(self, y: Array, eta: Array, *, upper: bool) -> Array:
        z = self._log_hazard(y, eta)
        if upper:
            return -np.exp(z)
        return np.where(z < -30, z, np.log(-np.expm1(-np.exp(np.maximum(z, -30)))))

    def band_terms(self, low: Vector | None, high: Vector | None, eta: Array, order: int) -> Array:
        """Return the terms of a band, in a closed form that keeps digits for the upper tail."""
        if low is None or high is not None:
            return super().band_terms(low, high, eta, order)
        terms = [np.exp(self._log_hazard(low, eta))]
        for _ in range(order):
            terms.append(terms[-1] / -np.sqrt(self.dispersion))
        return np.array(terms)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return capped_exp(eta - np.sqrt(self.dispersion) * rng.gumbel(size=eta.shape))

    def log_moment(self, power: int) -> Array:
        return gammaln(1 + power * np.sqrt(self.dispersion))

    def share_above(self, power: int, y: Array, eta: Array) -> Array:
        return gammaincc(1 + power * np.sqrt(self.dispersion), capped_exp(self._log_hazard(y, eta)))

    def error_at(self, hazard: Array) -> Array:
        return np.log(hazard)
