"""This module holds the protocol of a prior with hyperparameters, and the half-t prior on an sd."""

from __future__ import annotations

import math
from typing import Protocol

from linbayes.core.integration.mixture import t_log_density
from linbayes.core.linalg.arrays import (
    Array,
    Mask,
    Matrix,
    Vector,
    capped_exp,
)
from linbayes.core.priors.roots import Root


def log_half_t(log_scale: Array) -> Array:
    """Return the log density of log s, where s is half-t with 3 degrees of freedom and scale 1.

    That is log 2 + log t₃(s) + log s, whose last term is the Jacobian.
    """
    return math.log(2) + t_log_density(capped_exp(2 * log_scale), 3.0) + log_scale


class ScalePrior(Protocol):
    """A Gaussian prior on one term's coefficients, given hyperparameters θ that are learned.

    θ is (nodes, hyperparameters), where a node is one value at which the prior is wanted.
    """

    @property
    def is_sd(self) -> Mask:
        """Mark the hyperparameters that are standard deviations. The others are correlations."""

    def log_density(self, theta: Matrix) -> Vector:
        """Return the log density of the hyperprior at each node."""

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> Root:
        """Return a root of the prior covariance at each node, where an sd is unit × exp(θ).

        The sds of coefficients that have no learned scale are multiplied by `fixed`.
        """

    def resolution(self, weight: float) -> float:
        """Return about the least sd, over that of the noise, that rows of this weight can show."""

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> Root:
        """Return the root in the coordinates of a classical search, where an sd can be exactly 0.

        An sd, or a diagonal entry of a Cholesky factor, is then resolution × sinh(θ).
        """
