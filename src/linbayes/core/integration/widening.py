"""A Gaussian in place of a t law, where only Gaussians can be integrated."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from linbayes.core.integration.mixture import t_quantile


def widening(dof: Any, level: float = 0.95) -> Any:
    """Return the factor on a variance that gives a Gaussian the t law's interval at this level."""
    upper = (1 + level) / 2
    return np.square(t_quantile(upper, dof) / ndtri(upper))
