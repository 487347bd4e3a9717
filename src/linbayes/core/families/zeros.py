"""Extra zeros, around any family of counts or amounts.

The last predictor is the log odds of such a zero, whatever the link of the mean.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Vector, or_one
from linbayes.core.families.jet import Jet
from linbayes.core.families.joint import Wrapper
from linbayes.core.families.links import LOGIT
from linbayes.core.families.poisson import Poisson


@dataclass(frozen=True)
class ExtraZeros(Wrapper):
    """A zero-inflated or hurdle family, in which an extra zero has the probability π.

    Inflated, P(0) = π + (1 - π) f(0), and any other y has (1 - π) f(y). With a hurdle, P(0) = π,
    and any other y has (1 - π) f(y) / (1 - f(0)), where f(0) is 0 for amounts.
    """

    hurdle: bool

    @property
    def n_predictors(self) -> int:
        return self.inner.n_predictors + 1

    @property
    def _is_truncated(self) -> bool:
        """Whether the inner family has zeros of its own, which a hurdle removes."""
        return self.hurdle and self.response.whole

    def starting_eta(self, y: Vector) -> Array:
        seen = y if self.response.whole or not y.any() else np.where(y > 0, y, y[y > 0].mean())
        return np.vstack([self.inner.starting_eta(or_one(seen)), np.full(len(y), -1.0)])

    def log_saturated(self, y: Vector) -> Array:
        return np.where(y > 0, self.inner.log_saturated(or_one(y)), 0.0)

    def log_density(self, y: Vector, eta: Array, order: int, *, in_dispersion: bool = False) -> Jet:
        """Combine the inner family's jet with that of the log odds of an extra zero."""

        def of_inner(values: Vector) -> Jet:
            return self.inner.log_density(values, eta, order, in_dispersion=in_dispersion)

        last, is_zero = self.n_predictors - 1, y == 0
        log_odds = Jet.variable(eta[last], last, order)
        # The logs of π and of 1 - π are minus the softplus of minus and plus the log odds.
        if not self.hurdle:
            inflated = (of_inner(y) - log_odds).softplus(only=is_zero)
            return inflated - (-log_odds).softplus()
        if_positive = of_inner(or_one(y))
        if self._is_truncated:
            if_positive -= of_inner(0 * y).log_one_minus_exp(1e-14)
        return if_positive.only(~is_zero) + log_odds.only(is_zero) - log_odds.softplus()

    def _share(self, eta: Array) -> Array:
        """Return the factor on the inner family's probabilities above zero."""
        share = LOGIT.complement(eta[self.n_predictors - 1])
        if not self._is_truncated:
            return share
        log_zero = self.inner.log_density(np.zeros(1), eta, 0).value
        # A tiny mean is itself the probability of a count above zero.
        tiny_mean = np.exp(np.clip(eta[0], -600, 0))
        return share / np.where(eta[0] < -25, tiny_mean, -np.expm1(log_zero))

    def mean(self, eta: Array) -> Array:
        return self._share(eta) * self.inner.mean(eta)

    def moments(self, eta: Array) -> tuple[Array, Array]:
        mean, variance = self.inner.moments(eta)
        share = self._share(eta)
        return share * mean, np.maximum(share * (variance + (1 - share) * mean**2), 0.0)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        if self._is_truncated:
            draws = cast(Poisson, self.univariate(eta)).simulated_above_zero(eta[0], rng)
        else:
            draws = self.inner.simulated(eta, rng)
        return np.where(rng.logistic(size=draws.shape) < eta[self.n_predictors - 1], 0.0, draws)

    def cdf(self, y: Array, eta: Array) -> Array:
        extra = LOGIT.inverse(eta[self.n_predictors - 1])
        if self._is_truncated:
            return np.maximum(1 - self.survival(y, eta), extra)
        return extra + self._share(eta) * self.inner.cdf(y, eta)

    def survival(self, y: Array, eta: Array) -> Array:
        return self._share(eta) * self.inner.survival(y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        return amount + self._share(eta) * (self.inner.shortfall(amount, eta) - amount)
