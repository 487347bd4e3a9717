"""Times with log T = η + σε, so that a predictor stretches time. The dispersion is σ²."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from linbayes.common.arrays import Array, capped_exp
from linbayes.core.families.censored import LocationScale
from linbayes.core.families.family import SIGMA
from linbayes.core.families.jet import Values
from linbayes.core.families.links import LOG_TIME, Link
from linbayes.core.families.response import TIME


@dataclass(frozen=True)
class Accelerated(LocationScale):
    """An accelerated failure time family. A subclass gives the distribution of ε."""

    link: Link = field(default=LOG_TIME, kw_only=True)

    links: ClassVar[tuple[Link, ...]] = (LOG_TIME,)
    response = TIME
    dispersion_parameter = SIGMA
    of_times = True

    @abstractmethod
    def log_moment(self, power: int) -> Array:
        """Return log E exp(power σ ε)."""

    @abstractmethod
    def share_above(self, power: int, y: Array, eta: Array) -> Array:
        """Return the share of E T ** power that times above y make up."""

    @abstractmethod
    def error_at(self, hazard: Array) -> Array:
        """Return the ε at which the cumulative hazard reaches this value."""

    def log_median(self, since: Array, eta: Array) -> Array:
        """Return the log of the median of T, given that T > since."""
        spent = self.cumulative_hazard(since, eta) if since.any() else np.zeros(1)
        return eta + np.sqrt(self.dispersion) * self.error_at(spent + np.log(2))

    def mean_shift(self) -> Array:
        return self.log_moment(1)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return mean_square * np.expm1(self.log_moment(2) - 2 * self.log_moment(1))

    def mean_above(self, y: Array, eta: Array) -> Array:
        """Return E[T; T > y], the mean of a T that counts as 0 unless it passes y."""
        return capped_exp(eta + self.log_moment(1)) * self.share_above(1, y, eta)

    def square_above(self, y: Array, eta: Array) -> Array:
        """Return E[T²; T > y]."""
        return capped_exp(2 * eta + self.log_moment(2)) * self.share_above(2, y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        below = capped_exp(eta + self.log_moment(1)) - self.mean_above(amount, eta)
        return np.maximum(amount * self.cdf(amount, eta) - below, 0.0)

    def cumulative_hazard(self, time: Values, eta: Array) -> Array:
        """Return -log P(T > time)."""
        return -self.log_tail(np.asarray(time), eta, upper=True)
