"""Times with log T = η + σε, so that a predictor stretches time. The dispersion is σ²."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.special import ndtri

from linbayes.core.families.averaged import AveragedLaw
from linbayes.core.families.censored import LocationScale
from linbayes.core.families.family import SIGMA, Law
from linbayes.core.families.jet import Values
from linbayes.core.families.links import LOG_TIME, Link
from linbayes.core.families.response import TIME
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp


@dataclass(frozen=True)
class Accelerated(LocationScale):
    """An accelerated failure time family. A subclass gives the distribution of ε."""

    link: Link = field(default=LOG_TIME, kw_only=True)

    links: ClassVar[tuple[Link, ...]] = (LOG_TIME,)
    response = TIME
    spread = SIGMA
    of_times = True

    @abstractmethod
    def log_moment(self, power: int) -> Array:
        """Return log E exp(power σ ε)."""

    @abstractmethod
    def share_above(self, power: int, y: Array, eta: Array) -> Array:
        """Return the share of E T ** power that times above y make up."""

    def mean_shift(self) -> Array:
        return self.log_moment(1)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return mean_square * np.expm1(self.log_moment(2) - 2 * self.log_moment(1))

    def mean_above(self, y: Array, eta: Array) -> Array:
        """Return E[T; T > y], the mean of a T that counts as 0 unless it passes y."""
        return capped_exp(eta + self.log_moment(1)) * self.share_above(1, y, eta)

    def square_above(self, y: Array, eta: Array) -> Array:
        return capped_exp(2 * eta + self.log_moment(2)) * self.share_above(2, y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        below = capped_exp(eta + self.log_moment(1)) - self.mean_above(amount, eta)
        return np.maximum(amount * self.cdf(amount, eta) - below, 0.0)

    def cumulative_hazard(self, time: Values, eta: Array) -> Array:
        return -self.log_tail(np.asarray(time), eta, upper=True)

    def law(self, eta: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        return AcceleratedLaw(self.at(dispersion), eta, spread, plug_in)


@dataclass(frozen=True)
class AcceleratedLaw(AveragedLaw):
    """The predictive distribution of a time under an accelerated family. It is a `Lifetime`."""

    family: Accelerated
    # In a classical fit: components for the errors of η and σ, which only the intervals need.
    errors: tuple[Mixture, Vector] | None = None

    @property
    def mean(self) -> Vector:
        if self.plug_in:
            return capped_exp(self.eta + np.ravel(self.family.mean_shift()))
        return self._moments[0] @ self.spread.weights

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.typical_interval(np.zeros(len(self.eta)), level)

    def _interval(self, function: Callable[[Accelerated, Matrix], Matrix], level: float) -> Matrix:
        """Return the interval for a function that is nearly straight in η, with shape (2, rows).

        Within each component the function is replaced by its secant across the interval for η.
        """
        spread, dispersions = self.errors or (self.spread, self.family.dispersion)
        z, family = ndtri((1 + level) / 2), self.family.at(dispersions)
        means, reach = self.eta[:, None] + spread.offsets, z * np.sqrt(spread.squares)
        down, up = function(family, means - reach), function(family, means + reach)
        centre = (middles := (up + down) / 2) @ spread.weights
        squares = np.maximum(((up - down) / (2 * z)) ** 2, 1e-20)  # of a log, which may be flat
        mixture = Mixture(spread.weights, middles - centre[:, None], squares, np.inf)
        if self.errors is not None:
            mixture = Mixture.single(mixture.std() ** 2, spread.dof)
        return np.array(mixture.interval(level, centre))

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        def log_hazard(family: Accelerated, eta: Matrix) -> Matrix:
            gap = family.cumulative_hazard(time, eta) - family.cumulative_hazard(
                since[:, None], eta
            )
            return np.log(np.maximum(gap, 1e-300))

        upper, lower = np.exp(-capped_exp(self._interval(log_hazard, level)))
        return lower, upper

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        """Return the mean and sd of a time, given that it has passed `since`."""
        rows, names = np.arange(len(since)), ("survival", "mean_above", "square_above")
        alive, first, second = (self._averaged(name, since, rows) for name in names)
        with np.errstate(divide="ignore", invalid="ignore"):
            mean, sd = first / alive, np.sqrt(np.maximum(second * alive - first**2, 0.0)) / alive
        return np.where(since > 0, mean, self.mean), np.where(since > 0, sd, self.std())

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        def log_mean(family: Accelerated, eta: Matrix) -> Matrix:
            above = np.log(np.maximum(family.share_above(1, since[:, None], eta), 1e-300))
            return eta + family.mean_shift() + above + family.cumulative_hazard(since[:, None], eta)

        lower, upper = capped_exp(self._interval(log_mean, level))
        return lower, upper
