"""Ordered classes, and shares that can be exactly 0 or 1. Both cut one η at a few points.

The probability of lying above a cut point c is F(η + d), where F is the link's inverse. The
coefficient is d, which is -c.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.families.family import Responses
from linbayes.core.families.jet import Jet
from linbayes.core.families.joint import JointFamily, Wrapper
from linbayes.core.families.links import LOGIT
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.families.registry import probability_links
from linbayes.core.families.response import CLASS
from linbayes.core.summaries.blocks import Block

LOWER_CUT, UPPER_CUT = "0|between", "between|1"
_UNSEEN = 0.1  # rows that a declared class counts for, where it has none
_LEAST_GAP = 1e-9  # between two cut points in log odds, below which a search is led back
_CERTAIN = 100.0  # so far away, a cut point stands for the one that an end class lacks


def log_between(lower: Jet, upper: Jet, has_lower: Mask, has_upper: Mask) -> Jet:
    """Return the log probability between two cut points, from the log odds of passing each.

    With p and q the chances of passing, p - q = p (1 - q) (1 - odds(q) / odds(p)). No factor
    cancels in either tail, under any link.
    """
    gap = (upper - lower).log_one_minus_exp(_LEAST_GAP).only(has_lower & has_upper)
    return gap - (-lower).softplus().only(has_lower) - upper.softplus().only(has_upper)


@dataclass(frozen=True, eq=False)
class Ordinal(JointFamily):
    """The cumulative link model. A row's two predictors are η + d at the cut points around it."""

    class_weights: Vector
    link: ProbabilityLink = field(default=LOGIT, kw_only=True)

    response = CLASS
    log_concave = True

    @property
    def links(self) -> tuple[ProbabilityLink, ...]:
        return probability_links()

    @property
    def n_predictors(self) -> int:
        return 2

    @property
    def present(self) -> Mask:
        """Which of the declared classes have rows."""
        return self.class_weights > 0

    @property
    def n_cuts(self) -> int:
        return int(self.present.sum()) - 1

    def link_variance(self, eta: Array) -> float:
        return self.link.latent_variance

    def prepared(self, rows: Block) -> Indices:
        """Return each row's place among the classes that have rows."""
        return np.asarray(self.present.cumsum() - 1)[rows.y]

    def constants_of(self, y: Indices) -> Indices:
        """Return the cut points below and above each row. An end class has its one cut twice."""
        return np.clip([y - 1, y], 0, self.n_cuts - 1)

    def starting_eta(self, y: Responses) -> Array:
        below = self.class_weights[self.present].cumsum()[:-1] / self.class_weights.sum()
        return -self.link.mirrored(below)[self.constants_of(y.astype(np.intp))]

    def log_density(
        self, y: Indices, eta: Array, order: int, *, in_dispersion: bool = False
    ) -> Jet:
        lower, upper = (self.link.log_odds_jet(Jet.variable(eta[k], k, order)) for k in (0, 1))
        return log_between(lower, upper, y > 0, y < self.n_cuts)

    def log_likelihood(self, y: Indices, eta: Array) -> Array:
        """Take the log of each probability, which is quicker than the jet unless one is tiny."""
        larger = np.where(y > 0, eta[0], _CERTAIN)
        smaller = np.where(y < self.n_cuts, eta[1], -_CERTAIN)
        chances = self.link.between(larger, smaller)
        if not chances.min(initial=1.0) > _LEAST_GAP:
            return super().log_likelihood(y, eta)
        return np.log(chances)

    def with_unseen(self, probabilities: Array) -> Array:
        """Extend the probabilities of the classes that have rows, on the first axis, to all."""
        if self.present.all():
            return probabilities
        of_unseen = _UNSEEN / (self.class_weights.sum() + len(self.present))
        of_all = np.full((len(self.present), *probabilities.shape[1:]), of_unseen)
        of_all[self.present] = probabilities * (1 - of_unseen * (~self.present).sum())
        return of_all

    def means(self, eta: Array) -> Array:
        """Return the probability of each class, or of the second of two.

        The predictors here are η and then each cut point's coefficient.
        """
        passing = self.link.inverse(eta[0] + eta[1:])
        above = np.concatenate([np.ones_like(eta[:1]), passing, 0 * eta[:1]])
        probabilities = self.with_unseen(above[:-1] - above[1:])
        return probabilities[1:] if len(probabilities) == 2 else probabilities


