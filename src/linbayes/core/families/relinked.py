"""A family under another link than its own. It keeps its formulas, by the chain rule."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linbayes.common.arrays import Array
from linbayes.core.families.family import Parameter, Responses
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.links import Link
from linbayes.core.families.response import Response
from linbayes.core.families.univariate import ETA, UnivariateFamily


@dataclass(frozen=True)
class Relinked(UnivariateFamily):
    """The `base` family, whose own predictor is a function of η."""

    base: UnivariateFamily = field(kw_only=True)

    @abstractmethod
    def inner_terms(self, eta: Array) -> list[Array]:
        """Return the base family's predictor, and its first three derivatives in η."""

    def inner(self, eta: Array) -> Array:
        """Return the base family's predictor."""
        return self.inner_terms(eta)[0]

    @property
    def links(self) -> tuple[Link, ...]:
        return (self.link,)

    @property
    def response(self) -> Response:
        return self.base.response

    @property
    def dispersion_parameter(self) -> Parameter | None:
        return self.base.dispersion_parameter

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(
            self, dispersion=dispersion, curvature=curvature, base=self.base.at(dispersion)
        )

    def loss(self, y: Responses, eta: Array) -> Array:
        return self.base.loss(y, self.inner(eta))

    def log_saturated(self, y: Responses) -> Array:
        return self.base.log_saturated(y)

    def derivatives(self, y: Responses, eta: Array) -> tuple[Array, Array]:
        inner, slope, bend, _ = self.inner_terms(eta)
        first, second = self.base.derivatives(y, inner)
        return first * slope, second * slope**2 + first * bend

    def third(self, y: Responses, eta: Array) -> Array:
        inner, slope, bend, twist = self.inner_terms(eta)
        first, second = self.base.derivatives(y, inner)
        return self.base.third(y, inner) * slope**3 + 3 * second * slope * bend + first * twist

    def log_density_jet(self, y: Responses, eta: Array, order: int) -> Jet:
        """Return the base family's jet, with each derivative in its predictor taken to η."""
        inner = self.inner_terms(eta)
        of_base = self.base.log_density_jet(y, inner[0], order)
        derivatives = {key: d for key, d in of_base.derivatives.items() if ETA not in key}
        mixed = (key for key in of_base.derivatives if ETA in key)
        for others in dict.fromkeys(tuple(v for v in key if v != ETA) for key in mixed):
            left = order - len(others)
            outer = (of_base.derivative(*sorted([*others, *[ETA] * n])) for n in range(1, left + 1))
            in_eta = Jet.variable(eta, ETA, left).chain(*inner).chain(eta, *outer)
            derivatives |= {tuple(sorted(others + k)): d for k, d in in_eta.derivatives.items()}
        return Jet(of_base.value, derivatives, order)

    def cdf(self, y: Array, eta: Array) -> Array:
        return self.base.cdf(y, self.inner(eta))

    def survival(self, y: Array, eta: Array) -> Array:
        return self.base.survival(y, self.inner(eta))

    def shortfall(self, amount: Array, eta: Array) -> Array:
        return self.base.shortfall(amount, self.inner(eta))

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return self.base.variance(mean, mean_square)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.base.simulated(self.inner(eta), rng)
