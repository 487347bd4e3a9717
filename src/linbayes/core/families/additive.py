"""Counts and amounts under the identity link, so that a coefficient is a difference of means.

The family keeps its own formulas, which are in the log of the mean, and the chain rule takes them
to η. The mean is max(η, 0).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import ndtr

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.families.distributional import DistributionalFamily
from linbayes.core.families.edges import EXACT_FROM, Edged, log_terms, normal_tail
from linbayes.core.families.family import Family, Responses
from linbayes.core.families.jet import Values
from linbayes.core.families.links import LOG, Link
from linbayes.core.families.relinked import Relinked
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.integration.rules import split_rule

_ROUNDING = 1e-6  # as a share of the typical mean
_FURTHEST = 1e10  # below the edge, in sds of that rounding, which keeps every square finite
_SDS_TO_EDGE = 2.0  # a mean bends as the log does, over a distance of itself divided by this


@dataclass(frozen=True)
class Positive(Edged):
    """The identity link of a mean that can't be negative. Its `unit` is the rows' mean response."""

    unit: float = 1.0

    name = scale = "identity"
    ratio = multiplies = ""
    linear = mean_can_diverge = False
    intercept_sd = math.inf
    edges = (0.0, math.inf)

    @property
    def rounding(self) -> float:
        return _ROUNDING * self.unit

    @property
    def bending(self) -> float:
        return self.unit**-2

    def __call__(self, mean: Array) -> Array:
        return mean

    def inverse(self, eta: Array) -> Array:
        return np.maximum(eta, 0.0)

    def log_inverse_terms(self, eta: Array) -> list[Array]:
        """Return the log of the mean, with its corner rounded, and three derivatives."""
        eta, sd = np.asarray(eta), self.rounding
        inside = self.is_inside(eta)
        first = 1 / np.where(inside, eta, sd)
        terms = np.array([-np.log(first), first, -first * first, 2 * first * first * first])
        if not inside.all():
            z = np.clip(eta[~inside] / sd, -_FURTHEST, _FURTHEST)
            logs, hazard, gap = normal_tail(z)
            ratios = [1 / (sd * gap), hazard / (sd**2 * gap), -z * hazard / (sd**3 * gap)]
            terms[:, ~inside] = log_terms(logs + np.log(sd * gap), ratios, sd)
        return list(terms)

    def _parts(self, eta: Array, variance: Values) -> tuple[Array, Array]:
        """Return P(η > 0), and the sd of η times the Gaussian density where it is 0."""
        sd = np.sqrt(variance + self.rounding**2)
        return ndtr(eta / sd), sd * np.exp(-((eta / sd) ** 2) / 2) / math.sqrt(math.tau)

    def mean(self, eta: Array, variance: Values) -> Array:
        if not np.any(variance):
            return self.inverse(eta)
        inside, at_edge = self._parts(eta, variance)
        return np.maximum(eta * inside + at_edge, 0.0)

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        inside, at_edge = self._parts(eta, variance)
        return inside, at_edge / (variance + self.rounding**2)

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        mean = self.mean(eta, variance)
        return mean, np.maximum(eta * mean + variance * self._parts(eta, variance)[0], mean**2)


@dataclass(frozen=True)
class Additive(Relinked):
    """The `base` family, whose own predictor is the log of its mean, under the identity link."""

    link: Positive = field(default=Positive(), kw_only=True)

    @property
    def log_concave(self) -> bool:
        return self.dispersion_parameter is None  # as only Poisson's is

    def in_units(self, unit: float) -> Self:
        return replace(self, link=Positive(unit))

    def limit(self) -> tuple[UnivariateFamily, str] | None:
        limit = self.base.limit()
        return limit and (Additive(base=limit[0], link=self.link), limit[1])

    def inner_terms(self, eta: Array) -> list[Array]:
        return self.link.log_inverse_terms(eta)

    # The likelihood

    def _held_inside(self, eta: Array) -> Array:
        return np.maximum(eta, EXACT_FROM * self.link.rounding)

    def information(self, eta: Array) -> Array:
        return 1 / self.link_variance(eta)

    def link_variance(self, eta: Array) -> Array:
        mean = self._held_inside(eta)
        return self.variance(mean, mean * mean)

    def starting_eta(self, y: Responses) -> Vector:
        """Return the typical mean, from which the first step is least squares."""
        return np.full(len(y), self.link.unit)

    def irls(self, y: Responses, eta: Array) -> tuple[Array, Array]:
        first, second = self.derivatives(y, eta)
        return first, np.maximum(second, self.information(eta) * (eta > 0))

    # Integrals over η

    def bending(self, eta: Array) -> Values:
        return (_SDS_TO_EDGE / self._held_inside(eta)) ** 2

    def wide_rule(
        self, n: int, sd: Vector, centre: Vector, width: Vector, *, mean: Vector
    ) -> tuple[Matrix, Matrix]:
        return split_rule(n, sd, centre, width, [-mean])

    def _tilted_mode(
        self, y: Responses, mean: Vector, variance: Vector, power: Values
    ) -> tuple[Vector, Vector]:
        """Search above the edge. A count of 0 is as likely below it, where the mode may then be."""
        sd = np.sqrt(variance)
        mode = np.maximum(mean, sd)
        for _ in range(80):
            gradient, curvature = self.irls(y, mode)
            tilted_variance = variance / (1 + power * curvature * variance)
            step = -(power * gradient + (mode - mean) / variance) * tilted_variance
            step = np.maximum(step, -0.75 * mode)
            step[~(step**2 > 0.01 * tilted_variance)] = 0.0
            if not step.any():
                break
            mode = mode + step
        is_below = (y <= 0) & (mean < 0)
        return np.where(is_below, 0.0, mode - mean), np.where(
            is_below, sd, np.sqrt(tilted_variance)
        )

    # A new response

    def in_logs(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        """Return the mean and variance of the log of a lognormal that has the mean's moments."""
        mean, square = self.link.moments(eta, variance)
        mean = self._held_inside(mean)
        of_log = np.log(np.maximum(square / mean**2, 1.0))
        return np.log(mean) - of_log / 2, of_log

    def rough_scale(self, eta: Vector, variance: Vector) -> tuple[Link, Vector, Vector]:
        centre, of_log = self.in_logs(eta, variance)
        return LOG, centre, np.sqrt(of_log + self.base.link_variance(centre))

    def excess(self, y: Vector, mean: Vector) -> tuple[Vector, Vector]:
        return self.base.excess(y, self._held_inside(mean))

    def dispersion_warning(self, excess: float, square: float, total: float) -> str | None:
        return self.base.dispersion_warning(excess, square, total)


@dataclass(frozen=True)
class AdditiveTweedie(Additive, Tweedie):  # type: ignore[misc, override]
    """A Tweedie under the identity link. Its `base` follows its own power and dispersion."""

    base: UnivariateFamily = field(default=Tweedie(), kw_only=True)
    link: Positive = field(default=Positive(), kw_only=True)

    def __post_init__(self) -> None:
        base = Tweedie(self.dispersion, power=self.power, typical=self.typical)
        object.__setattr__(self, "base", base)


def additive_part(family: Family) -> Additive | None:
    """Return the family of the mean, if that is under the identity link."""
    family = family.base if isinstance(family, DistributionalFamily) else family
    return family if isinstance(family, Additive) else None
