"""The log and the identity link of a probability, which give risk ratios and risk differences."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtr

from linbayes.common.arrays import Array, Matrix, Vector, log_sum_exp
from linbayes.core.families.edges import Edged, log_terms, normal_tail
from linbayes.core.families.jet import Values
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.integration.rules import split_rule

_ROUNDING = 1e-6  # so a risk is at the edge within 8e-6 of it
_RARE = 0.1  # a mean risk's distance from an edge, below which that falls in proportion
_LEAST_ROUNDING = 1e-14  # which a probability near 1 can still show
_FURTHEST = 1e6  # η, which keeps every square finite
_NODES = 40  # on each side of an edge
_LOG_ROOT_TWO_PI = math.log(math.tau) / 2


@dataclass(frozen=True)
class RiskLink(Edged, ProbabilityLink):
    """A link of a probability that reaches 0 or 1 at a finite η."""

    rounding: float = field(default=_ROUNDING, kw_only=True, compare=False)

    is_latent = False

    def in_units(self, mean: float) -> Self:
        if not 0 < mean < 1:
            return self
        gap = min(abs(edge - float(self(np.array(mean)))) for edge in self.edges)
        return replace(self, rounding=max(_ROUNDING * min(gap / _RARE, 1.0), _LEAST_ROUNDING))

    @abstractmethod
    def _exact(self, eta: Array) -> list[Array]:
        """Return log F(η) and three derivatives, within the edges."""

    @abstractmethod
    def _smoothed(self, eta: Array, sd: Values) -> list[Array]:
        """Return the same of log E F(η + sd Z), for any η."""

    def _averaged(self, eta: Array, variance: Values) -> list[Array]:
        eta, sd = np.broadcast_arrays(eta, np.sqrt(variance + self.rounding**2))
        return self._smoothed(np.clip(eta, -_FURTHEST, _FURTHEST), sd)

    def log_inverse(self, eta: Array) -> Array:
        return self.log_inverse_terms(eta, 0)[0]

    def log_inverse_terms(self, eta: Array, order: int) -> list[Array]:
        if (inside := self.is_inside(eta)).all():
            return self._exact(eta)[: order + 1]
        eta, terms = np.asarray(eta), np.empty((4, *inside.shape))
        terms[:, inside] = self._exact(eta[inside])
        terms[:, ~inside] = self._averaged(eta[~inside], 0.0)
        return list(terms[: order + 1])

    def log_mean_terms(self, mean: Vector, variance: Vector) -> Matrix:
        logs, first, second, _ = self._averaged(mean, variance)
        return np.array([logs, first, -second])

    def mean_log_derivatives(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return those of log E F in their place, as an edge makes E log F infinite."""
        _, first, second, _ = self._averaged(mean, variance)
        return first, second

    def log_mean_power_terms(self, mean: Vector, variance: Vector, power: Vector) -> Matrix:
        """Return the terms from the tilted distribution's moments, by a rule that minds the edges.

        The rule is centred on the moments for a power of 1, which have a closed form.
        """
        variance = np.maximum(variance, self.rounding**2)
        _, slope, curvature = self.log_mean_terms(mean, variance)
        width = np.sqrt(variance * np.maximum(1 - curvature * variance, 1e-8))
        cuts = [edge - mean for edge in self.edges if math.isfinite(edge)]
        offsets, logs = split_rule(_NODES, np.sqrt(variance), slope * variance, width, cuts)
        logs += power * self.log_inverse(mean + offsets)
        total = log_sum_exp(logs.T)
        weights = np.exp(logs - total)
        shift = (weights * offsets).sum(axis=0)
        spread = (weights * (offsets - shift) ** 2).sum(axis=0)
        return np.array([total, shift / variance, (1 - spread / variance) / variance])

    def mean(self, eta: Array, variance: Values) -> Array:
        return np.exp(self._averaged(eta, variance)[0]) if np.any(variance) else self.inverse(eta)

    def derivatives(self, eta: Array, variance: Values = 0.0) -> tuple[Array, Array]:
        is_known = not np.any(variance)
        terms = self.log_inverse_terms(eta, 2) if is_known else self._averaged(eta, variance)
        chance = np.exp(terms[0])
        return chance * terms[1], chance * (terms[2] + terms[1] ** 2)

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        means, variances = np.broadcast_arrays(eta, variance)
        logs = self.log_mean_power_terms(means.ravel(), variances.ravel(), np.full(means.size, 2.0))
        return self.mean(eta, variance), np.exp(logs[0]).reshape(means.shape)


