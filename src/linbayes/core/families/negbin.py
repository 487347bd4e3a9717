"""Counts with variance μ + μ²/θ. The dispersion is 1/θ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, expit

from linbayes.common.arrays import Array, Indices, capped_exp, or_one
from linbayes.core.families.family import LOG_DISPERSION, Parameter
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.log_gamma import stirling_remainder
from linbayes.core.families.poisson import Poisson, counts_at
from linbayes.core.families.univariate import ETA, UnivariateFamily


def _log_ratio(y: Array, mean: Array, theta: Values) -> Array:
    """Return log((μ + θ) / (y + θ)), from whichever side keeps its digits."""
    return np.copysign(np.log1p(np.abs(mean - y) / (np.minimum(mean, y) + theta)), mean - y)


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """The negative binomial family, which is Poisson with a gamma factor on each row's mean."""

    dispersion_parameter = Parameter("theta", -1, orthogonal=True)

    def at(self, dispersion: Values, curvature: str = "observed") -> Poisson:  # type: ignore[override]
        """Return the family at this dispersion, which is `Poisson` at a dispersion of 0."""
        limit = np.ndim(dispersion) == 0 and dispersion == 0
        return Poisson().at(1.0, curvature) if limit else super().at(dispersion, curvature)

    def loss(self, y: Array, eta: Array) -> Array:
        theta, mean = 1 / self.dispersion, capped_exp(eta)
        gap = np.minimum(eta, 300.0) - np.log(or_one(y))
        return (y + theta) * _log_ratio(y, mean, theta) - y * gap

    def _table_for(self, y: Array) -> tuple[Array, Indices] | None:
        """Return the counts from 0 up, and the rows' places there, if rows are many more."""
        most = y.max(initial=0.0)
        shared = y.ndim == 1 and np.shape(self.dispersion)[-1:] in ((), (1,))
        if shared and 4 * (most + 1) < len(y) and (y == (counts := y.astype(np.intp))).all():
            return np.arange(most + 1), counts
        return None

    def log_saturated(self, y: Array) -> Array:
        """Return the log probability of each count when it is its own mean."""
        return self._log_saturated_jet(y, 0).value

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean = capped_exp(eta)
        damping = 1 / (1 + self.dispersion * mean)
        return (mean - y) * damping, (1 + self.dispersion * y) * (mean * damping) * damping

    def third(self, y: Array, eta: Array) -> Array:
        damping = 1 / (1 + self.dispersion * capped_exp(eta))
        return self.derivatives(y, eta)[1] * (2 * damping - 1)

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        return self._log_saturated_jet(y, order) - self._loss_in_both(y, eta, order)

    def _log_saturated_jet(self, y: Array, order: int) -> Jet:
        """Return the jet of Poisson's own plus R(y + θ) - R(θ) - log(1 + y/θ) / 2.

        R is Stirling's remainder.
        """
        if table := self._table_for(y):
            counts, places = table
            return self._log_saturated_jet(counts, order).mapped(lambda v: np.take(v, places, -1))
        log_dispersion = Jet.variable(np.log(self.dispersion), LOG_DISPERSION, order)
        log_growth = (log_dispersion + np.log(or_one(y))).softplus().only(y > 0)
        jet = stirling_remainder(log_growth - log_dispersion) - stirling_remainder(-log_dispersion)
        return jet - log_growth * 0.5 + super().log_saturated(y)

    def _loss_in_both(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the loss, with its derivatives in η and in s, the log dispersion.

        With u = (y - μ) / (μ + θ), the loss's first two derivatives in θ are u - log(1 + u) and
        -u² / (y + θ). Those in s follow from ∂/∂s = -θ ∂/∂θ.
        """
        s, theta, mean = LOG_DISPERSION, 1 / self.dispersion, capped_exp(eta)
        damping, rest = theta / (mean + theta), mean / (mean + theta)
        u = (y - mean) / (mean + theta)
        gradient, hessian = self.derivatives(y, eta)
        first = theta * (u + _log_ratio(y, mean, theta))  # θ ∂/∂θ
        second = -((theta * u) ** 2) / (y + theta)  # θ² ∂²/∂θ²
        derivatives = {
            (ETA,): gradient,
            (s,): -first,
            (ETA, ETA): hessian,
            (s, ETA): -gradient * rest,
            (s, s): first + second,
        }
        if order > 2:
            derivatives |= {
                (ETA, ETA, ETA): hessian * (damping - rest),
                (s, ETA, ETA): hessian * (y / (y + theta) - 2 * rest),
                (s, s, ETA): gradient * rest * (rest - damping),
                (s, s, s): second * (2 * damping + theta / (y + theta) - 3) - first,
            }
        return Jet.up_to(order, self.loss(y, eta), derivatives)

    def information(self, eta: Array) -> Array:
        mean = capped_exp(eta)
        return mean / (1 + self.dispersion * mean)

    def cdf(self, y: Array, eta: Array) -> Array:
        probability = expit(eta + np.log(self.dispersion))
        return 1 - betainc(np.maximum(y + 1, 1e-300), 1 / self.dispersion, probability)

    def survival(self, y: Array, eta: Array) -> Array:
        return betainc(y + 1, 1 / self.dispersion, expit(eta + np.log(self.dispersion)))

    def shortfall(self, amount: Array, eta: Array) -> Array:
        # Weighted by y, the distribution is that of one more than a count of the next θ.
        rest = expit(-eta - np.log(self.dispersion))
        weighted = betainc(1 / self.dispersion + 1, np.maximum(amount - 1, 1), rest)
        weighted = np.where(amount > 1, weighted, 0.0)
        return amount * self.cdf(amount - 1, eta) - capped_exp(eta) * weighted

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return mean + self.dispersion * mean_square

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        dispersion = np.maximum(self.dispersion, 1e-15)
        return counts_at(rng.gamma(1 / dispersion, dispersion * capped_exp(eta)), rng)

    def simulated_above_zero(self, eta: Array, rng: np.random.Generator) -> Array:
        theta, mean = 1 / np.maximum(self.dispersion, 1e-15), capped_exp(eta)
        probability = -np.expm1(-theta * np.log1p(mean / theta))
        used = theta * np.expm1(-np.log1p(-rng.random(eta.shape) * probability) / theta)
        rate = rng.gamma(theta + 1, 1 / (theta + used))  # given when the first event came
        return 1 + counts_at(rate * np.maximum(mean - used, 0.0), rng)

    def limit(self) -> tuple[UnivariateFamily, str]:
        return Poisson(), (
            "The counts show no overdispersion, so theta is infinite and this is the Poisson fit."
        )

    def dispersion_warning(self, excess: float, square: float, total: float) -> None:
        return None
