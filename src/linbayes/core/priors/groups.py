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
from linbayes.core.priors.paths import PathRoot
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.priors.scale import log_half_t
from linbayes.core.summaries.layout import Grouping

_LKJ = 2.0
# Where a likelihood is greatest at a limit, these stand for it.
_LEAST_ODDS, _LEAST_DECAY = -7.0, 1e-3  # of a correlation, as a log; over a whole series
_MOST_FRESH = 1000.0  # a path's step, against the least that the rows could show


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
        factors = []
        for each in self._sets:
            factor = unit * np.exp(theta[:, each.sds, None])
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
    """Half-t on a path's sd, and uniform on its correlation, whose log odds come last in θ."""

    floors_noise: bool = False  # the path could take the noise's place, and the fit is in its unit

    @cached_property
    def is_sd(self) -> Mask:
        return np.array([True, False])

    def log_density(self, theta: Matrix) -> Vector:
        return (
            log_half_t(theta[:, 0]) - np.logaddexp(0, theta[:, 1]) - np.logaddexp(0, -theta[:, 1])
        )

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> PathRoot:
        return self._along(super().root(theta, unit, fixed).values, np.logaddexp(0, -theta[:, 1]))

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> PathRoot:
        assert self.grouping.timeline is not None
        most = math.log(self.grouping.timeline.span / _LEAST_DECAY)
        rates = np.logaddexp(0, -np.clip(theta[:, 1], _LEAST_ODDS, most))
        if self.floors_noise:
            reach = np.arcsinh(_MOST_FRESH / np.sqrt(-np.expm1(-2 * rates)))[:, None]
            theta = np.clip(theta, -reach, reach)
        return self._along(super().free_root(theta, resolution, fixed).values, rates)

    def _along(self, values: Array, rates: Vector) -> PathRoot:
        assert self.grouping.timeline is not None
        return PathRoot(values, self.grouping.n_levels, rates, self.grouping.timeline.gaps)
