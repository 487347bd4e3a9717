"""Amounts with exact zeros and a variance of φ μ ** p: a Poisson number of gamma amounts.

The dispersion is φ for a response in units of `typical`, which keeps it nearly independent of p.
The density is a series over the number of amounts (Dunn and Smyth, 2005).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import gammainc, gammaincc, gammaln

from linbayes.common.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    capped_exp,
    log_sum_exp,
    or_one,
    runs,
)
from linbayes.core.families.family import LOG_DISPERSION, Parameter
from linbayes.core.families.jet import Jet, Values, partials
from linbayes.core.families.links import LOG, LOGIT, Link
from linbayes.core.families.log_gamma import log_gamma
from linbayes.core.families.poisson import counts_at
from linbayes.core.families.response import Response
from linbayes.core.families.univariate import ETA, POWER, UnivariateFamily

_MARGIN = 0.01  # between the power and 1 or 2
_REACH = 7.5  # sds of the number of amounts, beyond which terms are below rounding
_STEPS_IN_SD = 1.25  # at which the trapezoid rule sums a bell-shaped series to 1e-13


def power_of(eta: Array) -> Array:
    """Return the power p that a predictor stands for, which is a number or an array."""
    return 1 + _MARGIN + (1 - 2 * _MARGIN) * LOGIT.inverse(eta)


def _series_terms(mean: Vector, shape: Vector) -> Iterator[tuple[Indices, Matrix, Vector]]:
    """Yield some rows, the numbers of amounts j that matter in each, and the log of their step.

    The j have shape (rows, terms). Far from j = 1 the terms are smooth, so only every so many of
    them is needed.
    """
    width = np.sqrt(mean / (1 + shape))
    peak = np.nan_to_num(np.minimum(mean, 1e14))
    reach = _REACH * np.sqrt(peak) + 8
    step = np.where(peak > reach, np.fmax(width / _STEPS_IN_SD, 1.0), 1.0)
    first = np.maximum(np.floor(peak - reach), 1.0)
    counts = 8 * np.ceil((peak + reach - first) / step / 8).astype(np.intp)
    for count in np.unique(counts):
        for rows in runs(np.flatnonzero(counts == count), 2**16 // count):
            yield rows, first[rows, None] + step[rows, None] * np.arange(count), np.log(step[rows])


def _log_series(log_term: Callable[..., Matrix], mean: Array, shape: Values, *more: Array) -> Array:
    """Return the log of the sum over j = 1, 2, ... of exp(log_term(j, mean, shape, *more))."""
    arguments = np.broadcast_arrays(mean, shape, *more)
    flat = [argument.ravel() for argument in arguments]
    logs = np.empty(len(flat[0]))
    for rows, j, log_step in _series_terms(flat[0], flat[1]):
        logs[rows] = log_sum_exp(log_term(j, *(values[rows, None] for values in flat))) + log_step
    return logs.reshape(arguments[0].shape)


def _log_saturated_term(j: Matrix, mean: Matrix, shape: Matrix) -> Matrix:
    """Return log(y × the density of j amounts that total y), in a row whose mean is y."""
    gamma = shape * (j * np.log(shape * mean) - mean) - gammaln(shape * j)
    return j * np.log(mean) - mean - gammaln(j + 1) + gamma


def _log_saturated_jet(log_mean: Jet, log_shape: Jet) -> Jet:
    """Return the log of the sum of `_log_saturated_term`, from jets of vectors of one length.

    Its derivatives are cumulants of the terms' own derivatives, with the terms as weights.
    """
    mean, shape = log_mean.exp(), log_shape.exp()
    per_amount = log_mean + shape * (log_shape + log_mean)
    constant = mean * (shape + 1.0)
    size, order = len(mean.value), mean.order
    value = np.empty(size)
    derivatives = {key: np.zeros(size) for key in partials((LOG_DISPERSION, POWER), order)}
    for rows, j, log_step in _series_terms(mean.value, shape.value):
        term = _column(per_amount, rows) * j - _column(constant, rows)
        term = term - log_gamma(_column(shape, rows) * j) - gammaln(j + 1)
        top = term.value.max(axis=1)
        total = (term - top[:, None]).exp().mapped(lambda terms: np.sum(terms, axis=1)).log()
        value[rows] = total.value + top + log_step
        for key, derivative in total.derivatives.items():
            derivatives[key][rows] = derivative
    return Jet(value, derivatives, order)


def _column(jet: Jet, rows: Indices) -> Jet:
    return jet.mapped(lambda values: np.asarray(values)[rows, None])


@dataclass(frozen=True)
class Tweedie(UnivariateFamily):
    """The Tweedie family, for a power between 1 and 2."""

    power: Values = 1.5
    typical: float = 1.0
    link: Link = field(default=LOG, kw_only=True)

    links = (LOG,)
    response = Response("amount", 0.0, requirement="an amount can't be negative.", closed=True)
    dispersion_parameter = Parameter("dispersion", 1)
    flat_dispersion = True
    costly_density = True

    def constants(self, has_low: bool, has_high: bool) -> tuple[str, ...]:
        return ("power",)

    def moved(self, name: str, eta: Array) -> Self:
        return replace(self, power=power_of(eta)) if name == "power" else super().moved(name, eta)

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
        log_y = np.log(np.where(y > 0, y, self.typical))
        logs = _log_series(_log_saturated_term, self._poisson_mean(log_y) + 1e-300, self._shape)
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

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the jet of the saturated part less the loss.

        With m(μ) the expected number of amounts and α their shape, the loss is m(μ) at y = 0.
        Elsewhere it is m(μ) + α m(μ) y / μ - (1 + α) m(y).
        """
        power = self._power_jet(order)
        exponent = -power + 2.0
        log_exponent = exponent.log()
        log_shape = log_exponent - (power - 1.0).log()
        log_scale = Jet.variable(np.log(self.dispersion), LOG_DISPERSION, order) + log_exponent
        log_y = np.log(np.where(y > 0, y, self.typical))
        log_mu = Jet.variable(eta, ETA, order)
        log_count = exponent * (log_mu - np.log(self.typical)) - log_scale
        log_count_at_y = exponent * (log_y - np.log(self.typical)) - log_scale
        above_zero = (log_shape + log_count - log_mu + log_y).exp()
        above_zero -= log_count_at_y.exp() * (log_shape.exp() + 1.0)
        loss = (log_count.exp() + above_zero.only(y > 0)).with_value(self.loss(y, eta))

        positive = np.broadcast_to(y > 0, log_count_at_y.value.shape)

        def gathered(values: Values) -> Vector:
            return np.broadcast_to(values, positive.shape)[positive]

        def scattered(values: Values) -> Array:
            of_all = np.zeros(positive.shape)
            of_all[positive] = values
            return of_all

        log_count_at_y = log_count_at_y.with_value(np.maximum(log_count_at_y.value, -690.0))
        series = _log_saturated_jet(log_count_at_y.mapped(gathered), log_shape.mapped(gathered))
        return (series - gathered(log_y)).mapped(scattered) - loss

    def information(self, eta: Array) -> Array:
        return self._rising_and_falling(0.0, eta)[0]

    def _over_amounts(
        self, tail: Callable[[Array, Array], Array], y: Array, eta: Array, moment: int = 0
    ) -> Array:
        """Sum a gamma `tail` at y over the number of amounts j ≥ 1, weighted by its probability.

        With a `moment` of 1, the gamma's shape is one more and the weight has a factor j.
        """

        def log_term(j: Matrix, mean: Matrix, shape: Matrix, scaled: Matrix) -> Matrix:
            given_j = tail(shape * j + moment, scaled) * j**moment
            return j * np.log(mean) - mean - gammaln(j + 1) + np.log(given_j + 1e-300)

        mean = self._poisson_mean(eta) + 1e-300
        scaled = y * capped_exp(-eta) * self._shape * mean
        return np.exp(_log_series(log_term, mean, self._shape, scaled))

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
