"""The complementary log-log link, under which η is the log of a cumulative hazard.

Its inverse is F(η) = 1 - exp(-exp(η)), which is not symmetric. Its mirror is the log-log link.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import exprel, ndtr, wrightomega

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.families.jet import Values
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.integration.rules import hermite

_MOST_LOG_HAZARD = 300.0
_SMALL_HAZARD = 0.01  # below which a series keeps the digits of the second derivative
_HERMITE_NODES = ((0.4, 8), (1.3, 24))  # (the largest sd, the nodes), each good to about 1e-5
# For a wider Gaussian, the trapezium rule over the latent error is good to 1e-7.
ERRORS = np.arange(-24.0, 3.5, 0.6)
ERROR_WEIGHTS = np.exp(ERRORS - np.exp(ERRORS)) / np.exp(ERRORS - np.exp(ERRORS)).sum()
_RARE = 1e-6  # a mean that is too small for that rule


def _hazard(eta: Array) -> Array:
    return np.exp(np.minimum(eta, _MOST_LOG_HAZARD))


@dataclass(frozen=True)
class _Gumbel(ProbabilityLink):
    """What the link and its mirror share. Their means under a Gaussian need quadrature."""

    unit = 0.7  # the slope of the link in the log odds, at a chance of one half
    latent_variance = math.pi**2 / 6

    def log_inverse(self, eta: Array) -> Array:
        return self.log_inverse_terms(eta, 0)[0]

    def log_mean_terms(self, mean: Vector, variance: Vector) -> Matrix:
        return self.log_mean_power_terms(mean, variance, np.ones(len(mean)))

    def mean(self, eta: Array, variance: Values) -> Array:
        return np.exp(self.log_mean(eta, variance))

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        if np.any(variance):
            means, variances = np.broadcast_arrays(eta, variance)
            terms = self.log_mean_terms(means.ravel(), variances.ravel()).reshape(3, *means.shape)
            logs, first, second = terms[0], terms[1], -terms[2]
        else:
            logs, first, second = self.log_inverse_terms(eta, 2)
        slope = np.exp(logs) * first
        return slope, slope * first + np.exp(logs) * second

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        means, variances = (values.ravel() for values in np.broadcast_arrays(eta, variance))
        first, second = (
            np.exp(self.log_mean_power_terms(means, variances, np.full(len(means), power))[0])
            for power in (1.0, 2.0)
        )
        shape = np.broadcast(eta, variance).shape
        return first.reshape(shape), second.reshape(shape)


@dataclass(frozen=True)
class ComplementaryLogLog(_Gumbel):
    """The link η = log(-log(1 - p)). The exponential of a coefficient is a hazard ratio."""

    name = "cloglog"
    scale = "complementary log-log"

    @property
    def mirrored(self) -> ProbabilityLink:
        return _LogLog()

    def __call__(self, mean: Array) -> Array:
        return np.log(-np.log1p(-np.clip(mean, 1e-300, 1 - 1e-16)))

    def inverse(self, eta: Array) -> Array:
        return -np.expm1(-_hazard(eta))

    def log_inverse_terms(self, eta: Array, order: int) -> list[Array]:
        """Return log F and its derivatives, which are f, fg and f (g² - fg - r).

        Here r is the hazard, f = r / (exp(r) - 1) and g = 1 - r - f.
        """
        hazard = _hazard(eta)
        of_rare = eta + np.log(exprel(-np.minimum(hazard, 1.0)))
        logs = np.where(eta < 0, of_rare, np.log1p(-np.exp(-np.maximum(hazard, 1.0))))
        if not order:
            return [logs]
        first = 1 / exprel(hazard)
        hazard = np.minimum(hazard, 1e3)  # past which `first` is 0
        series = -hazard * (1 / 2 + hazard * (1 / 12 - hazard * hazard / 720))
        growth = np.where(hazard < _SMALL_HAZARD, series, 1 - hazard - first)
        terms = [logs, first, first * growth]
        if order > 2:
            terms.append(first * (growth * (growth - first) - hazard))
        return terms[: order + 1]

    def mean(self, eta: Array, variance: Values) -> Array:
        """Return the mean by a few nodes, as it is asked of every row at every draw."""
        if not np.any(variance):
            return self.inverse(eta)
        centres, sds = np.broadcast_arrays(eta, np.sqrt(variance))
        means, left = np.empty(centres.shape), np.ones(centres.shape, dtype=bool)
        for most, count in _HERMITE_NODES:
            rows = left & (sds <= most)
            centre, sd, rule = centres[rows], sds[rows], zip(*hermite(count), strict=True)
            means[rows] = sum(weight * self.inverse(centre + node * sd) for node, weight in rule)
            left &= ~rows
        centre, sd, rule = centres[left], sds[left], zip(ERRORS, ERROR_WEIGHTS, strict=True)
        means[left] = sum(weight * ndtr((centre - error) / sd) for error, weight in rule)
        if (rare := left & (means < _RARE)).any():
            means[rare] = super().mean(centres[rare], sds[rare] ** 2)
        return np.minimum(means, 1.0)


@dataclass(frozen=True)
class _LogLog(_Gumbel):
    """The link whose inverse is exp(-exp(-η))."""

    name = "loglog"
    scale = "log-log"

    @property
    def mirrored(self) -> ProbabilityLink:
        return CLOGLOG

    def __call__(self, mean: Array) -> Array:
        return -np.log(-np.log(np.clip(mean, 1e-300, 1 - 1e-16)))

    def inverse(self, eta: Array) -> Array:
        return np.exp(-_hazard(-eta))

    def log_inverse_terms(self, eta: Array, order: int) -> list[Array]:
        hazard = _hazard(-eta)
        return [-hazard, hazard, -hazard, hazard][: order + 1]

    def tilted_start(self, mean: Vector, variance: Vector, power: Vector) -> Vector:
        """Return the mode itself, by Lambert's function. Newton would near it a unit at a time."""
        return mean + np.real(wrightomega(np.log(power * variance + 1e-300) - mean))


CLOGLOG = ComplementaryLogLog()
