"""Amounts with exact zeros and a variance of φ μ ** p: a Poisson number of gamma amounts.

The dispersion is φ for a response in units of `typical`, which keeps it nearly independent of p.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit, gammainc, gammaincc, gammaln

from linbayes.core.families.family import Parameter
from linbayes.core.families.links import LOG
from linbayes.core.families.poisson import counts_at
from linbayes.core.families.response import Response
from linbayes.core.families.scalar import Scalar
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, log_sum_exp, or_one, runs

_MARGIN = 0.01  # between the power and 1 or 2
_REACH, _STEPS_IN_SD = 7.5, 1.25


def power_of(eta: Any) -> Any:
    return 1 + _MARGIN + (1 - 2 * _MARGIN) * expit(eta)


def _log_series(log_term: Callable[..., Matrix], peak: Array, width: Array, *each: Any) -> Array:
    """Of a sum over j = 1, 2, ... Far from 1, smooth terms need only every so many of them."""
    every = np.broadcast_arrays(peak, width, *each)
    peak, width, *flat = (own.ravel() for own in every)
    peak = np.nan_to_num(np.minimum(peak, 1e14))
    reach, found = _REACH * np.sqrt(peak) + 8, np.empty(len(peak))
    step = np.where(peak > reach, np.fmax(width / _STEPS_IN_SD, 1.0), 1.0)
    first = np.maximum(np.floor(peak - reach), 1.0)
    counts = 8 * np.ceil((peak + reach - first) / step / 8).astype(np.intp)
    for count in np.unique(counts):
        for at in runs(np.flatnonzero(counts == count), 2**16 // count):
            j = first[at, None] + step[at, None] * np.arange(count)
            found[at] = log_sum_exp(log_term(j, *(own[at, None] for own in flat)))
    return (found + np.log(step)).reshape(every[0].shape)


@dataclass(frozen=True)
class Tweedie(Scalar):
    power: Any = 1.5
    typical: float = 1.0

    link, spread, flat_spread = LOG, Parameter("dispersion", 1), True
    response = Response("amount", 0.0, requirement="an amount can't be negative.", closed=True)

    def constants(self, has_low: bool, has_high: bool) -> tuple[str, ...]:
        return ("power",)

    def moved(self, name: str, eta: Array) -> Self:
        return replace(self, power=power_of(eta)) if name == "power" else super().moved(name, eta)

    def starting_eta(self, y: Vector) -> Vector:
        return np.log((y + self.typical) / 2)

    def _parts(self, y: Array | float, eta: Array) -> tuple[Array, Array]:
        """The loss's slope is the first less the second."""
        eta = eta - np.log(self.typical)
        rising, falling = (capped_exp((k - self.power) * eta) / self.dispersion for k in (2, 1))
        return rising, falling * (y / self.typical)

    def _poisson_mean(self, eta: Array) -> Array:
        return self._parts(0.0, eta)[0] / (2 - self.power)

    def loss(self, y: Array, eta: Array) -> Array:
        seen, p = np.log(or_one(y)), self.power
        gap = np.clip(eta - seen, -300.0, 300.0)
        half = np.expm1((2 - p) * gap) + np.expm1((1 - p) * gap) * (2 - p) / (p - 1)
        return np.where(y > 0, self._poisson_mean(seen) * half, self._poisson_mean(eta))

    def log_saturated(self, y: Array) -> Array:
        def log_term(j: Matrix, mean: Matrix, shape: Matrix) -> Matrix:
            gamma = shape * (j * np.log(shape * mean) - mean) - gammaln(shape * j)
            return j * np.log(mean) - mean - gammaln(j + 1) + gamma

        seen = np.log(np.where(y > 0, y, self.typical))
        mean, shape = self._poisson_mean(seen), (2 - self.power) / (self.power - 1)
        logs = _log_series(log_term, mean, np.sqrt(mean / (1 + shape)), mean + 1e-300, shape)
        return np.where(y > 0, logs - seen, 0.0)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        rising, falling = self._parts(y, eta)
        return rising - falling, (2 - self.power) * rising + (self.power - 1) * falling

    def information(self, eta: Array) -> Array:
        return self._parts(0.0, eta)[0]

    def _mixed(self, chance: Any, y: Array, eta: Array, extra: int = 0) -> Array:
        """Over the number of amounts, from 1: a gamma's chance, times that number ** `extra`."""

        def log_term(j: Matrix, mean: Matrix, shape: Matrix, scaled: Matrix) -> Matrix:
            own = chance(shape * j + extra, scaled) * j**extra
            return j * np.log(mean) - mean - gammaln(j + 1) + np.log(own + 1e-300)

        mean, shape = self._poisson_mean(eta) + 1e-300, (2 - self.power) / (self.power - 1)
        scaled = y * capped_exp(-eta) * shape * mean
        return np.exp(_log_series(log_term, mean, np.sqrt(mean / (1 + shape)), mean, shape, scaled))

    def cdf(self, y: Array, eta: Array) -> Array:
        return np.minimum(np.exp(-self._poisson_mean(eta)) + self._mixed(gammainc, y, eta), 1.0)

    def survival(self, y: Array, eta: Array) -> Array:
        return self._mixed(gammaincc, y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        each = capped_exp(eta) / (self._poisson_mean(eta) + 1e-300)
        return amount * self.cdf(amount, eta) - each * self._mixed(gammainc, amount, eta, 1)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        count, shape = self._poisson_mean(eta) + 1e-300, (2 - self.power) / (self.power - 1)
        return rng.gamma(shape * counts_at(count, rng)) * capped_exp(eta) / (shape * count)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        """At a known mean."""
        return self.dispersion * self.typical**2 * (mean / self.typical) ** self.power
