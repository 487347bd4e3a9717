"""Counts whose variance is their mean."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import gammainc, gammaincc, gammaln, xlogy

from linbayes.common.arrays import Array, Vector, capped_exp, or_one
from linbayes.core.families.jet import Jet
from linbayes.core.families.links import LOG, Link
from linbayes.core.families.response import COUNT
from linbayes.core.families.univariate import UnivariateFamily

_CLEAR, _MATTERS = 2.6, 1.15  # an excess of variance: as a z value, and as a ratio


def counts_at(means: Array, rng: np.random.Generator) -> Array:
    """Draw Poisson counts as floats, with the means held to what NumPy accepts."""
    return np.asarray(rng.poisson(np.minimum(means, 1e18)), float)


@dataclass(frozen=True)
class Poisson(UnivariateFamily):
    """The Poisson family, in which η is the log of the mean."""

    link: Link = field(default=LOG, kw_only=True)

    links = (LOG,)
    response = COUNT

    def loss(self, y: Array, eta: Array) -> Array:
        positive = or_one(y)
        gap = np.minimum(eta, 300.0) - np.log(positive)
        return positive * np.expm1(gap) - y * gap + (positive - y)

    def log_saturated(self, y: Array) -> Array:
        # Stirling's series, where the direct form would cancel.
        large = np.maximum(y, 1.0)
        series = -np.log(2 * math.pi * large) / 2 - 1 / (12 * large)
        return np.where(y > 1e4, series, xlogy(y, y) - y - gammaln(y + 1))

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean = capped_exp(eta)
        return mean - y, mean

    def third(self, y: Array, eta: Array) -> Array:
        return capped_exp(eta)

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        return -self.loss_jet(y, eta, order) + self.log_saturated(y)

    def information(self, eta: Array) -> Array:
        return capped_exp(eta)

    def cdf(self, y: Array, eta: Array) -> Array:
        return gammaincc(np.maximum(y + 1, 1e-300), capped_exp(np.maximum(eta, -300.0)))

    def survival(self, y: Array, eta: Array) -> Array:
        return gammainc(y + 1, capped_exp(eta))

    def shortfall(self, amount: Array, eta: Array) -> Array:
        return amount * self.cdf(amount - 1, eta) - capped_exp(eta) * self.cdf(amount - 2, eta)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return mean

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return counts_at(capped_exp(eta), rng)

    def simulated_above_zero(self, eta: Array, rng: np.random.Generator) -> Array:
        """Draw the time of a first event, and then any number of events in the time left."""
        mean = capped_exp(eta)
        left = mean + np.log1p(rng.random(eta.shape) * np.expm1(-mean))
        return 1 + counts_at(np.maximum(left, 0.0), rng)

    def excess(self, y: Vector, mean: Vector) -> tuple[Vector, Vector]:
        return (y - mean) ** 2 - y, mean**2

    def dispersion_warning(self, excess: float, square: float, total: float) -> str | None:
        """Warn of overdispersion, by Dean and Lawless's score test."""
        ratio = 1 + excess / total
        if excess <= _CLEAR * math.sqrt(2 * square) or ratio < _MATTERS:
            return None
        return (
            f"The counts are overdispersed: they vary {ratio:.3g} times as much as a Poisson model "
            "allows, so its intervals are too narrow. Use negbin or bayes-negbin."
        )
