"""A wider Gaussian in place of a t distribution, where only Gaussians can be integrated."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Array, Numbers
from linbayes.core.integration.mixture import t_quantile


def widening(dof: Numbers, level: float = 0.95) -> Array:
    """Return the factor on a variance that gives a Gaussian the t's interval at this level.

    It is (t quantile / normal quantile)², and has the shape of `dof`.
    """
    upper = (1 + level) / 2
    return np.square(t_quantile(upper, dof) / ndtri(upper))
