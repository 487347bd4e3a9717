"""Amounts with exact zeros and a variance of φ μ ** p: a Poisson number of gamma amounts.

The dispersion is φ for a response in units of `typical`, which keeps it nearly independent of p.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import gammainc, gammaincc

from linbayes.common.arrays import Array, Indices, Vector, capped_exp, or_one
from linbayes.core.families.family import LOG_DISPERSION, Parameter
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.links import LOG, LOGIT, Link
from linbayes.core.families.poisson import counts_at
from linbayes.core.families.response import Response
from linbayes.core.families.tweedie_series import Tail, log_saturated_density, over_amounts
from linbayes.core.families.univariate import ETA, POWER, UnivariateFamily

_MARGIN = 0.01  # between the power and 1 or 2


def power_of(eta: Array) -> Array:
    """Return the power p that a predictor stands for, which is a number or an array."""
    return 1 + _MARGIN + (1 - 2 * _MARGIN) * LOGIT.inverse(eta)


def _among(values: Values, rows: Indices) -> Array:
    """Take some rows from the last axis, unless all the rows share their values."""
    return np.asarray(values) if np.shape(values)[-1:] in ((), (1,)) else np.take(values, rows, -1)


@dataclass(frozen=True)
class Tweedie(UnivariateFamily):
    """The Tweedie family, for a power between 1 and 2."""

    power: Values = 1.5
    typical: float = 1.0
    has_given_power: bool = False  # which its predictor then doesn't move
    link: Link = field(default=LOG, kw_only=True)

    links = (LOG,)
    response = Response("amount", 0.0, requirement="an amount can't be negative.", closed=True)
    dispersion_parameter = Parameter("dispersion", 1)
    flat_dispersion = True
    costly_density = True

    def constants(self, has_low: bool, has_high: bool) -> tuple[str, ...]:
        return ("power",)

    def with_power(self, power: float) -> Self:
        return replace(self, power=float(power), has_given_power=True)

    def with_link(self, name: str) -> UnivariateFamily:
        if name == self.link.name:
            return self
        from linbayes.core.families.additive import AdditiveTweedie

        return AdditiveTweedie(power=self.power, has_given_power=self.has_given_power)

    def power_at(self, eta: Array) -> Array:
        """Return the power at each value of its predictor."""
        return self.power + 0 * eta if self.has_given_power else power_of(eta)

    def moved(self, name: str, eta: Array) -> Self:
        if name != "power":
            return super().moved(name, eta)
        if self.has_given_power:
            return self
        # A power has no formula, and one that rows share is far cheaper.
        is_shared = np.ndim(eta) and (eta == eta[..., :1]).all()
        return replace(self, power=power_of(eta[..., :1] if is_shared else eta))

    def starting_eta(self, y: Vector) -> Vector:
        return np.log((y + self.typical) / 2)

    @property
    def _shape(self) -> Values:
        """The shape of each gamma amount."""
        return (2 - self.power) / (self.power - 1)

    def _rising_and_falling(self, y: Values, eta: Array) -> tuple[Array, Array]:
        """Return μ ** (2 - p) / φ and y μ ** (1 - p) / φ, which differ by the loss's gradient."""
        eta = eta - np.log(self.typical)
        rising, falling = (capped_exp((k - self.power) * eta) / self.dispersion for k in (2, 1))
        return rising, falling * (y / self.typical)

    def _poisson_mean(self, eta: Array) -> Array:
        """Return the expected number of amounts."""
        return self._rising_and_falling(0.0, eta)[0] / (2 - self.power)

    def loss(self, y: Array, eta: Array) -> Array:
        log_y, p = np.log(or_one(y)), self.power
        gap = np.clip(eta - log_y, -300.0, 300.0)
        half = np.expm1((2 - p) * gap) + np.expm1((1 - p) * gap) * (2 - p) / (p - 1)
        return np.where(y > 0, self._poisson_mean(log_y) * half, self._poisson_mean(eta))

    def log_saturated(self, y: Array) -> Array:
        exponent, log_shape = self._exponent_and_shape(0)
        log_y = np.log(np.where(y > 0, y, self.typical))
        logs = log_saturated_density(self._log_count(exponent, log_y), log_shape).value
        return np.where(y > 0, logs - log_y, 0.0)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        rising, falling = self._rising_and_falling(y, eta)
        return rising - falling, (2 - self.power) * rising + (self.power - 1) * falling

    def third(self, y: Array, eta: Array) -> Array:
        rising, falling = self._rising_and_falling(y, eta)
        return (2 - self.power) ** 2 * rising - (self.power - 1) ** 2 * falling

    def _power_jet(self, order: int) -> Jet:
        """Return the power, with the derivatives of `power_of` in its predictor."""
        share = (self.power - 1 - _MARGIN) / (1 - 2 * _MARGIN)
        first = (1 - 2 * _MARGIN) * share * (1 - share)
        second, third = first * (1 - 2 * share), first * (1 - 6 * share * (1 - share))
        return Jet.variable(0.0, POWER, order).chain(np.asarray(self.power), first, second, third)

    def _exponent_and_shape(self, order: int) -> tuple[Jet, Jet]:
        """Return the jets of 2 - p and of the log of each amount's shape."""
        power = self._power_jet(order)
        exponent = -power + 2.0
        return exponent, exponent.log() - (power - 1.0).log()

    def _log_count(self, exponent: Jet, log_mean: Jet | Array) -> Jet:
        """Return the jet of the log of `_poisson_mean`."""
        log_dispersion = Jet.variable(np.log(self.dispersion), LOG_DISPERSION, exponent.order)
        return exponent * (log_mean - np.log(self.typical)) - (log_dispersion + exponent.log())

    def _at_zero(self, eta: Array, order: int) -> Jet:
        exponent, _ = self._exponent_and_shape(order)
        return -self._log_count(exponent, Jet.variable(eta, ETA, order)).exp()

    def _above_zero(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the jet of the saturated part less the loss.

        With m the expected number of amounts at a mean of y, α their shape and r = μ / y, the loss
        is m (r ** (2 - p) - 1 + α (r ** (1 - p) - 1)).
        """
        exponent, log_shape = self._exponent_and_shape(order)
        log_y = np.log(y)
        log_count = self._log_count(exponent, log_y)
        gap = Jet.variable(np.clip(eta - log_y, -300.0, 300.0), ETA, order)
        half = (exponent * gap).expm1() + log_shape.exp() * ((exponent - 1.0) * gap).expm1()
        return log_saturated_density(log_count, log_shape) - log_y - log_count.exp() * half

    def _among(self, rows: Indices) -> Self:
        """Return the family of some rows, which are on the last axis of its parameters."""
        dispersion, power = (_among(values, rows) for values in (self.dispersion, self.power))
        return replace(self, dispersion=dispersion, power=power)

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the jet, in which only the rows above zero need the series."""
        is_zero = y <= 0
        if not is_zero.any():
            return self._above_zero(y, eta, order)
        if y.ndim != 1 or is_zero.all():
            above_zero = self._above_zero(np.where(is_zero, self.typical, y), eta, order)
            return above_zero.only(~is_zero) + self._at_zero(eta, order).only(is_zero)
        zeros, others = np.flatnonzero(is_zero), np.flatnonzero(~is_zero)
        eta = np.broadcast_to(eta, np.broadcast(y, eta, self.dispersion, self.power).shape)
        left = self._among(zeros)._at_zero(_among(eta, zeros), order)
        right = self._among(others)._above_zero(y[others], _among(eta, others), order)
        return left.beside(right, np.argsort(np.append(zeros, others), kind="stable"))

    def information(self, eta: Array) -> Array:
        return self._rising_and_falling(0.0, eta)[0]

    def _over_amounts(self, tail: Tail, y: Array, eta: Array, moment: int = 0) -> Array:
        mean = self._poisson_mean(eta) + 1e-300
        point = y * capped_exp(-eta) * self._shape * mean  # in units of an amount's scale
        return over_amounts(tail, point, mean, self._shape, moment)

    def cdf(self, y: Array, eta: Array) -> Array:
        at_zero = np.exp(-self._poisson_mean(eta))
        return np.minimum(at_zero + self._over_amounts(gammainc, y, eta), 1.0)

    def survival(self, y: Array, eta: Array) -> Array:
        return self._over_amounts(gammaincc, y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        mean_amount = capped_exp(eta) / (self._poisson_mean(eta) + 1e-300)
        below = mean_amount * self._over_amounts(gammainc, amount, eta, 1)
        return amount * self.cdf(amount, eta) - below

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        count, shape = self._poisson_mean(eta) + 1e-300, self._shape
        return rng.gamma(shape * counts_at(count, rng)) * capped_exp(eta) / (shape * count)

    def variance(self, mean: Array, mean_square: Array) -> Array:
        """Return the variance with the mean taken as known."""
        return self.dispersion * self.typical**2 * (mean / self.typical) ** self.power
