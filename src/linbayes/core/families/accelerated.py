"""Times with log T = η + σε, so that a predictor stretches time. The dispersion is σ²."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import ndtri

from linbayes.core.families.averaged import AveragedLaw
from linbayes.core.families.censored import Location
from linbayes.core.families.family import SIGMA, Law
from linbayes.core.families.links import LOG_TIME, Link
from linbayes.core.families.response import TIME
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp


class Accelerated(Location):
    link: ClassVar[Link] = LOG_TIME
    response, spread = TIME, SIGMA
    of_times = True

    @abstractmethod
    def log_moment(self, power: int) -> Array:
        """Of exp(σε)."""

    @abstractmethod
    def share_above(self, power: int, y: Array, eta: Array) -> Array:
        """The part of the mean of T ** power that times above y make up."""

    def mean_shift(self) -> Array:
        return self.log_moment(1)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return mean_square * np.expm1(self.log_moment(2) - 2 * self.log_moment(1))

    def mean_above(self, y: Array, eta: Array) -> Array:
        """The mean of T where it passes y, and 0 elsewhere."""
        return capped_exp(eta + self.log_moment(1)) * self.share_above(1, y, eta)

    def square_above(self, y: Array, eta: Array) -> Array:
        return capped_exp(2 * eta + self.log_moment(2)) * self.share_above(2, y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        below = capped_exp(eta + self.log_moment(1)) - self.mean_above(amount, eta)
        return np.maximum(amount * self.cdf(amount, eta) - below, 0.0)

    def cumulative_hazard(self, time: Any, eta: Array) -> Array:
        return -self.log_tail(time, eta, upper=True)

    def law(self, eta: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        return AcceleratedLaw(self.at(dispersion), eta, spread, plug_in)


@dataclass(frozen=True)
class AcceleratedLaw(AveragedLaw):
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
        """Of a function that is nearly straight in η: within a component, by its secant."""
        spread, dispersions = self.errors or (self.spread, self.family.dispersion)
        z, family = ndtri((1 + level) / 2), self.family.at(dispersions)
        means, reach = self.eta[:, None] + spread.offsets, z * np.sqrt(spread.squares)
        down, up = function(family, means - reach), function(family, means + reach)
        centre = (middles := (up + down) / 2) @ spread.weights
        squares = np.maximum(((up - down) / (2 * z)) ** 2, 1e-20)  # of a log, which may be flat
        found = Mixture(spread.weights, middles - centre[:, None], squares, np.inf)
        if self.errors is not None:
            found = Mixture.single(found.std() ** 2, spread.dof)
        return np.array(found.interval(level, centre))

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        def log_hazard(family: Accelerated, eta: Matrix) -> Matrix:
            gap = family.cumulative_hazard(time, eta) - family.cumulative_hazard(
                since[:, None], eta
            )
            return np.log(np.maximum(gap, 1e-300))

        upper, lower = np.exp(-capped_exp(self._interval(log_hazard, level)))
        return lower, upper

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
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
