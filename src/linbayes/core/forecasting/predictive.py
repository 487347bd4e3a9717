"""The distribution of a series at later times, which is a mixture over equally probable nodes.

The arrays of a mixture are (nodes, times). A mean on the log scale is infinite under a t
distribution, and would be all far tail under a wide Gaussian. So the distribution has limits: no
value lies beyond an end of the 95% interval by more than three times that end's distance from the
median. Means, quantiles, expected costs and draws all keep to them. That takes 0.5% from the mean
of a lognormal whose log has an sd of 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import betainc, expit, ndtr, ndtri, stdtr, stdtrit

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Numbers, Vector, or_one
from linbayes.core.forecasting.scales import restored, transformed
from linbayes.core.integration.roots import least_whole, rising_root

_BEYOND_END = 3.0
_MOST_STRETCH = 1.5
_SCORES = np.linspace(-4.5, 4.5, 91)  # normal scores, for the trapezoid rule over one node
_MASSES = np.exp(-(_SCORES**2) / 2) / np.sum(np.exp(-(_SCORES**2) / 2))
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()


class Forecast(Protocol):
    """The part of a `Predictive` that forecasts have. Each vector has an entry for each time."""

    @property
    def mean(self) -> Vector: ...

    def quantile(self, probability: Numbers) -> Vector: ...

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Return E max(amount - Y, 0) and E max(Y - amount, 0)."""


@dataclass(frozen=True)
class ScaledForecast:
    """At each node, the response over `unit` has a t distribution on that node's scale."""

    is_open: Mask
    centres: Matrix
    sds: Matrix
    dof: float
    scales: Indices  # (nodes, 1)
    unit: float
    tidied: Callable[[Array], Array]  # a rounding or a floor, which keeps the order of values
    # The mean that the rows' own residuals give, by Duan's smearing. A few skewed rows are far from
    # Gaussian on any scale, so the distribution is stretched or shrunk to have it.
    smeared: Vector | None = None

    def _raw_quantile(self, probability: Numbers) -> Vector:
        """Solve for it from the median of the nodes' own quantiles, in the unit of their spread."""
        probabilities = np.broadcast_to(probability, self.is_open.shape)
        z, t = ndtri(probabilities), stdtrit(self.dof, probabilities)
        around = self.centres + self.sds * (t + np.array([-0.5, 0.0, 0.5])[:, None, None])
        below, start, above = np.median(restored(around, self.scales), axis=1)
        spread = above - below

        def miss(x: Vector, times: Indices) -> Vector:
            on_scales = transformed(start[times] + spread[times] * x, self.scales)
            scores = (on_scales - self.centres[:, times]) / self.sds[:, times]
            sign = np.where(z[times] > 0, -1.0, 1.0)  # so that the nearer tail is summed
            tail = stdtr(self.dof, sign * scores).mean(axis=0)
            return sign * ndtri(np.clip(tail, 1e-300, 1 - 1e-16)) - z[times]

        return start + spread * rising_root(miss, np.zeros(len(z)))

    @cached_property
    def _usual(self) -> dict[float, Vector]:
        return {probability: self._raw_quantile(probability) for probability in (0.025, 0.5, 0.975)}

    @cached_property
    def _limits(self) -> Matrix:
        """The least and the greatest value over the unit: (2, times)."""
        ends = np.array([self._usual[0.025], self._usual[0.975]])
        return ends + _BEYOND_END * (ends - self._usual[0.5])

    def quantile(self, probability: Numbers) -> Vector:
        values = self._usual.get(round(probability, 15)) if isinstance(probability, float) else None
        if values is None:
            values = np.clip(self._raw_quantile(probability), *self._limits)
        return self.tidied(self.units * values) * self.is_open

    @cached_property
    def _values(self) -> Array:
        """The response over the unit, at each node and normal score: (nodes, times, scores)."""
        t = np.sign(_SCORES) * -stdtrit(self.dof, ndtr(-np.abs(_SCORES)))
        on_scales = self.centres[:, :, None] + self.sds[:, :, None] * t
        values = restored(on_scales, self.scales[:, :, None])
        return np.clip(values, *self._limits[:, :, None])

    def _floored_in(self, units: Vector) -> Array:
        """Return the responses, not below any floor. Rounding so few would only add noise."""
        return np.maximum(units[:, None] * self._values, self.tidied(np.array(-np.inf)))

    @cached_property
    def units(self) -> Vector:
        """The unit at each time."""
        units = np.full(len(self.is_open), self.unit)
        if self.smeared is None:
            return units
        for _ in range(3):  # since a floor doesn't move with the unit
            units *= self.smeared / or_one(self._floored_in(units).mean(axis=0) @ _MASSES)
            units = np.clip(units, self.unit / _MOST_STRETCH, self.unit * _MOST_STRETCH)
        return units

    @property
    def limits(self) -> Matrix:
        return self.units * self._limits

    @cached_property
    def _floored(self) -> Array:
        return self._floored_in(self.units) * self.is_open[:, None]

    @property
    def mean(self) -> Vector:
        return self._floored.mean(axis=0) @ _MASSES

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        too_many = np.maximum(amount[:, None] - self._floored, 0.0).mean(axis=0) @ _MASSES
        return too_many, np.maximum(too_many + self.mean - amount, 0.0)


