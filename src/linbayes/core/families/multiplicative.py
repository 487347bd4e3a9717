"""Measurements under the log link: the terms multiply the mean, and the noise is added to it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Vector, capped_exp
from linbayes.core.families.family import Responses
from linbayes.core.families.links import IDENTITY, LOG, Link
from linbayes.core.families.relinked import Relinked

_LEAST_START = 0.1  # of the typical mean


@dataclass(frozen=True)
class Multiplicative(Relinked):
    """The `base` family, whose own predictor is its mean, under the log link.

    A response may be 0 or below, as its noise has the same sd whatever the mean.
    """

    link: Link = field(default=LOG, kw_only=True)
    typical: float = field(default=1.0, kw_only=True)  # the mean response

    log_concave = False
    flat_dispersion = True

    @property
    def dispersion_unit(self) -> float:
        return self.typical

    def in_units(self, unit: float) -> Self:
        return replace(self, typical=unit).at(unit**2)

    def inner_terms(self, eta: Array) -> list[Array]:
        return [capped_exp(eta)] * 4

    def information(self, eta: Array) -> Array:
        mean = self.inner(eta)
        return self.base.information(mean) * mean * mean

    def link_variance(self, eta: Array) -> Array:
        log_noise = np.log(self.base.link_variance(eta))
        return np.asarray(np.logaddexp(0.0, log_noise - 2 * eta))

    def irls(self, y: Responses, eta: Array) -> tuple[Array, Array]:
        mean = self.inner(eta)
        first, second = self.base.irls(y, mean)
        return first * mean, second * mean * mean + np.maximum(first * mean, 0.0)

    def starting_eta(self, y: Responses) -> Vector:
        return np.log(np.maximum(y, _LEAST_START * self.typical))

    def rough_scale(self, eta: Vector, variance: Vector) -> tuple[Link, Vector, Vector]:
        median = self.inner(eta)
        return IDENTITY, median, np.sqrt(median**2 * variance + self.base.link_variance(median))
