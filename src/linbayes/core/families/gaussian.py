"""A Gaussian response, whose laws are closed forms. Its dispersion is the noise variance."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from linbayes.core.families.family import Family, Law, RowTerms
from linbayes.core.integration.mixture import Mixture, t_log_density
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import Array, Matrix, Vector, capped_exp, log_softmax, log_sum_exp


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

    def left_out(
        self, residuals: Vector, spread: Mixture, dispersion: Vector, removed: Any, own: Any
    ) -> tuple[Vector, Vector]:
        """Exact. `own` is each row's noise variance, as a multiple of the dispersion."""
        residual = residuals[:, None] - spread.offsets
        leverage = spread.squares / dispersion
        slack = 1 - removed * leverage
        # In a mixture, components that interpolate the rows have next to no weight.
        slack = np.where(slack > 1e-11, slack, np.nan if len(spread.weights) == 1 else 1e-11)
        errors = residual / slack
        noise, dof = dispersion, spread.dof
        with np.errstate(divide="ignore", invalid="ignore"):
            if math.isfinite(dof):
                remaining = dof * noise - removed * residual * errors
                noise, dof = np.maximum(remaining, 1e-11 * noise) / (dof - 1), dof - 1
            square = noise * (own + leverage / slack)
            densities = np.full_like(errors, np.nan)
            if dof > 0:
                densities = t_log_density(errors**2 / square, dof) - np.log(square) / 2
        if len(spread.weights) == 1:
            return errors[:, 0], densities[:, 0]
        # Without the row, each component's weight loses the density that it gave the row.
        reweighted = np.log(spread.weights) - densities
        return (np.exp(log_softmax(reweighted)) * errors).sum(axis=1), -log_sum_exp(reweighted)
