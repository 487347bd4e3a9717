"""This module says what a hyperparameter is, and what a term's prior with hyperparameters gives."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from linbayes.common.arrays import Array, Mask, Matrix, Vector, capped_exp
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.priors.roots import Root


def log_half_t(log_scale: Array) -> Array:
    """Return the log density of log s, where s is half-t with 3 degrees of freedom and scale 1.

    That is log 2 + log t₃(s) + log s, whose last term is the Jacobian.
    """
    return math.log(2) + t_log_density(capped_exp(2 * log_scale), 3.0) + log_scale


class Hyperparameter(Protocol):
    """One number that a term's prior depends on, and that is learned from the rows.

    Searches and integrals work on its coordinate θ, which ranges over all real numbers. They start
    near 0, so θ = 0 must stand for a typical value.
    """

    @property
    def name(self) -> str: ...

    @property
    def is_sd(self) -> bool:
        """Whether it is a standard deviation, whose unit is that of the linear predictor.

        θ is then its log, but for a constant. In a classical search it is a multiple of sinh θ.
        """

    def log_density(self, theta: Vector) -> Vector:
        """Return the log density of its coordinate under its hyperprior."""


class HierarchicalPrior(ABC):
    """A Gaussian prior on one term's coefficients, given hyperparameters θ that are learned.

    θ is (nodes, hyperparameters), where a node is one value at which the prior is wanted.
    """

    @property
    @abstractmethod
    def hyperparameters(self) -> Sequence[Hyperparameter]:
        """One for each column of θ."""

    @cached_property
    def is_sd(self) -> Mask:
        return np.array([parameter.is_sd for parameter in self.hyperparameters], dtype=bool)

    def log_density(self, theta: Matrix) -> Vector:
        """Return the log density of the hyperprior at each node, for independent coordinates."""
        total = np.zeros(len(theta))
        for parameter, coordinate in zip(self.hyperparameters, theta.T, strict=True):
            total += parameter.log_density(coordinate)
        return total

    @abstractmethod
    def root(self, theta: Matrix, unit: float, fixed: Vector) -> Root:
        """Return a root of the prior covariance at each node, where an sd is unit × exp(θ).

        The sds of coefficients that have no learned scale are multiplied by `fixed`.
        """

    @abstractmethod
    def resolution(self, weight: float) -> float:
        """Return about the least sd, over that of the noise, that rows of this weight can show."""

    @abstractmethod
    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> Root:
        """Return the root in the coordinates of a classical search, where an sd can be exactly 0.

        An sd, or a diagonal entry of a Cholesky factor, is then resolution × sinh(θ).
        """
