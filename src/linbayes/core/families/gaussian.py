"""A Gaussian response, whose laws are closed forms. Its dispersion is the noise variance."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from linbayes.core.families.family import Family, Law, RowTerms
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp


@dataclass(frozen=True)
class GaussianLaw:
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

    def quantile(self, probability: Any) -> Vector:
        return self.mean + self.of_new.quantile(probability)

    def tails(self, y: Vector) -> tuple[Vector, Vector]:
        return self.of_new.tails(y - self.mean)

    def misses(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self.of_new.shortfall(amount - self.mean)
        return below, below + self.mean - amount


def uneven_law(score: Vector, spread: Mixture, dispersion: Array, log_sd_variance: Vector) -> Law:
    """Where each row's noise sd is itself uncertain, by a log-normal factor."""
    nodes, weights = hermite(5)
    dispersion = np.broadcast_to(dispersion, spread.squares.shape)
    few, dispersion = spread.pooled(dispersion, dispersion)
    factors = capped_exp(2 * np.sqrt(log_sd_variance)[:, None, None] * nodes)
    noise = (dispersion[:, :, None] * factors).reshape(len(score), dispersion.shape[1] * len(nodes))
    return GaussianLaw(score, spread, few.repeated(weights).plus_noise(noise))


@dataclass(frozen=True)
class Gaussian(Family):
    dispersion: Any = 1.0

    dispersion_name = "sigma"

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        return replace(self, dispersion=dispersion)

    def link_variance(self, scores: Array) -> Any:
        return self.dispersion

    def terms(self, y: Vector, scores: Matrix, hessian: bool) -> RowTerms:
        slope = (scores - y) / self.dispersion
        return slope[0] * (scores[0] - y) / 2, slope, np.ones_like(scores) / self.dispersion

    def law(self, score: Vector, spread: Mixture, dispersion: Array, *, plug_in: bool) -> Law:
        return GaussianLaw(score, spread, spread.plus_noise(dispersion))
