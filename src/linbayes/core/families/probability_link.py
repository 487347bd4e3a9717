"""What a link of a probability must give, and what follows from that for any such link."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from scipy.special import expit

from linbayes.common.arrays import Array, Matrix, Vector, log_softmax, log_sum_exp, runs
from linbayes.core.families.jet import Jet, Values
from linbayes.core.integration.rules import moved_hermite, sinh_rule

LOGIT_INTERCEPT_SD = 10.0  # of the default prior on a centred intercept or a cut point, in logits
_NODES = 128  # enough for 1e-8 at an sd of 30
_HERMITE_NODES = np.array([5, 12, 32])  # which do as well, each up to an sd in `_NARROW`
_NARROW = np.array([0.1, 0.6, 1.3])  # in the link's units
_AT_ONCE = 2**16  # nodes times rows, so that the arrays stay in the processor's cache
_NEWTON_STEPS = 60  # at most, towards the mode of a tilted Gaussian


class ProbabilityLink(ABC):
    """A link whose inverse F is the distribution function of a latent error, with log F concave.

    Arguments broadcast against each other, unless they are vectors, which have one length.
    """

    name: str
    scale: str
    ratio = multiplies = ""
    unit: float  # the change in η that does about as much as one logit
    latent_variance: float  # of the distribution F
    canonical = False  # whether a binomial row's observed information is its expected one
    is_latent = True  # whether that error may take any value, as cut points need

    linear = mean_can_diverge = False

    @property
    def bending(self) -> float:
        return self.unit**-2

    @property
    def intercept_sd(self) -> float:
        return LOGIT_INTERCEPT_SD * self.unit

    @property
    @abstractmethod
    def mirrored(self) -> ProbabilityLink:
        """The link whose inverse is 1 - F(-η). A symmetric link returns itself."""

    @abstractmethod
    def __call__(self, mean: Array) -> Array: ...

    @abstractmethod
    def inverse(self, eta: Array) -> Array: ...

    @abstractmethod
    def log_inverse(self, eta: Array) -> Array:
        """Return log F(η), to full relative accuracy in both tails."""

    @abstractmethod
    def log_inverse_terms(self, eta: Array, order: int) -> list[Array]:
        """Return log F(η) and then its first `order` derivatives, up to the third."""

    @abstractmethod
    def log_mean_terms(self, mean: Vector, variance: Vector) -> Matrix:
        """Return three rows: log E F(η), its derivative in the mean, and minus its second."""

    @abstractmethod
    def mean(self, eta: Array, variance: Values) -> Array: ...

    @abstractmethod
    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]: ...

    @abstractmethod
    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]: ...

    def in_units(self, mean: float) -> Self:
        """Return the link for rows of this mean probability, if it needs to know that."""
        return self

    def complement(self, eta: Array) -> Array:
        """Return 1 - F(η), to full relative accuracy."""
        return self.mirrored.inverse(-eta)

    def log_complement(self, eta: Array) -> Array:
        """Return log(1 - F(η))."""
        return self.mirrored.log_inverse(-eta)

    def log_mean(self, mean: Array, variance: Values) -> Array:
        """Return log E F(η), for η ~ N(mean, variance)."""
        means, variances = np.broadcast_arrays(mean, variance)
        return self.log_mean_terms(means.ravel(), variances.ravel())[0].reshape(means.shape)

    def log_mean_complement(self, mean: Array, variance: Values) -> Array:
        """Return log E (1 - F(η)), for η ~ N(mean, variance)."""
        return self.mirrored.log_mean(-mean, variance)

    def log_odds(self, eta: Array) -> Array:
        """Return log(F / (1 - F)), through which a formula for logits serves any link."""
        return self.log_inverse(eta) - self.log_complement(eta)

    def from_log_odds(self, log_odds: float) -> float:
        """Return the η at which F has these log odds, by way of the tail that keeps the digits."""
        lesser_chance = np.array(expit(-abs(log_odds)))
        return float(self(lesser_chance) if log_odds <= 0 else -self.mirrored(lesser_chance))

    def log_odds_jet(self, eta: Jet) -> Jet:
        """Return `log_odds` with its derivatives."""
        log_inverse = eta.chain(*self.log_inverse_terms(eta.value, eta.order))
        return log_inverse - (-eta).chain(*self.mirrored.log_inverse_terms(-eta.value, eta.order))

    def between(self, larger: Array, smaller: Array) -> Array:
        """Return F(larger) - F(smaller) without cancellation, or 0 if they are out of order."""
        log_odds_ratio = np.minimum(self.log_odds(smaller) - self.log_odds(larger), 0.0)
        return self.inverse(larger) * self.complement(smaller) * -np.expm1(log_odds_ratio)

    def mean_log_derivatives(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the first two derivatives of log F, averaged over η ~ N(mean, variance)."""
        means, variances = np.broadcast_arrays(mean, variance)
        sd = np.sqrt(np.maximum(variances.ravel(), 1e-12))
        eta, log_weights = self._nodes(means.ravel(), sd, means.ravel(), sd)
        weights = np.exp(log_softmax(log_weights, axis=0))
        _, first, second = self.log_inverse_terms(eta, 2)
        return (
            (weights * first).sum(axis=0).reshape(means.shape),
            (weights * second).sum(axis=0).reshape(means.shape),
        )

    def tilted_start(self, mean: Vector, variance: Vector, power: Vector) -> Vector:
        """Return where to start the search for the mode of F ** power times a Gaussian."""
        return mean

    def log_mean_power_terms(self, mean: Vector, variance: Vector, power: Vector) -> Matrix:
        """Return `log_mean_terms` for F ** power, which a row of fractional weight contributes."""
        variance = np.maximum(variance, 1e-12)
        mode = self.tilted_start(mean, variance, power)
        for _ in range(_NEWTON_STEPS):
            _, first, second = self.log_inverse_terms(mode, 2)
            tilted_variance = variance / (1 - power * second * variance)
            step = (power * first - (mode - mean) / variance) * tilted_variance
            moving = step**2 > 1e-4 * tilted_variance
            if not moving.any():
                break
            mode = np.where(moving, mode + step, mode)
        sd, width, terms = np.sqrt(variance), np.sqrt(tilted_variance), np.empty((3, len(mean)))
        tiers = _NARROW.searchsorted(sd / self.unit)
        for tier, count in enumerate([*_HERMITE_NODES.tolist(), _NODES]):
            for rows in runs(np.flatnonzero(tiers == tier), _AT_ONCE // count):
                if count == _NODES:
                    eta, logs = self._nodes(mean[rows], sd[rows], mode[rows], width[rows])
                else:
                    eta, logs = moved_hermite(count, sd[rows], mode[rows] - mean[rows], width[rows])
                    eta += mean[rows]
                terms[:, rows] = self._tilted_terms(eta, logs, power[rows])
        return terms

    def _tilted_terms(self, eta: Matrix, log_weights: Matrix, power: Vector) -> Matrix:
        logs, first, second = (power * term for term in self.log_inverse_terms(eta, 2))
        total = log_sum_exp((log_weights + logs).T)
        tilted = np.exp(log_weights + logs - total)
        gradient = (tilted * first).sum(axis=0)
        hessian = (tilted * (second + (first - gradient) ** 2)).sum(axis=0)
        return np.array([total, gradient, -hessian])

    def _nodes(
        self, mean: Vector, sd: Vector, mode: Vector, width: Vector
    ) -> tuple[Matrix, Matrix]:
        """Return values of η and their log weights under N(mean, sd²), each (nodes, rows).

        The integrand has this mode and width. The nodes crowd where F bends, at 0, or as near to
        that as the integrand reaches.
        """
        centre = np.clip(0.0, mode - 4 * width, mode + 4 * width)
        offsets, log_weights = sinh_rule(_NODES, sd, centre - mean, np.minimum(width, self.unit))
        return mean + offsets, log_weights
