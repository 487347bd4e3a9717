"""The priors of groupings and of series, with their sds and correlations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import betaln

from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    or_one,
    row_squares,
)
from linbayes.core.priors.paths import Dynamics, PathRoot, kept_and_fresh
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.priors.scale import log_half_t
from linbayes.core.summaries.layout import Grouping
from linbayes.core.summaries.timeline import Timeline

_LKJ = 2.0
# Where a likelihood is greatest at a limit, these stand for it.
_LEAST_ODDS, _LEAST_DECAY = -7.0, 1e-3  # of a correlation, as a log; over a whole series
_MOST_FRESH = 1000.0  # a path's step, against the least that the rows could show
WALKS = 100.0  # in θ, the centre of the random walks: so far out that no other ρ is near
_WALK_RATE = 1e-20  # which is 0 to rounding, over any gap


@dataclass(frozen=True)
class _Correlated:
    """Some effects of one grouping, and where their sds and correlations stand in its θ."""

    terms: Indices
    sds: slice
    pairs: slice

    @cached_property
    def below(self) -> tuple[Indices, Indices]:
        rows, columns = np.tril_indices(len(self.terms), -1)
        return rows, columns


@dataclass(frozen=True)
class GroupPrior:
    """Half-t on the sds of the standardised effects, and LKJ on their correlations.

    A correlation's coordinate is the atanh of a partial one.
    """

    grouping: Grouping
    mean: Vector  # of its columns
    sd: Vector

    @property
    def _n_free(self) -> int:
        """The terms that have scales of their own, which the other classes then share."""
        group = self.grouping
        return len(group.terms) // (1 if group.mixing is None else len(group.mixing))

    def variance(self, root: Array) -> Vector:
        """That it adds to the first predictor, over the rows, by node."""
        labels = self.grouping.labels or ("",) * len(self.mean)
        own = np.array(labels) == ("" if self.grouping.mixing is None else labels[0])
        return row_squares((self.mean * own) @ root) + row_squares(root) @ (self.sd * own) ** 2

    @cached_property
    def _sets(self) -> list[_Correlated]:
        found, start, names = [], 0, self.grouping.terms
        for places in (own for own in self.grouping.sets if own.start < self._n_free):
            # In an order of their own, since partial correlations depend on one.
            order = sorted(places, key=lambda at: (not self.grouping.is_intercept(at), names[at]))
            middle, end = start + len(order), start + len(order) * (len(order) + 1) // 2
            found.append(_Correlated(np.array(order), slice(start, middle), slice(middle, end)))
            start = end
        return found

    @cached_property
    def is_sd(self) -> Mask:
        found = np.ones(self._sets[-1].pairs.stop if self._sets else 0, dtype=bool)
        for each in self._sets:
            found[each.pairs] = False
        return found

    @cached_property
    def _standardiser(self) -> Matrix:
        group, mean, sd = self.grouping, self.mean, self.sd
        matrix = np.diag(1 / or_one(np.where(sd > 0, sd, np.abs(mean + group.shift))))
        for first, *slopes in group.sets:
            if group.is_intercept(first):
                matrix[first, slopes] = -mean[slopes] * matrix.diagonal()[slopes]
        return matrix

    def log_density(self, theta: Matrix) -> Vector:
        total = log_half_t(theta[:, self.is_sd]).sum(axis=1)
        for each in self._sets:
            if len(each.terms) > 1:
                shape = _LKJ + (len(each.terms) - 2 - each.below[1]) / 2
                log_sech = math.log(2) - np.logaddexp(theta[:, each.pairs], -theta[:, each.pairs])
                total += 2 * log_sech @ shape - betaln(shape, 0.5).sum()
        return total

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> LevelRoot:
        factors, labels = [], self.grouping.labels or ("",) * len(self.mean)
        of_noise = (np.array(labels) == "noise") & (self.grouping.mixing is None)
        units = np.where(of_noise, 1.0, unit)  # the log of a spread has none
        for each in self._sets:
            factor = units[each.terms, None] * np.exp(theta[:, each.sds, None])
            if len(each.terms) > 1:
                partials = np.tile(np.eye(len(each.terms)), (len(theta), 1, 1))
                partials[:, *each.below] = np.tanh(theta[:, each.pairs])
                left = np.ones_like(partials)
                left[:, :, 1:] = np.sqrt(np.cumprod(1 - partials[:, :, :-1] ** 2, axis=2))
                factor = factor * partials * left
            factors.append(factor)
        return self._with(factors, len(theta), unit * self.grouping.known_sd)

    def resolution(self, weight: float) -> float:
        return 0.5 * math.sqrt(self.grouping.n_levels / weight)

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> LevelRoot:
        entries, factors = resolution * np.sinh(theta), []
        for each in self._sets:
            factors.append(entries[:, each.sds, None] * np.eye(len(each.terms)))
            stretch = np.cosh(theta[:, each.sds])[:, each.below[0]]
            factors[-1][:, *each.below] = entries[:, each.pairs] * stretch
        return self._with(factors, len(theta), 0.0)

    def _with(self, factors: list[Array], n_nodes: int, known: float) -> LevelRoot:
        whole: Any = np.zeros((n_nodes, *self._standardiser.shape))
        for each, factor in zip(self._sets, factors, strict=True):
            whole[:, each.terms[:, None], each.terms] = factor
        if (mixing := self.grouping.mixing) is not None:
            whole = np.kron(mixing, whole[:, : self._n_free, : self._n_free])
        return LevelRoot(self._standardiser @ whole + known, self.grouping.n_levels)


@dataclass(frozen=True)
class PathPrior(GroupPrior):
    """The sd of a path's step is half-t. Its correlation ρ is uniform, or is a random walk's.

    θ holds the log of that sd, and the log odds of ρ's place in its range: (-1, 1) where every gap
    is a whole number of steps, and otherwise (0, 1). Around `WALKS`, which has half of the
    prior, ρ is 1. That coordinate is then free to hold how far apart the walks start: the log odds
    of the start's share, also uniform, in the variance at the end of the longest series.
    """

    floors_noise: bool = False  # the path could take the noise's place, and the fit is in its unit

    @cached_property
    def is_sd(self) -> Mask:
        return np.array([True, False])

    @property
    def timeline(self) -> Timeline:
        assert self.grouping.timeline is not None
        return self.grouping.timeline

    def log_odds(self, decay: float) -> float:
        """Return those at which the correlation over the longest series is about exp(-decay)."""
        width = 2 if self.timeline.has_whole_steps else 1
        return math.log(width * self.timeline.span / decay)

    def _rates(self, log_odds: Vector) -> Vector:
        if not self.timeline.has_whole_steps:
            return np.logaddexp(0, -log_odds)
        sizes = np.clip(np.abs(log_odds), 1e-12, 100.0)  # ρ = tanh(log odds / 2)
        return np.copysign(np.log1p(2 / np.expm1(sizes)), log_odds)

    def log_density(self, theta: Matrix) -> Vector:
        halves = _log_logistic(theta[:, 1]), _log_logistic(theta[:, 1] - WALKS)
        return log_half_t(theta[:, 0]) + np.logaddexp(*halves) - math.log(2)

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> PathRoot:
        is_walk, span = theta[:, 1] > WALKS / 2, self.timeline.span
        rates = np.where(is_walk, _WALK_RATE, self._rates(theta[:, 1]))
        # These sds are in steps' sds. A walk's typical one is that halfway along.
        limiting = 1 / _fresh_in_a_step(rates)[:, 0]
        # No rows can tell a lone walk's start from the intercept, so it starts one step from that.
        is_lone = len(self.grouping.levels) == 1
        start = 1.0 if is_lone else np.sqrt(span * np.exp(theta[:, 1] - WALKS))
        first = np.where(is_walk, start, limiting)
        typical = np.where(is_walk, np.sqrt(first**2 + span / 2), limiting)
        values = super().root(theta, unit, fixed).values * typical[:, None, None]
        return self._along(values, Dynamics(rates, first / typical, limiting / typical))

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> PathRoot:
        most = self.log_odds(_LEAST_DECAY)
        least = -most if self.timeline.has_whole_steps else _LEAST_ODDS
        rates = self._rates(np.clip(theta[:, 1], least, most))
        if self.floors_noise:
            reach = np.arcsinh(_MOST_FRESH / _fresh_in_a_step(rates))
            theta = np.clip(theta, -reach, reach)
        values = super().free_root(theta, resolution, fixed).values
        return self._along(values, Dynamics.stationary(rates))

    def _along(self, values: Array, dynamics: Dynamics) -> PathRoot:
        return PathRoot(values, self.grouping.n_levels, dynamics, self.timeline.gaps)


def _log_logistic(log_odds: Vector) -> Vector:
    """Return the log density of the log odds of a uniform variable."""
    return -np.logaddexp(0, log_odds) - np.logaddexp(0, -log_odds)


def _fresh_in_a_step(rates: Vector) -> Matrix:
    return kept_and_fresh(rates, np.ones(1))[1]
