"""What the hyperparameters are judged by: their posterior, or a likelihood.

Any family takes any criterion.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.factors.protocol import Factor
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.priors.roots import Roots
from linbayes.core.priors.scale import log_half_t


class Criterion(Protocol):
    """The meaning of θ, its prior, and the treatment of the coefficients that have no prior."""

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        """Return the prior's roots. `learned` multiplies the learned sds, and `fixed` the rest."""

    def log_prior(self, prior: LearnedPrior, theta: Matrix, log_sigma: Vector | None) -> Vector:
        """Return the log density of θ, and of the log of the dispersion's root if it is learned."""

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> Vector | float:
        """Return what the coefficients that have no prior add to the factor's log evidence."""


@dataclass(frozen=True)
class Bayes:
    """The posterior density. θ holds the logs of the sds."""

    proper_dispersion: bool = (
        True  # whether the dispersion's root is half-t, or else its log is flat
    )

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        return prior.roots(theta, learned, fixed)

    def log_prior(self, prior: LearnedPrior, theta: Matrix, log_sigma: Vector | None) -> Vector:
        if log_sigma is None:
            return prior.log_density(theta)
        if self.proper_dispersion:
            return prior.log_density(theta) + log_half_t(log_sigma)
        return prior.log_density(theta) + math.log(2)  # dσ²/σ² = 2 d log σ

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> float:
        return prior.n_flat * math.log(math.tau) / 2


class Constraint(NamedTuple):
    """A null hypothesis about one grouping's covariance, as a matrix that multiplies its root."""

    grouping: int
    matrix: Matrix


@dataclass(frozen=True)
class Reml:
    """The restricted likelihood, in which the plain coefficients are flat and integrated out.

    θ holds asinh of the sds, in units of the least that the rows could show. So an sd may be 0, and
    either sign of it fits alike.
    """

    weight: float  # of the rows
    orthant: Vector | float = 0.0  # the sign that each coordinate must have, or 0 for either
    constraint: Constraint | None = None

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        """Return the roots under any constraint. The sds are in the unit that θ gives them."""
        roots = prior.free_roots(theta, self.weight, fixed)
        if self.constraint is None:
            return roots
        grouping, matrix = self.constraint
        chosen = roots.groups[grouping]
        return roots.with_values(
            [matrix @ root.values if root is chosen else root.values for root in roots.blocks]
        )

    def log_prior(self, prior: LearnedPrior, theta: Matrix, log_sigma: Vector | None) -> Vector:
        return np.where((theta * self.orthant >= 0).all(axis=1), 0.0, -np.inf)

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> Vector | float:
        return prior.n_flat * math.log(math.tau) / 2


@dataclass(frozen=True)
class Ml(Reml):
    """The likelihood with the plain coefficients at their best. The sds are in the unit of η."""

    unit: float = 1.0
    integrated: int = 0  # how many of the first flat coordinates are as in REML all the same
    adjusted: int = 0  # how many are at their best, but cost their information (Cox and Reid)

    def profiled(self, prior: LearnedPrior) -> Indices:
        """Return the coordinates of u that are at their best, and not integrated out."""
        return _flat_coordinates(prior)[self.integrated :]

    def outside_determinant(self, prior: LearnedPrior) -> Indices:
        """Return the coordinates of u whose information doesn't count in the likelihood."""
        return _flat_coordinates(prior)[max(self.integrated, self.adjusted) :]

    def roots(self, prior: LearnedPrior, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        return super().roots(prior, theta, learned, fixed).scaled(np.full(len(theta), self.unit))

    def flat_volume(self, prior: LearnedPrior, factor: Factor) -> Vector:
        """Return minus half the log determinant of their covariance, which takes them out of A."""
        root = factor.plain_root(self.outside_determinant(prior))
        # Squares would overflow where a coefficient has no finite estimate.
        return -np.linalg.slogdet(np.linalg.qr(root.swapaxes(1, 2), mode="r"))[1]


def _flat_coordinates(prior: LearnedPrior) -> Indices:
    return np.flatnonzero(prior.predictors[0].dense.precision == 0)
