"""Links: from a linear predictor η to a mean, and that mean when η is Gaussian."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import expit, logit

from linbayes.common.arrays import Array, Matrix, Vector, capped_exp
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.integration.sigmoid import (
    log_mean_power,
    log_mean_sigmoid,
    log_mean_sigmoid_alone,
    rough_mean_sigmoid,
    rough_sigmoid_terms,
)

_TINY = 1e-300
_TRUSTED_SDS = 4.0  # how far out a Gaussian is taken to describe a posterior


def log_mean_factor(variance: Values) -> Array:
    """Return the log of the mean of exp(e), for e ~ N(0, variance), up to four sds out.

    Past that sd the exact mean comes from a tail where no Gaussian describes a posterior: a row
    whose interval ends at 1e-200 would have a mean of 1e90.
    """
    if np.all(variance <= _TRUSTED_SDS**2):
        return np.asarray(variance / 2)
    excess = np.maximum(np.sqrt(np.maximum(variance, 0.0)) - _TRUSTED_SDS, 0.0)
    return np.asarray((variance - excess**2) / 2)


class Link(Protocol):
    """A link function, with the words and the default prior that suit its coefficients."""

    @property
    def name(self) -> str:
        """The name by which a user asks for the link."""

    @property
    def scale(self) -> str:
        """What η is, in words. It is empty where η is in the response's own units."""

    @property
    def ratio(self) -> str:
        """What the exponential of a coefficient is called. It is empty where that means nothing."""

    @property
    def multiplies(self) -> str:
        """What that exponential is a factor on."""

    @property
    def linear(self) -> bool:
        """Whether η has the response's units, so that its variance moves no mean."""

    @property
    def mean_can_diverge(self) -> bool:
        """Whether a heavy-tailed variance of η makes the mean infinite."""

    @property
    def bending(self) -> float:
        """One over the square of the distance in η over which the inverse bends."""

    @property
    def unit(self) -> float:
        """The factor on the sds of default priors, which are stated in logs or logits."""

    @property
    def intercept_sd(self) -> float:
        """The sd of the default prior on the centred intercept. It is infinite if that is flat."""

    def __call__(self, mean: Array) -> Array: ...

    def inverse(self, eta: Array) -> Array: ...

    def mean(self, eta: Array, variance: Values) -> Array:
        """Return the mean of the inverse over N(eta, variance)."""

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        """Return the first two derivatives of `mean` in eta."""

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        """Return the means of the inverse and of its square, exact enough to give a variance."""


@dataclass(frozen=True)
class Identity:
    """The link under which η is the mean itself."""

    name = "identity"
    scale = ratio = multiplies = ""
    linear = True
    mean_can_diverge = False
    bending = 0.0
    unit = 1.0
    intercept_sd = math.inf

    def __call__(self, mean: Array) -> Array:
        return mean

    def inverse(self, eta: Array) -> Array:
        return eta

    def mean(self, eta: Array, variance: Values) -> Array:
        return eta

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        return np.ones_like(eta), np.zeros_like(eta)

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        return eta, eta**2 + variance


@dataclass(frozen=True)
class Log:
    """The link η = log(mean + shift)."""

    shift: float = 0.0
    scale: str = "log"
    ratio: str = "ratio"
    multiplies: str = "mean"

    name = "log"
    linear = False
    mean_can_diverge = True
    bending = unit = 1.0
    intercept_sd = math.inf

    def __call__(self, mean: Array) -> Array:
        return np.log(np.maximum(mean + self.shift, _TINY))

    def inverse(self, eta: Array) -> Array:
        return capped_exp(eta) - self.shift if self.shift else capped_exp(eta)

    def mean(self, eta: Array, variance: Values) -> Array:
        return self.inverse(eta + log_mean_factor(variance) if np.any(variance) else eta)

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        slope = capped_exp(eta + log_mean_factor(variance))
        return slope, slope

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        first = capped_exp(eta + log_mean_factor(variance))
        trusted = np.minimum(variance, _TRUSTED_SDS * np.sqrt(np.maximum(variance, 0.0)))
        second = capped_exp(2 * (eta + trusted))
        return first - self.shift, second - self.shift * (2 * first - self.shift)


