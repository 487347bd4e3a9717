"""What the scales are judged by: their posterior, or a likelihood. Any family takes any of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from linbayes.core.factors.protocol import Factor
from linbayes.core.linalg.arrays import Indices, Matrix, Vector
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.priors.roots import Roots
from linbayes.core.priors.scale import log_half_t


class Criterion(Protocol):
    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        """The two factors multiply the parts that have learned scales, and the rest."""

    def log_prior(self, prior: LearnedPrior, theta: Matrix, log_spread: Vector | None) -> Vector:
        """Of θ, and of the log of the dispersion's root where that is learned."""

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> Any:
        """What the coefficients that have no prior add to the factor's own log evidence."""


@dataclass(frozen=True)
class Bayes:
    """θ holds the logs of the scales."""

    proper_spread: bool = True  # half-t, where otherwise its log is flat

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        return prior.roots(theta, learned, fixed)

    def log_prior(self, prior: LearnedPrior, theta: Matrix, log_spread: Vector | None) -> Vector:
        if log_spread is None:
            return prior.log_density(theta)
        own = log_half_t(log_spread) if self.proper_spread else math.log(2)  # dσ²/σ² = 2 d log σ
        return prior.log_density(theta) + own

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> float:
        return prior.n_flat * math.log(math.tau) / 2


@dataclass(frozen=True)
class Reml:
    """The plain coefficients are flat and integrated out. A scale may be 0, or of either sign."""

    weight: float  # of the rows
    orthant: Vector | float = 0.0  # the signs that count, since either sign of an sd fits alike

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        return prior.free_roots(theta, self.weight, fixed)

    def log_prior(self, prior: LearnedPrior, theta: Matrix, log_spread: Vector | None) -> Vector:
        return np.where((theta * self.orthant >= 0).all(axis=1), 0.0, -np.inf)

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> Any:
        return prior.n_flat * math.log(math.tau) / 2


@dataclass(frozen=True)
class MaximumLikelihood(Reml):
    """The plain coefficients are at their best instead. Scales are in the unit of η."""

    unit: float = 1.0
    integrated: int = 0  # how many of the first flat coordinates are as in REML all the same
    adjusted: int = 0  # how many are at their best, but cost their information (Cox and Reid)

    def profiled(self, precision: Vector) -> Indices:
        return np.flatnonzero(precision == 0)[self.integrated :]

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        return prior.free_roots(theta, self.weight, fixed).scaled(np.full(len(theta), self.unit))

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> Vector:
        flat = np.flatnonzero(factor.roots.columns.precision == 0)
        root = factor.plain_root(flat[max(self.integrated, self.adjusted) :])
        # Squares would overflow where a coefficient has no finite estimate.
        return -np.linalg.slogdet(np.linalg.qr(root.swapaxes(1, 2), mode="r"))[1]
