"""A Gaussian response, for the routes that integrate it in closed form. Its dispersion is σ²."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.families.family import SIGMA, EvidenceDerivatives, Family, RowTerms
from linbayes.core.families.jet import Values
from linbayes.core.families.links import IDENTITY, Link
from linbayes.core.families.response import NUMBER


@dataclass(frozen=True)
class Gaussian(Family):
    """The Gaussian family without the means to integrate it by quadrature, which `Normal` has."""

    dispersion: Values = 1.0
    link: Link = field(default=IDENTITY, kw_only=True)

    links = (IDENTITY,)
    response = NUMBER
    dispersion_parameter = SIGMA

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(self, dispersion=dispersion)

    def with_precisions(self, precision: Values) -> Self:
        return self.at(self.dispersion / precision)

    def link_variance(self, eta: Array) -> Values:
        return self.dispersion

    def terms(self, y: Vector, eta: Matrix, hessian: bool) -> RowTerms:
        gradient = (eta - y) / self.dispersion
        return gradient[0] * (eta[0] - y) / 2, gradient, np.ones_like(eta) / self.dispersion

    def evidence_derivatives(self, y: Vector, eta: Array) -> EvidenceDerivatives:
        # A model that never asks for these need not load the families of one predictor.
        from linbayes.core.families.normal import Normal

        return Normal(self.dispersion).evidence_derivatives(y, eta)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return eta + np.sqrt(self.dispersion) * rng.standard_normal(eta.shape)