@dataclass(frozen=True)
class IdentityRisk(RiskLink):
    """The link under which η is the probability itself, counted from `zero`."""

    zero: float = 0.0  # the η at which the probability is 0, which is -1 for the mirror

    name = scale = "identity"
    unit = 0.25  # the slope of the probability in the log odds, at one half

    @property
    def edges(self) -> tuple[float, float]:
        return self.zero, self.zero + 1

    @property
    def mirrored(self) -> ProbabilityLink:
        return replace(self, zero=-1 - self.zero)

    def __call__(self, mean: Array) -> Array:
        return mean + self.zero

    def inverse(self, eta: Array) -> Array:
        return np.clip(eta - self.zero, 0.0, 1.0)

    def _exact(self, eta: Array) -> list[Array]:
        first = 1 / (eta - self.zero)
        square = first * first
        return [np.log(eta - self.zero), first, -square, 2 * square * first]

    def _smoothed(self, eta: Array, sd: Values) -> list[Array]:
        """Work from the lesser of F and 1 - F, which is sd (R(a) - R(b)) for R(z) = E (z + Z)⁺.

        Here a and b are the distances past the near edge and the far one, in sds.
        """
        is_low = eta - self.zero <= 0.5
        near = np.where(is_low, eta - self.zero, self.zero + 1 - eta)
        a, b = near / sd, (near - 1) / sd
        (log_a, hazard_a, gap_a), (log_b, hazard_b, gap_b) = normal_tail(a), normal_tail(b)
        share = np.exp(log_b - log_a)
        size = sd * (gap_a - share * gap_b)  # the lesser chance, over Φ(a)
        log_lesser = log_a + np.log(size)
        lesser = np.exp(log_lesser)
        factor = np.where(is_low, 1.0, lesser / (1 - lesser)) / size
        ratios = [
            factor * (1 - share),
            factor * (hazard_a - share * hazard_b) / np.where(is_low, sd, -sd),
            factor * (share * b * hazard_b - a * hazard_a) / sd**2,
        ]
        return log_terms(np.where(is_low, log_lesser, np.log1p(-lesser)), ratios, sd)


@dataclass(frozen=True)
class LogRisk(RiskLink):
    """The link under which η is the log of the probability."""

    ratio: str = "risk_ratio"
    multiplies: str = "risk"

    name = scale = "log"
    unit = 1.0  # as for a rare event, whose log odds are its log risk
    edges = (-math.inf, 0.0)

    @property
    def mirrored(self) -> ProbabilityLink:
        return _LogComplement(rounding=self.rounding)

    def __call__(self, mean: Array) -> Array:
        return np.log(np.clip(mean, 1e-300, 1.0))

    def inverse(self, eta: Array) -> Array:
        return np.exp(np.minimum(eta, 0.0))

    def _exact(self, eta: Array) -> list[Array]:
        return [np.asarray(eta), np.ones_like(eta), np.zeros_like(eta), np.zeros_like(eta)]

    def _smoothed(self, eta: Array, sd: Values) -> list[Array]:
        """With z = η / sd, F is T + Φ(z), where T = exp(η + sd² / 2) Φ(-z - sd) is also F'."""
        z = eta / sd
        log_slope = eta + sd**2 / 2 + log_ndtr(-z - sd)
        logs = np.minimum(np.logaddexp(log_slope, log_ndtr(z)), 0.0)
        slope, density = np.exp(log_slope - logs), np.exp(-z * z / 2 - _LOG_ROOT_TWO_PI - logs) / sd
        return log_terms(logs, [slope, slope - density, slope + density * (z / sd - 1)], sd)

    def mean(self, eta: Array, variance: Values) -> Array:
        if not np.any(variance):
            return self.inverse(eta)
        sd = np.sqrt(variance + self.rounding**2)
        below = np.exp(eta + variance / 2 + log_ndtr(-eta / sd - sd))
        return np.minimum(below + ndtr(eta / sd), 1.0)

    def moments(self, eta: Array, variance: Array) -> tuple[Array, Array]:
        return self.mean(eta, variance), self.mean(2 * eta, 4 * variance)


@dataclass(frozen=True)
class _LogComplement(RiskLink):
    """The mirror of the log link, whose inverse is 1 - exp(-η)."""

    name = scale = "complementary log"
    unit = 1.0
    edges = (0.0, math.inf)

    @property
    def mirrored(self) -> ProbabilityLink:
        return LogRisk(rounding=self.rounding)

    def __call__(self, mean: Array) -> Array:
        return -np.log1p(-np.clip(mean, 0.0, 1 - 1e-16))

    def inverse(self, eta: Array) -> Array:
        return -np.expm1(-np.maximum(eta, 0.0))

    def _exact(self, eta: Array) -> list[Array]:
        rest, chance = np.exp(-eta), -np.expm1(-eta)
        logs = np.where(rest < 0.5, np.log1p(-rest), np.log(chance))
        first = rest / chance
        return [logs, first, -first / chance, first * (1 + 2 * first) / chance]

    def _smoothed(self, eta: Array, sd: Values) -> list[Array]:
        """With z = η / sd, F is Φ(z) (1 - q), where q is the hazard at z over that at z - sd."""
        z = eta / sd
        (log_inside, hazard, gap), (log_next, next_hazard, next_gap) = map(normal_tail, (z, z - sd))
        is_past = z < 0
        log_q = np.where(is_past, -1.0, sd**2 / 2 - eta + log_next - log_inside)
        of_past = (sd + next_gap - gap) / np.where(is_past, next_hazard, 1.0)
        rest = np.where(is_past, of_past, -np.expm1(log_q))
        q = np.where(is_past, 1 - rest, np.exp(log_q))
        logs = log_inside + np.where(q < 0.5, np.log1p(-np.minimum(q, 0.5)), np.log(rest))
        second = (hazard / sd - q) / rest
        return log_terms(logs, [q / rest, second, -second - z * hazard / sd**2 / rest], sd)


IDENTITY_RISK, LOG_RISK = IdentityRisk(), LogRisk()
LOG_SHARE = LogRisk("ratio", "mean")
