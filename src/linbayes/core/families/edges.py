"""Links that reach an end of the mean's range at a finite η, and what their formulas share.

Past that edge the mean stays at its end, so no prediction is impossible. The corner is rounded by
averaging over a tiny Gaussian, which keeps a log likelihood smooth, finite and as concave as it
was. A mean under any Gaussian η is then the same closed form, with a larger sd.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np
from scipy.special import erfcx, log_ndtr

from linbayes.common.arrays import Array, Mask
from linbayes.core.families.jet import Values

EXACT_FROM = 8.0  # sds of the rounding from an edge, past which it changes no digit
_FAR, _FRACTION_TERMS = 20.0, 10  # past that z, so many terms of the fraction reach rounding


class Edged(ABC):
    """A link under which a coefficient has its meaning only where η is within `edges`."""

    @property
    @abstractmethod
    def edges(self) -> tuple[float, float]:
        """The least and the greatest η at which the mean still moves."""

    @property
    @abstractmethod
    def rounding(self) -> float:
        """The sd of the Gaussian that rounds the corners."""

    def held_inside(self, eta: Array) -> Array:
        """Return the nearest values at which the link is exactly the textbook's."""
        (low, high), margin = self.edges, (EXACT_FROM + 1) * self.rounding
        return np.clip(eta, low + margin, high - margin)

    def depth(self, eta: Array) -> Array:
        """Return the distance to the nearer edge, which is negative past it."""
        return np.minimum(eta - self.edges[0], self.edges[1] - eta)

    def is_inside(self, eta: Array) -> Mask:
        """Mark the values at which the link is exactly the textbook's."""
        (low, high), margin = self.edges, EXACT_FROM * self.rounding
        return np.asarray((low + margin < eta) & (eta < high - margin))


def without_rounding(link: object, log_probabilities: Array) -> Array:
    """Make the log of a probability past an edge infinite, as only the rounding kept it finite."""
    if not isinstance(link, Edged):
        return log_probabilities
    return np.where(np.exp(log_probabilities) > 0, log_probabilities, -np.inf)


def normal_tail(z: Array) -> tuple[Array, Array, Array]:
    """Return log Φ(z), the hazard h = φ(z) / Φ(z), and h + z, each to full relative accuracy.

    E max(z + Z, 0) is Φ(z) (h + z). Far to the left that sum is Laplace's continued fraction.
    """
    hazard = math.sqrt(2 / math.pi) / erfcx(-z / math.sqrt(2))
    gap = np.asarray(hazard + z)
    if (far := np.asarray(z < -_FAR)).any():
        x = -np.asarray(z)[far]
        tail = np.zeros_like(x)
        for n in range(_FRACTION_TERMS, 0, -1):
            tail = n / (x + tail)
        gap[far] = tail
    return log_ndtr(z), hazard, gap


def log_terms(logs: Array, ratios: list[Array], sd: Values) -> list[Array]:
    """Return log F and three derivatives, from those of F over F itself.

    F is log-concave and was smoothed by a Gaussian of this sd, which bounds the second. Far out,
    rounding would pass those bounds.
    """
    first, second, third = ratios
    curvature = np.clip(second - first * first, -1 / sd**2, 0.0)
    return [logs, first, curvature, third - first * (3 * curvature + first * first)]