@dataclass(frozen=True)
class IntermittentForecast:
    """The response is 0, or with some chance at each time has the distribution `sizes`."""

    chances: Vector
    sizes: Forecast

    @staticmethod
    def of(centres: Matrix, sds: Matrix, sizes: Forecast) -> IntermittentForecast:
        """Make it from the Gaussian log odds at each node."""
        chances = _WEIGHTS @ expit(centres + sds * _POINTS[:, None, None]).mean(axis=1)
        return IntermittentForecast(np.maximum(chances, 1e-300), sizes)

    @property
    def mean(self) -> Vector:
        return self.chances * self.sizes.mean

    def quantile(self, probability: Numbers) -> Vector:
        among_sizes = 1 - (1 - probability) / self.chances
        return np.where(among_sizes > 0, self.sizes.quantile(np.maximum(among_sizes, 1e-9)), 0.0)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        too_many, too_few = self.sizes.partial_expectations(amount)
        return self.chances * too_many + (1 - self.chances) * amount, self.chances * too_few


@dataclass(frozen=True)
class CountForecast:
    """At each node, the count is negative binomial about exp(η), and η is Gaussian."""

    is_open: Mask
    centres: Matrix
    sds: Matrix
    sizes: Matrix  # θ: (nodes, 1)

    @cached_property
    def largest_etas(self) -> Vector:
        """The limit at each time, which is put on the count's mean."""
        upper = np.quantile(self.centres + 1.96 * self.sds, 0.75, axis=0)
        upper = np.maximum(upper, self.centres.max(axis=0))
        return np.clip(upper + np.log(1 + _BEYOND_END), 0.0, 50.0)

    @cached_property
    def _etas(self) -> Array:
        """η at each point of the quadrature, node and time."""
        return np.minimum(self.centres + self.sds * _POINTS[:, None, None], self.largest_etas)

    def _cdf(self, y: Vector, times: Indices | slice, more_size: int = 0) -> Array:
        chance = expit(np.log(self.sizes) - self._etas[:, :, times])
        return np.where(y < 0, 0.0, betainc(self.sizes + more_size, np.maximum(y, 0) + 1, chance))

    def _averaged(self, values: Array) -> Vector:
        return _WEIGHTS @ values.mean(axis=1)

    @property
    def mean(self) -> Vector:
        return self._averaged(np.exp(self._etas)) * self.is_open

    def quantile(self, probability: Numbers) -> Vector:
        z = ndtri(np.broadcast_to(probability, self.is_open.shape))
        mean = self._averaged(np.exp(self._etas))
        spread = np.sqrt(mean + mean**2 * np.mean(self.sds**2 + 1 / self.sizes, axis=0)) / (
            1 + mean
        )

        def miss(y: Vector, times: Indices) -> Vector:
            below = self._averaged(self._cdf(y, times))
            return ndtri(np.clip(below, 1e-300, 1 - 1e-16)) - z[times]

        spread = np.clip(spread, 0.1, 1.0)
        return least_whole(miss, np.log(mean + 0.5) + spread * z, spread) * self.is_open

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        """Use E[Y; Y ≤ a] = μ F(a - 1), where F has a size of θ + 1 and the same odds."""
        whole, every = np.floor(amount), slice(None)
        below = np.exp(self._etas) * self._cdf(whole - 1, every, more_size=1)
        too_many = self._averaged(amount * self._cdf(whole, every) - below) * self.is_open
        return too_many, np.maximum(too_many + self.mean - amount, 0.0)
