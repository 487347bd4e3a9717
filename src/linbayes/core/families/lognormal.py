"""Times or amounts whose log is Gaussian."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri_exp

from linbayes.common.arrays import Array
from linbayes.core.families.accelerated import Accelerated
from linbayes.core.families.normal import Normal

_WIDEST = 25.0  # a σ² that no row supports, past which the mean is not let grow


@dataclass(frozen=True)
class LogNormal(Accelerated, Normal):
    """The log-normal family, in which η is the log of the median."""

    def log_saturated(self, y: Array) -> Array:
        return super().log_saturated(y) - self.link(y)

    def log_moment(self, power: int) -> Array:
        return power**2 * np.minimum(self.dispersion, _WIDEST) / 2

    def share_above(self, power: int, y: Array, eta: Array) -> Array:
        return ndtr(power * np.sqrt(self.dispersion) - self.standardised(y, eta))

    def error_at(self, hazard: Array) -> Array:
        return -ndtri_exp(-hazard)
