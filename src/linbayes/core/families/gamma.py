"""Positive amounts whose sd is proportional to their mean. The dispersion is 1/shape."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammainc, gammaincc, gammaln, zeta

from linbayes.core.families.censored import Location
from linbayes.core.families.family import Parameter
from linbayes.core.families.links import LOG
from linbayes.core.families.response import Response
from linbayes.core.linalg.arrays import Array, capped_exp

_CLEAR, _MATTERS = 2.0, 1.15  # a gap between two dispersions: as a z value, and as a ratio


@dataclass(frozen=True)
class Gamma(Location):
    link = LOG
    response = Response(
        "amount",
        low=0.0,
        requirement="gamma needs amounts above zero. For real zeros, use hurdle= or tweedie.",
    )
    spread = Parameter("shape", -1, orthogonal=True)
    learns_bases = False

    def loss(self, y: Array, eta: Array) -> Array:
        gap = np.minimum(np.log(y) - eta, 300.0)
        return (np.expm1(gap) - gap) / self.dispersion

    def log_saturated(self, y: Array) -> Array:
        shape = 1 / self.dispersion
        # Stirling's series, where the direct form would cancel.
        series = np.log(shape / math.tau) / 2 - self.dispersion / 12
        direct = shape * (np.log(shape) - 1) - gammaln(shape)
        return np.where(shape > 1e4, series, direct) - np.log(y)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        second = capped_exp(np.log(y) - eta) / self.dispersion
        return 1 / self.dispersion - second, second

    def third(self, y: Array, eta: Array) -> Array:
        return -self.derivatives(y, eta)[1]

    def information(self, eta: Array) -> Array:
        return np.ones_like(eta) / self.dispersion

    def cdf(self, y: Array, eta: Array) -> Array:
        return gammainc(1 / self.dispersion, y * capped_exp(-eta) / self.dispersion)

    def survival(self, y: Array, eta: Array) -> Array:
        return gammaincc(1 / self.dispersion, y * capped_exp(-eta) / self.dispersion)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        weighted = gammainc(1 / self.dispersion + 1, amount * capped_exp(-eta) / self.dispersion)
        return amount * self.cdf(amount, eta) - capped_exp(eta) * weighted

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return self.dispersion * mean_square

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return rng.gamma(1 / self.dispersion, self.dispersion * capped_exp(eta))

    def dispersion_warning(self, excess: float, square: float, total: float) -> str | None:
        """Pearson's dispersion and the likelihood's agree only if the noise is gamma."""
        shape, ratio = 1 / self.dispersion, excess / square / self.dispersion
        own_variance = 1 / (shape**2 * zeta(2, shape) - shape) if shape < 1e4 else 2.0
        error = math.sqrt((2 + 2 * self.dispersion - own_variance) / square)
        if abs(math.log(ratio)) < max(_CLEAR * error, math.log(_MATTERS)):
            return None
        return (
            f"Pearson's dispersion is {ratio:.3g} times the gamma's own, so the noise is not gamma "
            f"and the intervals are too {'narrow' if ratio > 1 else 'wide'}. For effects, use "
            'errors="robust".'
        )