@dataclass(frozen=True)
class Logit(ProbabilityLink):
    """The link under which η is the log odds. Its inverse is the logistic function σ."""

    name = "logit"
    scale = "log odds"
    ratio = "odds_ratio"
    multiplies = "odds of the mean"
    unit = 1.0
    latent_variance = math.pi**2 / 3
    canonical = True

    @property
    def mirrored(self) -> ProbabilityLink:
        return self

    def __call__(self, mean: Array) -> Array:
        return logit(np.clip(mean, _TINY, 1 - 1e-16))

    def inverse(self, eta: Array) -> Array:
        return expit(eta)

    def log_inverse(self, eta: Array) -> Array:
        """Return log σ(η), from NumPy's functions, which are several times as quick as SciPy's."""
        return np.minimum(eta, 0.0) - np.log1p(np.exp(-np.abs(eta)))

    def log_odds(self, eta: Array) -> Array:
        return eta

    def from_log_odds(self, log_odds: float) -> float:
        return log_odds

    def log_odds_jet(self, eta: Jet) -> Jet:
        return eta

    def between(self, larger: Array, smaller: Array) -> Array:
        """Return σ(larger) - σ(smaller) from exponentials, which are quicker than `expit`."""
        with np.errstate(over="ignore"):  # an infinite divisor rightly gives 0
            divisor = (1 + np.exp(-larger)) * (1 + np.exp(smaller))
        return -np.expm1(np.minimum(smaller - larger, 0.0)) / divisor

    def log_inverse_terms(self, eta: Array, order: int) -> list[Array]:
        lesser_odds = np.exp(-np.abs(eta))
        likelier = 1 / (1 + lesser_odds)
        # The maximum picks 1 where η < 0, and is several times as quick as `np.where`.
        complement = np.maximum(lesser_odds, eta < 0) * likelier
        terms = [np.minimum(eta, 0.0) - np.log1p(lesser_odds), complement]
        if order > 1:
            terms.append(-lesser_odds * likelier * likelier)
        if order > 2:
            terms.append(terms[2] * (2 * complement - 1))
        return terms[: order + 1]

    def log_mean(self, mean: Array, variance: Values) -> Array:
        means, variances = np.broadcast_arrays(mean, variance)
        return log_mean_sigmoid_alone(means.ravel(), variances.ravel()).reshape(means.shape)

    def log_mean_terms(self, mean: Vector, variance: Vector) -> Matrix:
        return log_mean_sigmoid(mean, variance, rough=True)

    def log_mean_power_terms(self, mean: Vector, variance: Vector, power: Vector) -> Matrix:
        return log_mean_power(mean, variance, power)

    def mean_log_derivatives(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        complement, density = rough_sigmoid_terms(-mean, variance)
        return complement, -density

    def mean(self, eta: Array, variance: Values) -> Array:
        return rough_mean_sigmoid(eta, variance) if np.any(variance) else expit(eta)

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        if not np.any(variance):
            lesser_odds = np.exp(-np.abs(eta))
            slope = lesser_odds / (1 + lesser_odds) ** 2
            return slope, np.copysign((1 - lesser_odds) / (1 + lesser_odds), -eta) * slope
        # The rare side has the digits. The slope is even in eta, and its own slope is odd.
        rare = -np.abs(eta).ravel()
        variances = np.broadcast_to(variance, eta.shape).ravel()
        logs, first, minus_second = log_mean_sigmoid(rare, variances).reshape(3, *eta.shape)
        mean = np.exp(logs)
        return mean * first, -np.sign(eta) * mean * (first**2 - minus_second)

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        logs, first, _ = log_mean_sigmoid(eta.ravel(), variance.ravel()).reshape(3, *eta.shape)
        mean = np.exp(logs)
        return mean, mean * (1 - first)  # σ² = σ - σ'


IDENTITY, LOG, LOGIT = Identity(), Log(), Logit()
LOG_TIME = Log(0.0, "log time", "time_ratio", "time")
LOG_HAZARD = Log(0.0, "log hazard", "hazard_ratio", "hazard")
