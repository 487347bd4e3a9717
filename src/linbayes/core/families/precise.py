"""The likelihood of rows that each have a precision, around any family with a dispersion."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

from linbayes.core.families.family import RowTerms
from linbayes.core.families.scalar import OnePredictor, Scalar
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.summaries.precisions import unpacked

_SHARED = (
    "response",
    "link",
    "spread",
    "log_concave",
    "of_times",
    "flat_spread",
    "learns_bases",
)


@dataclass(frozen=True)
class WithPrecisions(OnePredictor):
    """A row of precision w follows the base family, with the dispersion divided by w.

    Its responses are `packed` with their precisions. What takes no response is of precision 1.
    """

    base: OnePredictor = field(kw_only=True)

    def __post_init__(self) -> None:
        for name in _SHARED:
            object.__setattr__(self, name, getattr(self.base, name))

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        base = self.base.at(dispersion, curvature)
        return replace(self, dispersion=dispersion, curvature=curvature, base=base)

    def moved(self, name: str, eta: Array) -> Self:
        base = self.base.moved(name, eta)
        return replace(self, dispersion=base.dispersion, base=base)

    def of_rows(self, y: Any) -> tuple[OnePredictor, Any]:
        values, precision = unpacked(y)
        return self.base.with_precisions(precision), values

    def starting_eta(self, y: Any) -> Vector:
        return self.base.starting_eta(unpacked(y)[0])

    def information(self, eta: Array) -> Array:
        return self.base.information(eta)

    def link_variance(self, eta: Array) -> Any:
        return self.base.link_variance(eta)

    def log_saturated(self, y: Any) -> Any:
        family, values = self.of_rows(y)
        return family.log_saturated(values)

    def loss(self, y: Any, eta: Array) -> Array:
        family, values = self.of_rows(y)
        return family.loss(values, eta)

    def derivatives(self, y: Any, eta: Array) -> tuple[Array, Array]:
        family, values = self.of_rows(y)
        return family.derivatives(values, eta)

    def third(self, y: Any, eta: Array) -> Array:
        family, values = self.of_rows(y)
        return family.third(values, eta)

    def terms(self, y: Any, eta: Matrix, hessian: bool) -> RowTerms:
        family, values = self.of_rows(y)
        return family.terms(values, eta, hessian)

    def tilted(self, y: Any, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        family, values = self.of_rows(y)
        return family.tilted(values, mean, variance, power)

    def excess(self, y: Any, mean: Vector) -> tuple[Vector, Vector]:
        values, precision = unpacked(y)
        assert precision is not None
        squares, counts = cast(Scalar, self.base).excess(values, mean)
        return precision * squares, counts
