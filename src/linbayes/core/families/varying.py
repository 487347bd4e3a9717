"""Any family, with predictors for its other parameters: `noise=`, and a Tweedie power."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from linbayes.core.families.family import SIGMA, Family
from linbayes.core.families.jet import Jet
from linbayes.core.families.joint import STEP, Compound
from linbayes.core.families.normal import Normal
from linbayes.core.families.precise import WithPrecisions
from linbayes.core.families.scalar import OnePredictor
from linbayes.core.linalg.arrays import Array


@dataclass(frozen=True)
class Varying(Compound):
    """Derivatives in those parameters are by differences, except for Gaussian noise."""

    family: OnePredictor
    names: tuple[str, ...] = ()

    @property
    def base(self) -> OnePredictor:
        return self.family

    @property
    def n_predictors(self) -> int:
        return 1 + len(self.names)

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        return replace(self, family=self.family.at(dispersion), curvature=curvature)

    def for_responses(self, y: Any) -> Family:
        return replace(self, family=self.family.for_responses(y))  # type: ignore[arg-type]

    def scalar(self, eta: Array) -> Any:
        found = self.family
        for name, own in zip(self.names, eta[1:], strict=False):
            found = found.moved(name, own)
        return found

    def reach(self, eta: Array) -> Any:
        return np.sqrt(self.scalar(eta).dispersion) if self.spread is SIGMA else 1.0

    def starting_eta(self, y: Any) -> Array:
        return np.array([self.family.starting_eta(y), *(np.zeros(len(y)) for _ in self.names)])

    def log_saturated(self, y: Any) -> Any:
        return np.zeros(len(y)) if self.names else self.family.log_saturated(y)

    def _value(self, y: Any, eta: Array) -> Array:
        family = self.scalar(eta)
        return (family.log_saturated(y) if self.names else 0.0) - family.loss(y, eta[0])

    @property
    def is_gaussian(self) -> bool:
        family = self.family.base if isinstance(self.family, WithPrecisions) else self.family
        return isinstance(family, Normal) and self.names == ("noise",)

    def _gaussian_jet(self, y: Array, eta: Array) -> Jet:
        family, y = self.scalar(eta).of_rows(y)
        error, precision = self.link(y) - eta[0], 1 / family.dispersion
        slope = error * precision
        square = error * slope
        second = {(0, 0): -precision, (1, 1): -2 * square, (0, 1): -2 * slope}
        return Jet(family.log_saturated(y) - square / 2, {0: slope, 1: square - 1}, second)

    def skew(self, y: Any, eta: Array, covariances: Array) -> Array:
        if not self.is_gaussian:
            return super().skew(y, eta, covariances)
        family, y = self.scalar(eta).of_rows(y)
        error, precision = self.link(y) - eta[0], 1 / family.dispersion
        of_mean, mixed, of_noise = (covariances[..., j, k] for j, k in ((0, 0), (0, 1), (1, 1)))
        in_mean = mixed + error * of_noise
        return -4 * precision * np.array([in_mean, of_mean / 2 + error * (mixed + in_mean)])

    def log_density(self, y: Any, eta: Array, derivatives: bool) -> Jet:
        if derivatives and self.is_gaussian:
            return self._gaussian_jet(y, eta)
        value, further = self._value(y, eta), range(1, self.n_predictors)
        if not derivatives:
            return Jet(value)
        slope, bend = self.scalar(eta).derivatives(y, eta[0])
        first, second = {0: -slope}, {(0, 0): -bend}

        def along(*places: int) -> list[Array]:
            direction = np.isin(np.arange(len(eta)), places).reshape(-1, *[1] * (eta.ndim - 1))
            return [eta + STEP * count * direction for count in (1, -1, 2, -2)]

        for at in further:
            moved = along(at)
            values = [self._value(y, each) for each in moved]
            first[at], second[at, at] = _slope(*values), _bend(value, *values)
            second[0, at] = -_slope(*(self.scalar(e).derivatives(y, e[0])[0] for e in moved))
        for j, k in combinations(further, 2):
            both = _bend(value, *(self._value(y, each) for each in along(j, k)))
            second[j, k] = (both - second[j, j] - second[k, k]) / 2
        return Jet(value, first, second)

    def mean(self, eta: Array) -> Array:
        return self.link.inverse(
            eta[0] + self.scalar(eta).mean_shift() if self.of_times else eta[0]
        )

    def moments(self, eta: Array) -> tuple[Array, Array]:
        mean = self.mean(eta)
        return mean, self.scalar(eta).variance(mean, mean**2)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.scalar(eta).simulated(eta[0], rng)

    def cdf(self, y: Array, eta: Array) -> Array:
        return self.scalar(eta).cdf(y, eta[0])

    def survival(self, y: Array, eta: Array) -> Array:
        return self.scalar(eta).survival(y, eta[0])

    def shortfall(self, amount: Array, eta: Array) -> Array:
        return self.scalar(eta).shortfall(amount, eta[0])


def _slope(up: Array, down: Array, far_up: Array, far_down: Array) -> Array:
    return (8 * (up - down) - (far_up - far_down)) / (12 * STEP)


def _bend(middle: Array, up: Array, down: Array, far_up: Array, far_down: Array) -> Array:
    return (16 * (up + down) - (far_up + far_down) - 30 * middle) / (12 * STEP**2)
