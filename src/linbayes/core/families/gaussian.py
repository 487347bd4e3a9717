"""A Gaussian response, whose predictive distributions are closed forms. Its dispersion is σ²."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from linbayes.core.families.family import SIGMA, EvidenceDerivatives, Law, Regression, RowTerms
from linbayes.core.families.jet import Values
from linbayes.core.families.links import IDENTITY, Link
from linbayes.core.families.response import NUMBER
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, or_one

MOST_VARIANCE = 0.25  # of log σ on two degrees of freedom, at which σ² ceases to have a mean
TAILS = 1.96**2 - 1  # a variance v of log σ widens a 95% interval as exp(TAILS v) on σ² would


@dataclass(frozen=True)
class GaussianLaw:
    """A predictive mixture of Gaussian or t distributions, for the mean and for a new row."""

    mean: Vector
    of_mean: Mixture
    of_new: Mixture

    def std(self) -> Vector:
        return self.of_new.std()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.of_new.interval(level, self.mean)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.of_mean.interval(level, self.mean)

    def log_density(self, y: Vector) -> Vector:
        return self.of_new.log_density(y - self.mean)

    def quantile(self, probability: Values) -> Vector:
        return self.mean + self.of_new.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self.of_new.cdf_and_sf(y - self.mean)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self.of_new.shortfall(amount - self.mean)
        return below, below + self.mean - amount


def heteroscedastic_law(
    eta: Vector,
    spread: Mixture,
    dispersion: Array,
    log_sd_variance: Vector,
    widened: Vector | None,
    covariance: Values = 0.0,
) -> Law:
    """Return the predictive distribution of rows whose noise sd has a log-normal uncertainty.

    Where the mean's variance was `widened` by some multiple to allow for that factor, it moves
    with the factor instead. The mean moves too, by its `covariance` with log σ.
    """
    nodes, weights = hermite(5)
    dispersion = np.broadcast_to(dispersion, spread.squares.shape)
    pooled, dispersion = spread.pooled(dispersion, dispersion)
    factors = np.tile(
        capped_exp(2 * np.sqrt(log_sd_variance)[:, None] * nodes), len(pooled.weights)
    )
    pooled, noise = pooled.repeated(weights), np.repeat(dispersion, len(nodes), axis=1) * factors
    along = (covariance / or_one(np.sqrt(log_sd_variance)))[:, None]
    offsets = pooled.offsets + np.tile(along * nodes, factors.shape[1] // len(nodes))
    squares = np.maximum(pooled.squares - along**2, 0.0)
    if widened is not None:
        squares = squares * factors / widened[:, None]
    pooled = replace(pooled, offsets=offsets, squares=squares)
    return GaussianLaw(eta, spread, pooled.plus_noise(noise))


@dataclass(frozen=True)
class Gaussian(Regression):
    """The Gaussian family for routes that integrate in closed form. `Normal` serves the others."""

    dispersion: Any = 1.0  # a number or an array
    link: Link = field(default=IDENTITY, kw_only=True)

    links = (IDENTITY,)
    response = NUMBER
    spread = SIGMA

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(self, dispersion=dispersion)

    def with_precisions(self, precision: Values) -> Self:
        return self.at(self.dispersion / precision)

    def link_variance(self, eta: Array) -> Any:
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

    def law(self, eta: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        return GaussianLaw(eta, spread, spread.plus_noise(dispersion))