@dataclass(frozen=True)
class WithEnds(Wrapper):
    """The ordered beta of Kubinec (Political Analysis, 2023). Only an end that occurs has mass."""

    has_zero: bool
    has_one: bool

    @property
    def link(self) -> ProbabilityLink:
        return cast(ProbabilityLink, self.base.link)

    @property
    def n_predictors(self) -> int:
        return self.inner.n_predictors + self.has_zero + self.has_one

    @property
    def _cuts(self) -> tuple[int, int]:
        """The predictors of the lower and the upper cut point, which are one if only one occurs."""
        return self.inner.n_predictors, self.n_predictors - 1

    def _inside(self, y: Vector) -> tuple[Mask, Vector]:
        """Return which rows lie between the ends, and the responses with 1/2 in the others."""
        inside = (y > 0) & (y < 1)
        return inside, np.where(inside, y, 0.5)

    def starting_eta(self, y: Vector) -> Matrix:
        cuts = self.link.unit * np.array([2.0, -2.0])[[self.has_zero, self.has_one]]
        return np.vstack([self.inner.starting_eta(self._inside(y)[1]), np.outer(cuts, 1 + 0 * y)])

    def log_saturated(self, y: Vector) -> Array:
        inside, shares = self._inside(y)
        possible = (self.has_zero | (y > 0)) & (self.has_one | (y < 1))
        return np.where(inside, self.inner.log_saturated(shares), np.where(possible, 0.0, -np.inf))

    def log_density(self, y: Vector, eta: Array, order: int, *, in_dispersion: bool = False) -> Jet:
        inside, shares = self._inside(y)
        location = Jet.variable(eta[0], 0, order)
        lower, upper = (
            self.link.log_odds_jet(location + Jet.variable(eta[k], k, order)) for k in self._cuts
        )
        jet = self.inner.log_density(shares, eta, order, in_dispersion=in_dispersion).only(inside)
        jet += log_between(lower, upper, inside & self.has_zero, inside & self.has_one)
        return jet - lower.softplus().only(y == 0) - (-upper).softplus().only(y == 1)

    def _masses(self, eta: Array) -> tuple[Array, Array, Array]:
        """Return the probabilities of 0, of a share between the ends, and of 1."""
        lower, upper = (eta[0] + eta[k] for k in self._cuts)
        at_zero = self.link.complement(lower) if self.has_zero else np.zeros_like(lower)
        at_one = self.link.inverse(upper) if self.has_one else np.zeros_like(upper)
        at_one = np.minimum(at_one, 1 - at_zero)
        return at_zero, 1 - at_zero - at_one, at_one

    def moments(self, eta: Array) -> tuple[Array, Array]:
        inner_mean, inner_variance = self.inner.moments(eta)
        _, between, at_one = self._masses(eta)
        mean = between * inner_mean + at_one
        return mean, np.maximum(between * (inner_variance + inner_mean**2) + at_one - mean**2, 0.0)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        at_zero, _, at_one = self._masses(eta)
        uniform = rng.random(eta.shape[1:])
        ends = [uniform < at_zero, uniform > 1 - at_one]
        return np.select(ends, [0.0, 1.0], self.inner.simulated(eta, rng))

    def cdf(self, y: Array, eta: Array) -> Array:
        zero, between, _ = self._masses(eta)
        return zero + between * self.inner.cdf(y, eta)

    def survival(self, y: Array, eta: Array) -> Array:
        _, between, at_one = self._masses(eta)
        return at_one + between * self.inner.survival(y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        zero, between, _ = self._masses(eta)
        return zero * amount + between * self.inner.shortfall(amount, eta)
