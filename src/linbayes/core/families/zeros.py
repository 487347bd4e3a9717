"""Extra zeros, around any family of counts or amounts. The last predictor is their log odds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from linbayes.core.families.jet import Jet
from linbayes.core.families.joint import Wrapper
from linbayes.core.linalg.arrays import Array, Vector, or_one


@dataclass(frozen=True)
class ExtraZeros(Wrapper):
    hurdle: bool  # every zero is one of these, so the family describes the positive rows alone

    @property
    def n_predictors(self) -> int:
        return self.inner.n_predictors + 1

    def starting_eta(self, y: Vector) -> Array:
        seen = y if self.response.whole or not y.any() else np.where(y > 0, y, y[y > 0].mean())
        return np.vstack([self.inner.starting_eta(or_one(seen)), np.full(len(y), -1.0)])

    def log_saturated(self, y: Vector) -> Any:
        return np.where(y > 0, self.inner.log_saturated(or_one(y)), 0.0)

    def log_density(self, y: Vector, eta: Array, derivatives: bool) -> Jet:
        odds, zero = Jet.of(eta, self.n_predictors - 1, derivatives), y == 0
        if not self.hurdle:
            own = self.inner.log_density(y, eta, derivatives)
            return own.only(~zero) + (odds + (own - odds).softplus()).only(zero) - odds.softplus()
        own = self.inner.log_density(or_one(y), eta, derivatives)
        if self.response.whole:
            own -= self.inner.log_density(0 * y, eta, derivatives).log_rest(1e-14)
        return own.only(~zero) + odds.only(zero) - odds.softplus()

    def _share(self, eta: Array) -> Array:
        """What multiplies the family's own probabilities, above zero."""
        share = expit(-eta[self.n_predictors - 1])
        if self.hurdle and self.response.whole:
            log_zero = self.inner.log_density(np.zeros(1), eta, False).value
            return share / np.where(
                eta[0] < -25, np.exp(np.clip(eta[0], -600, 0)), -np.expm1(log_zero)
            )
        return share

    def mean(self, eta: Array) -> Array:
        return self._share(eta) * self.inner.mean(eta)

    def moments(self, eta: Array) -> tuple[Array, Array]:
        (mean, variance), share = self.inner.moments(eta), self._share(eta)
        return share * mean, np.maximum(share * (variance + (1 - share) * mean**2), 0.0)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        if self.hurdle and self.response.whole:
            found = self.scalar(eta).simulated_above_zero(eta[0], rng)
        else:
            found = self.inner.simulated(eta, rng)
        return np.where(rng.logistic(size=found.shape) < eta[self.n_predictors - 1], 0.0, found)

    def cdf(self, y: Array, eta: Array) -> Array:
        extra = expit(eta[self.n_predictors - 1])
        if self.hurdle and self.response.whole:
            return np.maximum(1 - self.survival(y, eta), extra)
        return extra + self._share(eta) * self.inner.cdf(y, eta)

    def survival(self, y: Array, eta: Array) -> Array:
        return self._share(eta) * self.inner.survival(y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        return amount + self._share(eta) * (self.inner.shortfall(amount, eta) - amount)
