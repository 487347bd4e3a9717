"""The probit link, whose inverse is the standard Gaussian distribution function Φ."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.families.jet import Values
from linbayes.core.families.probability_link import ProbabilityLink

_LOG_ROOT_TWO_PI = math.log(math.tau) / 2
_FAR = 5.0  # below -5, the continued fraction reaches rounding within its terms
_FRACTION_TERMS = 30


@cache
def _legendre() -> tuple[Vector, Vector]:
    """Return the nodes and weights of a Gauss-Legendre rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(32)
    return (nodes + 1) / 2, weights / 2


@dataclass(frozen=True)
class Probit(ProbabilityLink):
    """The probit link. Averages are closed forms, as E Φ(η) = Φ(mean / √(1 + variance))."""

    name = scale = "probit"
    unit = 1 / 1.7  # Φ(η / 1.7) is within 0.01 of the logistic function
    latent_variance = 1.0

    @property
    def mirrored(self) -> ProbabilityLink:
        return self

    def __call__(self, mean: Array) -> Array:
        return ndtri(np.clip(mean, 1e-300, 1 - 1e-16))

    def inverse(self, eta: Array) -> Array:
        return ndtr(eta)

    def log_inverse(self, eta: Array) -> Array:
        return log_ndtr(eta)

    def log_inverse_terms(self, eta: Array, order: int) -> list[Array]:
        """Return log Φ and its derivatives, which are h, -hg and h (g² + hg - 1).

        Here h = φ / Φ and g = h + η. Both g and the bracket cancel far to the left. There, with
        x = -η, Laplace's continued fraction has the tails c(n) = n / (x + c(n + 1)). Then g is
        c(1), and the bracket is g² c(2) (c(3) - c(2)).
        """
        logs = log_ndtr(eta)
        if not order:
            return [logs]
        far = np.asarray(eta < -_FAR)
        ratio = np.asarray(np.exp(np.minimum(-eta * eta / 2 - _LOG_ROOT_TWO_PI - logs, _FAR)))
        gap = np.asarray(ratio + eta)
        bracket = np.asarray(gap * (gap + ratio) - 1)
        if far.any():
            x = -np.asarray(eta)[far]
            third_tail = np.zeros_like(x)
            for n in range(_FRACTION_TERMS, 2, -1):
                third_tail = n / (x + third_tail)
            second_tail = 2 / (x + third_tail)
            gap[far] = 1 / (x + second_tail)
            ratio[far] = x + gap[far]
            bracket[far] = gap[far] ** 2 * second_tail * (third_tail - second_tail)
        return [logs, ratio, -ratio * gap, ratio * bracket][: order + 1]

    def log_mean(self, mean: Array, variance: Values) -> Array:
        return log_ndtr(mean / np.sqrt(1 + variance))

    def log_mean_terms(self, mean: Vector, variance: Vector) -> Matrix:
        sd = np.sqrt(1 + variance)
        logs, first, second = self.log_inverse_terms(mean / sd, 2)
        return np.array([logs, first / sd, -second / (1 + variance)])

    def mean(self, eta: Array, variance: Values) -> Array:
        return ndtr(eta / np.sqrt(1 + variance))

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        total = 1 + variance
        density = np.exp(-eta * eta / (2 * total) - _LOG_ROOT_TWO_PI) / np.sqrt(total)
        return density, -eta / total * density

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        """Return E Φ(η) and E Φ(η)², which is a bivariate Gaussian probability.

        With z = eta / √(1 + variance) and the correlation r = variance / (1 + variance), the
        variance of Φ(η) is the integral of exp(-z² / (1 + sin t)) / 2π from t = 0 to arcsin r.
        Unlike the form in Owen's T function, that subtracts nothing.
        """
        z = eta / np.sqrt(1 + variance)
        angle = np.arcsin(variance / (1 + variance))
        integral = np.zeros_like(z)
        for node, weight in zip(*_legendre(), strict=True):
            integral += weight * np.exp(-z * z / (1 + np.sin(node * angle)))
        mean = ndtr(z)
        return mean, mean**2 + integral * angle / math.tau


PROBIT = Probit()
