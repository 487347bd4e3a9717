"""A Gaussian response that may be censored. Its dispersion is σ²."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.special import log_ndtr, ndtr

from linbayes.common.arrays import Array
from linbayes.core.families.censored import LocationScale
from linbayes.core.families.family import LOG_DISPERSION, SIGMA
from linbayes.core.families.jet import Jet
from linbayes.core.families.links import IDENTITY, Link
from linbayes.core.families.response import NUMBER
from linbayes.core.families.univariate import ETA
from linbayes.core.integration.mixture import t_shortfall


@dataclass(frozen=True)
class Normal(LocationScale):
    """The Gaussian as a likelihood like any other, for censoring or a formula for the noise.

    Without those, `Gaussian` is the same distribution with closed forms for every integral.
    """

    link: Link = field(default=IDENTITY, kw_only=True)

    links: ClassVar[tuple[Link, ...]] = (IDENTITY,)
    response = NUMBER
    dispersion_parameter = SIGMA

    def standardised(self, y: Array, eta: Array) -> Array:
        return (self.link(y) - eta) / np.sqrt(self.dispersion)

    def loss(self, y: Array, eta: Array) -> Array:
        return self.standardised(y, eta) ** 2 / 2

    def log_saturated(self, y: Array) -> Array:
        return np.zeros_like(y) - np.log(math.tau * self.dispersion) / 2

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        gradient = (eta - self.link(y)) / self.dispersion
        return gradient, self.information(gradient)

    def third(self, y: Array, eta: Array) -> Array:
        return np.zeros_like(self.standardised(y, eta))

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the jet in closed form. Each derivative in s = log σ² changes the loss's sign."""
        s, precision = LOG_DISPERSION, 1 / self.dispersion
        residual = self.link(y) - eta
        score = residual * precision
        loss = residual * score / 2
        derivatives = {
            (ETA,): score,
            (s,): loss - 0.5,
            (ETA, ETA): -precision,
            (s, ETA): -score,
            (s, s): -loss,
            (s, ETA, ETA): precision,
            (s, s, ETA): score,
            (s, s, s): loss,
        }
        return Jet.up_to(order, self.log_saturated(y) - loss, derivatives)

    def information(self, eta: Array) -> Array:
        return np.ones_like(eta) / self.dispersion

    def link_variance(self, eta: Array) -> Array:
        return np.asarray(self.dispersion)

    def cdf(self, y: Array, eta: Array) -> Array:
        return ndtr(self.standardised(y, eta))

    def survival(self, y: Array, eta: Array) -> Array:
        return ndtr(-self.standardised(y, eta))

    def log_tail(self, y: Array, eta: Array, *, upper: bool) -> Array:
        return log_ndtr(self.standardised(y, eta) * (-1 if upper else 1))

    def shortfall(self, amount: Array, eta: Array) -> Array:
        return np.sqrt(self.dispersion) * t_shortfall(self.standardised(amount, eta), math.inf)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.link.inverse(eta + np.sqrt(self.dispersion) * rng.standard_normal(eta.shape))

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return np.ones_like(mean) * self.dispersion
