"""The likelihood of rows that each have a precision, around any family with a dispersion."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self, cast

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.families.family import AroundBase, Responses, RowTerms
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.univariate import OnePredictor, UnivariateFamily
from linbayes.core.summaries.precisions import unpacked


@dataclass(frozen=True)
class WithPrecisions(AroundBase, OnePredictor):
    """A row of precision w follows the base family, with the dispersion divided by w.

    Its responses are `packed` with their precisions. What takes no response is of precision 1.
    """

    base: OnePredictor = field(kw_only=True)

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        base = self.base.at(dispersion, curvature)
        return replace(self, dispersion=dispersion, curvature=curvature, base=base)

    def moved(self, name: str, eta: Array) -> Self:
        base = self.base.moved(name, eta)
        return replace(self, dispersion=base.dispersion, base=base)

    def _of_rows(self, y: Responses) -> tuple[OnePredictor, Responses]:
        """Return the base family at these rows' dispersions, and their responses unpacked."""
        values, precision = unpacked(y)
        assert precision is not None
        return self.base.with_precisions(precision), values

    def starting_eta(self, y: Responses) -> Vector:
        return self.base.starting_eta(unpacked(y)[0])

    def information(self, eta: Array) -> Array:
        return self.base.information(eta)

    def link_variance(self, eta: Array) -> Values:
        return self.base.link_variance(eta)

    def log_saturated(self, y: Responses) -> Array:
        family, values = self._of_rows(y)
        return family.log_saturated(values)

    def loss(self, y: Responses, eta: Array) -> Array:
        family, values = self._of_rows(y)
        return family.loss(values, eta)

    def derivatives(self, y: Responses, eta: Array) -> tuple[Array, Array]:
        family, values = self._of_rows(y)
        return family.derivatives(values, eta)

    def third(self, y: Responses, eta: Array) -> Array:
        family, values = self._of_rows(y)
        return family.third(values, eta)

    def log_density_jet(self, y: Responses, eta: Array, order: int) -> Jet:
        family, values = self._of_rows(y)
        return family.log_density_jet(values, eta, order)

    def terms(self, y: Responses, eta: Matrix, hessian: bool) -> RowTerms:
        family, values = self._of_rows(y)
        return family.terms(values, eta, hessian)

    def tilted(self, y: Responses, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        family, values = self._of_rows(y)
        return family.tilted(values, mean, variance, power)

    def excess(self, y: Responses, mean: Vector) -> tuple[Vector, Vector]:
        values, precision = unpacked(y)
        assert precision is not None
        squares, counts = cast(UnivariateFamily, self.base).excess(values, mean)
        return precision * squares, counts
