"""What every prior with a learned scale has, and the half-t prior on such a scale."""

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
    """The density of the log of a half-t(3) variable."""
    return math.log(2) + t_log_density(capped_exp(2 * log_scale), 3.0) + log_scale


class ScalePrior(Protocol):
    """Its θ has a row for each node."""

    @property
    def is_sd(self) -> Mask:
        """For each of its coordinates: a standard deviation, or else a correlation."""

    def log_density(self, theta: Matrix) -> Vector: ...

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> Root:
        """θ holds logs of sds, in `unit`. What has no learned scale is multiplied by `fixed`."""

    def resolution(self, weight: float) -> float:
        """About the least ratio to the noise sd that rows of this weight could show."""

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> Root:
        """θ holds asinh of the entries of a Cholesky factor, so that a scale can be exactly 0."""
