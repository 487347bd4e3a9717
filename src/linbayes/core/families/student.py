"""Numbers with outliers: Student t noise about η. The dispersion is σ²."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from linbayes.common.arrays import Array
from linbayes.core.families.censored import LocationScale
from linbayes.core.families.family import SIGMA
from linbayes.core.families.jet import Values
from linbayes.core.families.links import IDENTITY, Link
from linbayes.core.families.response import NUMBER
from linbayes.core.integration.mixture import t_cdf, t_log_density, t_shortfall, t_variance


@dataclass(frozen=True)
class StudentT(LocationScale):
    """The family of a location and a scale with t noise, whose degrees of freedom are fixed."""

    df: float = 4.0
    link: Link = field(default=IDENTITY, kw_only=True)

    links = (IDENTITY,)
    response = NUMBER
    dispersion_parameter = SIGMA
    log_concave = False

    def _weighted_error(self, y: Array, eta: Array) -> tuple[Array, Array, Array]:
        """Return e = η - y, its weight (df + 1) / (df σ² + e²), and e² over that denominator."""
        error = eta - y
        total = self.df * self.dispersion + error**2
        return error, (self.df + 1) / total, error**2 / total

    def loss(self, y: Array, eta: Array) -> Array:
        return (self.df + 1) / 2 * np.log1p((y - eta) ** 2 / (self.df * self.dispersion))

    def log_saturated(self, y: Array) -> Array:
        return t_log_density(0 * y, self.df) - np.log(self.dispersion) / 2

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        error, weight, share = self._weighted_error(y, eta)
        return weight * error, weight * (1 - 2 * share)

    def irls(self, y: Array, eta: Array) -> tuple[Array, Array]:
        error, weight, _ = self._weighted_error(y, eta)
        return weight * error, weight

    def third(self, y: Array, eta: Array) -> Array:
        error, weight, share = self._weighted_error(y, eta)
        return 2 * weight**2 * error * (4 * share - 3) / (self.df + 1)

    def information(self, eta: Array) -> Array:
        return np.ones_like(eta) * (self.df + 1) / ((self.df + 3) * self.dispersion)

    def link_variance(self, eta: Array) -> Values:
        return self.dispersion * (t_variance(self.df) if self.df > 2 else 1.0)

    def cdf(self, y: Array, eta: Array) -> Array:
        return t_cdf((y - eta) / np.sqrt(self.dispersion), self.df)

    def survival(self, y: Array, eta: Array) -> Array:
        return self.cdf(eta, y)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        sigma = np.sqrt(self.dispersion)
        return sigma * t_shortfall((amount - eta) / sigma, self.df)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return eta + np.sqrt(self.dispersion) * rng.standard_t(self.df, eta.shape)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return np.ones_like(mean) * self.dispersion * t_variance(self.df)
