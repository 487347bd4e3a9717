"""Ordered classes, and shares that can be exactly 0 or 1. Both cut one η at a few points.

The chance of lying above a cut point c is σ(η + d). The coefficient is d, which is -c.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from linbayes.core.families.jet import Jet
from linbayes.core.families.joint import Joint, Wrapper
from linbayes.core.families.links import LOGIT
from linbayes.core.families.response import CLASS
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.summaries.blocks import Block

LOWER_CUT, UPPER_CUT = "0|between", "between|1"
CUT_SD = 10.0  # of the default prior
_UNSEEN = 0.1  # rows that a declared class counts for, where it has none
_LEAST_GAP = 1e-9


def log_between(lower: Jet, upper: Jet, has_lower: Any, has_upper: Any) -> Jet:
    """Of the chance of lying between two cut points, given the log odds of passing each."""
    both = (upper - lower).log_rest(_LEAST_GAP).only(has_lower & has_upper)
    return both - (-lower).softplus().only(has_lower) - upper.softplus().only(has_upper)


@dataclass(frozen=True, eq=False)
class Ordinal(Joint):
    """To a solver, a row's two predictors are the log odds of passing the cut points around it."""

    class_weights: Vector

    link, response, log_concave = LOGIT, CLASS, True

    @property
    def n_predictors(self) -> int:
        return 2

    @property
    def present(self) -> Mask:
        return self.class_weights > 0

    @property
    def n_cuts(self) -> int:
        return int(self.present.sum()) - 1

    def link_variance(self, eta: Array) -> float:
        return math.pi**2 / 3

    def prepared(self, rows: Block) -> Indices:
        """Each row's place among the classes that have rows."""
        return np.asarray(self.present.cumsum() - 1)[rows.y]

    def constants_of(self, y: Indices) -> Indices:
        return np.clip([y - 1, y], 0, self.n_cuts - 1)

    def starting_eta(self, y: Any) -> Array:
        shares = self.class_weights[self.present].cumsum()[:-1] / self.class_weights.sum()
        return -logit(shares)[self.constants_of(y.astype(np.intp))]

    def log_density(self, y: Indices, eta: Array, derivatives: bool) -> Jet:
        lower, upper = (Jet.of(eta, at, derivatives) for at in (0, 1))
        return log_between(lower, upper, y > 0, y < self.n_cuts)

    def with_unseen(self, probabilities: Array) -> Array:
        """From those of the classes that have rows, on the first axis, to every class's."""
        if self.present.all():
            return probabilities
        each = _UNSEEN / (self.class_weights.sum() + len(self.present))
        found = np.full((len(self.present), *probabilities.shape[1:]), each)
        found[self.present] = probabilities * (1 - each * (~self.present).sum())
        return found

    def means(self, eta: Array) -> Array:
        """Of each class, or the second of two, from η and then each cut point's coefficient."""
        above = np.concatenate([np.ones_like(eta[:1]), expit(eta[0] + eta[1:]), 0 * eta[:1]])
        found = self.with_unseen(above[:-1] - above[1:])
        return found[1:] if len(found) == 2 else found


@dataclass(frozen=True)
class WithEnds(Wrapper):
    """The ordered beta of Kubinec (Political Analysis, 2023). Only an end that occurs has mass."""

    has_zero: bool
    has_one: bool

    @property
    def n_predictors(self) -> int:
        return self.inner.n_predictors + self.has_zero + self.has_one

    @property
    def _places(self) -> tuple[int, int]:
        return self.inner.n_predictors, self.n_predictors - 1

    def _inside(self, y: Vector) -> tuple[Mask, Vector]:
        inside = (y > 0) & (y < 1)
        return inside, np.where(inside, y, 0.5)

    def starting_eta(self, y: Vector) -> Matrix:
        cuts = np.array([2.0, -2.0])[[self.has_zero, self.has_one]]
        return np.vstack([self.inner.starting_eta(self._inside(y)[1]), np.outer(cuts, 1 + 0 * y)])

    def log_saturated(self, y: Vector) -> Any:
        inside, seen = self._inside(y)
        possible = (self.has_zero | (y > 0)) & (self.has_one | (y < 1))
        return np.where(inside, self.inner.log_saturated(seen), np.where(possible, 0.0, -np.inf))

    def log_density(self, y: Vector, eta: Array, derivatives: bool) -> Jet:
        inside, seen = self._inside(y)
        lower, upper = (
            Jet.of(eta, 0, derivatives) + Jet.of(eta, at, derivatives) for at in self._places
        )
        found = self.inner.log_density(seen, eta, derivatives).only(inside)
        found += log_between(lower, upper, inside & self.has_zero, inside & self.has_one)
        return found - lower.softplus().only(y == 0) - (-upper).softplus().only(y == 1)

    def _masses(self, eta: Array) -> tuple[Array, Array, Array]:
        """At 0, between the ends, and at 1."""
        lower, upper = (eta[0] + eta[at] for at in self._places)
        zero, one = self.has_zero * expit(-lower), self.has_one * expit(upper)
        one = np.minimum(one, 1 - zero)
        return zero, 1 - zero - one, one

    def moments(self, eta: Array) -> tuple[Array, Array]:
        (mean, variance), (_, share, one) = self.inner.moments(eta), self._masses(eta)
        whole = share * mean + one
        return whole, np.maximum(share * (variance + mean**2) + one - whole**2, 0.0)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        (zero, _, one), u = self._masses(eta), rng.random(eta.shape[1:])
        return np.select([u < zero, u > 1 - one], [0.0, 1.0], self.inner.simulated(eta, rng))

    def cdf(self, y: Array, eta: Array) -> Array:
        zero, share, _ = self._masses(eta)
        return zero + share * self.inner.cdf(y, eta)

    def survival(self, y: Array, eta: Array) -> Array:
        _, share, one = self._masses(eta)
        return one + share * self.inner.survival(y, eta)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        zero, share, _ = self._masses(eta)
        return zero * amount + share * self.inner.shortfall(amount, eta)
