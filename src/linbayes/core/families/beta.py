"""Shares: Beta(μφ, (1 - μ)φ), where η is the link of the mean μ. The dispersion is 1/φ."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import betainc, betaln

from linbayes.common.arrays import Array
from linbayes.core.families.family import LOG_DISPERSION, Parameter
from linbayes.core.families.jet import Jet
from linbayes.core.families.links import LOGIT
from linbayes.core.families.log_gamma import polygammas, stirling_remainder
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.families.registry import probability_links
from linbayes.core.families.response import Response
from linbayes.core.families.risks import LOG_RISK, LOG_SHARE
from linbayes.core.families.univariate import ETA, UnivariateFamily

_MOST_LOG_ODDS = 100.0  # past which the mean is held, so that the shapes' polygammas stay finite


@dataclass(frozen=True)
class Beta(UnivariateFamily):
    """The beta family. Its derivatives are written in the log odds λ of the mean, for any link."""

    link: ProbabilityLink = field(default=LOGIT, kw_only=True)

    response = Response(
        "share",
        low=0.0,
        high=1.0,
        requirement="beta needs shares from 0 to 1. Divide a percentage by 100.",
        closed=True,
    )
    dispersion_parameter = Parameter("precision", -1)
    log_concave = False

    @property
    def links(self) -> tuple[ProbabilityLink, ...]:
        """Those of a probability, but that a ratio of two means is no risk ratio."""
        return tuple(LOG_SHARE if link is LOG_RISK else link for link in probability_links())

    def in_units(self, unit: float) -> Self:
        return replace(self, link=self.link.in_units(unit))

    def constants(self, has_low: bool, has_high: bool) -> tuple[str, ...]:
        return tuple(cut for cut, has in ((LOWER_CUT, has_low), (UPPER_CUT, has_high)) if has)

    def _log_odds(self, eta: Array, order: int = 0) -> Jet:
        """Return λ, with its derivatives in η."""
        jet = self.link.log_odds_jet(Jet.variable(eta, ETA, order))
        return jet.with_value(np.clip(jet.value, -_MOST_LOG_ODDS, _MOST_LOG_ODDS))

    def _shapes(self, log_odds: Jet) -> tuple[Array, Array]:
        mean, complement = LOGIT.inverse(log_odds.value), LOGIT.complement(log_odds.value)
        return mean / self.dispersion, complement / self.dispersion

    def _log_peak(self) -> Array:
        """Return the log of the greatest density that the log odds of a share can have."""
        half = 0.5 / self.dispersion
        return -2 * half * math.log(2) - betaln(half, half)

    def loss(self, y: Array, eta: Array) -> Array:
        a, b = self._shapes(self._log_odds(eta))
        y = np.clip(y, 1e-300, 1 - 1e-16)
        return self._log_peak() + betaln(a, b) - a * np.log(y) - b * np.log1p(-y)

    def log_saturated(self, y: Array) -> Array:
        """Return -∞ at an end, which has no probability in a model that was fitted to none."""
        inside = (y > 0) & (y < 1)
        y = np.where(inside, y, 0.5)
        return np.where(inside, self._log_peak() - np.log(y) - np.log1p(-y), -np.inf)

    def _loss_derivatives(self, y: Array, eta: Array, order: int) -> list[Array]:
        """Return the loss's first two or three derivatives in η.

        The shapes a and b move with λ at the rates ±ab/φ, so the first derivative in λ is
        (ab/φ) (ψ(a) - ψ(b) - logit y).
        """
        log_odds = self._log_odds(eta, order)
        a, b = self._shapes(log_odds)
        rate = a * b * self.dispersion
        growth = (b - a) * self.dispersion  # of the log of that rate, in λ
        of_a, of_b = polygammas(a, order), polygammas(b, order)
        first = rate * (of_a[0] - of_b[0] - LOGIT(y))
        information = rate**2 * (of_a[1] + of_b[1])
        in_log_odds = [first, information + first * growth]
        if order > 2:
            in_log_odds.append(
                rate**3 * (of_a[2] - of_b[2])
                + (2 * information + in_log_odds[1]) * growth
                - 2 * first * rate * self.dispersion
            )
        in_eta = log_odds.chain(eta, *in_log_odds)  # the jet's value is not used
        return [np.asarray(in_eta.derivative(*[ETA] * count)) for count in range(1, order + 1)]

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        first, second = self._loss_derivatives(y, eta, 2)
        return first, second

    def third(self, y: Array, eta: Array) -> Array:
        return self._loss_derivatives(y, eta, 3)[2]

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the jet of -φ KL(μ, y) + log(ab/φ) / 2 + R(φ) - R(a) - R(b).

        That is the log density up to a function of y, where KL is the divergence between two
        Bernoulli distributions and R is Stirling's remainder.
        """
        value = self.log_saturated(y) - self.loss(y, eta)
        y = np.clip(y, 1e-300, 1 - 1e-16)
        log_odds = self._log_odds(eta, order)
        log_mean, log_complement = -(-log_odds).softplus(), -log_odds.softplus()
        divergence = log_mean.exp() * (log_mean - np.log(y))
        divergence += log_complement.exp() * (log_complement - np.log1p(-y))
        log_precision = -Jet.variable(np.log(self.dispersion), LOG_DISPERSION, order)
        jet = (log_mean + log_complement + log_precision) * 0.5 - log_precision.exp() * divergence
        jet += stirling_remainder(log_precision)
        for log_share in log_mean, log_complement:
            jet -= stirling_remainder(log_share + log_precision)
        return jet.with_value(value)

    def information(self, eta: Array) -> Array:
        log_odds = self._log_odds(eta, 1)
        a, b = self._shapes(log_odds)
        return (a * b * self.dispersion * log_odds.derivative(ETA)) ** 2 * (
            polygammas(a, 2)[1] + polygammas(b, 2)[1]
        )

    def link_variance(self, eta: Array) -> Array:
        return 1 / self.information(eta)

    def cdf(self, y: Array, eta: Array) -> Array:
        return betainc(*self._shapes(self._log_odds(eta)), np.clip(y, 0.0, 1.0))

    def survival(self, y: Array, eta: Array) -> Array:
        a, b = self._shapes(self._log_odds(eta))
        return betainc(b, a, np.clip(1 - y, 0.0, 1.0))

    def shortfall(self, amount: Array, eta: Array) -> Array:
        a, b = self._shapes(self._log_odds(eta))
        weighted = betainc(a + 1, b, np.clip(amount, 0.0, 1.0))
        return amount * self.cdf(amount, eta) - self.link.inverse(eta) * weighted

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return rng.beta(*self._shapes(self._log_odds(eta)))

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return (mean - mean_square) * self.dispersion / (1 + self.dispersion)
