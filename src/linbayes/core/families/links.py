"""Links: from a linear predictor η to a mean, and that mean when η is Gaussian."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import expit, logit

from linbayes.core.integration.sigmoid import log_mean_sigmoid, rough_mean_sigmoid
from linbayes.core.linalg.arrays import Array, capped_exp

_TINY = 1e-300
_TRUSTED_SDS = 4.0


def log_mean_factor(variance: Array | float) -> Array:
    """Return the log of the mean of exp(e), for e ~ N(0, variance), up to four sds out.

    Past that sd the exact mean comes from a tail where no Gaussian describes a posterior: a row
    whose interval ends at 1e-200 would have a mean of 1e90.
    """
    if np.all(variance <= _TRUSTED_SDS**2):
        return np.asarray(variance / 2)
    excess = np.maximum(np.sqrt(np.maximum(variance, 0.0)) - _TRUSTED_SDS, 0.0)
    return np.asarray((variance - excess**2) / 2)


class Link(Protocol):
    @property
    def scale(self) -> str:
        """What η is, in words. Empty where it is in the response's own units."""

    @property
    def ratio(self) -> str:
        """What the exponential of a coefficient is called. Empty where it means nothing."""

    @property
    def multiplies(self) -> str:
        """What that exponential is a factor on."""

    @property
    def linear(self) -> bool:
        """Whether η has the response's units, so that a spread in it moves no mean."""

    @property
    def mean_can_diverge(self) -> bool:
        """Whether a heavy-tailed variance of η makes the mean infinite."""

    @property
    def bending(self) -> float:
        """One over the square of the distance in η over which the inverse bends."""

    @property
    def intercept_sd(self) -> float:
        """Of the default prior on the centred intercept. Infinite where that is flat."""

    def __call__(self, mean: Array) -> Array: ...

    def inverse(self, eta: Array) -> Array: ...

    def mean(self, eta: Array, variance: Array | float) -> Array:
        """Of the inverse, over N(eta, variance)."""

    def derivatives(self, eta: Array, variance: Array | float = 0.0) -> tuple[Array, Array]:
        """The first two of that mean, in eta."""

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        """The mean of the inverse and of its square, exact enough to give a variance."""


@dataclass(frozen=True)
class Identity:
    scale = ratio = multiplies = ""
    linear, mean_can_diverge = True, False
    bending, intercept_sd = 0.0, math.inf

    def __call__(self, mean: Array) -> Array:
        return mean

    def inverse(self, eta: Array) -> Array:
        return eta

    def mean(self, eta: Array, variance: Array | float) -> Array:
        return eta

    def derivatives(self, eta: Array, variance: Array | float = 0.0) -> tuple[Array, Array]:
        return np.ones_like(eta), np.zeros_like(eta)

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        return eta, eta**2 + variance


@dataclass(frozen=True)
class Log:
    shift: float = 0.0  # η is the log of the mean plus this
    scale: str = "log"
    ratio: str = "ratio"
    multiplies: str = "mean"

    linear, mean_can_diverge = False, True
    bending, intercept_sd = 1.0, math.inf

    def __call__(self, mean: Array) -> Array:
        return np.log(np.maximum(mean + self.shift, _TINY))

    def inverse(self, eta: Array) -> Array:
        return capped_exp(eta) - self.shift if self.shift else capped_exp(eta)

    def mean(self, eta: Array, variance: Array | float) -> Array:
        return self.inverse(eta + log_mean_factor(variance) if np.any(variance) else eta)

    def derivatives(self, eta: Array, variance: Array | float = 0.0) -> tuple[Array, Array]:
        slope = capped_exp(eta + log_mean_factor(variance))
        return slope, slope

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        first = capped_exp(eta + log_mean_factor(variance))
        reach = np.minimum(variance, _TRUSTED_SDS * np.sqrt(np.maximum(variance, 0.0)))
        second = capped_exp(2 * (eta + reach))
        return first - self.shift, second - self.shift * (2 * first - self.shift)


@dataclass(frozen=True)
class Logit:
    scale, ratio, multiplies = "log odds", "odds_ratio", "odds of the mean"
    linear = mean_can_diverge = False
    bending, intercept_sd = 1.0, 10.0

    def __call__(self, mean: Array) -> Array:
        return logit(np.clip(mean, _TINY, 1 - 1e-16))

    def inverse(self, eta: Array) -> Array:
        return expit(eta)

    def mean(self, eta: Array, variance: Array | float) -> Array:
        return rough_mean_sigmoid(eta, variance) if np.any(variance) else expit(eta)

    def derivatives(self, eta: Array, variance: Array | float = 0.0) -> tuple[Array, Array]:
        if not np.any(variance):
            small = np.exp(-np.abs(eta))
            slope = small / (1 + small) ** 2
            return slope, np.copysign((1 - small) / (1 + small), -eta) * slope
        # On the rare side, where the digits are. The slope is even in eta, and its own slope odd.
        rare, spread = -np.abs(eta).ravel(), np.broadcast_to(variance, eta.shape).ravel()
        logs, first, minus_second = log_mean_sigmoid(rare, spread).reshape(3, *eta.shape)
        mean = np.exp(logs)
        return mean * first, -np.sign(eta) * mean * (first**2 - minus_second)

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        logs, first, _ = log_mean_sigmoid(eta.ravel(), variance.ravel()).reshape(3, *eta.shape)
        mean = np.exp(logs)
        return mean, mean * (1 - first)  # σ² = σ - σ'


IDENTITY, LOG, LOGIT = Identity(), Log(), Logit()
LOG_TIME = Log(0.0, "log time", "time_ratio", "time")
LOG_HAZARD = Log(0.0, "log hazard", "hazard_ratio", "hazard")
