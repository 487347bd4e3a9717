"""Tests and intervals that hold for a whole table of estimates at once."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc, fdtrc, ndtri

from linbayes.core.integration.mixture import t_cdf, t_quantile
from linbayes.core.integration.points import halton
from linbayes.core.linalg.arrays import Matrix, Vector, or_one, row_squares, runs

_DIRECTIONS, _BINS = 2**16, 512


def holm(p_values: Vector) -> Vector:
    """Adjusted for being many. Undefined ones don't count."""
    order = np.argsort(p_values)[: int(np.isfinite(p_values).sum())]
    adjusted = p_values.copy()
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)


class Largest(Protocol):
    """The law of the largest |t| in a table, where nothing has any effect."""

    @property
    def count(self) -> int:
        """Of the table's rows."""

    def tail(self, t: float, dof: float) -> float: ...


@dataclass(frozen=True)
class AllPairs:
    """Tukey's: the studentised range of some means."""

    n_means: int

    @property
    def count(self) -> int:
        return math.comb(self.n_means, 2)

    def tail(self, t: float, dof: float) -> float:
        from scipy.stats import studentized_range

        return float(studentized_range.sf(math.sqrt(2) * t, self.n_means, dof))


@dataclass(frozen=True)
class Correlated:
    """Dunnett's, for any correlations. Along each direction of the errors, the radius has an F law.

    `reaches` are values of the largest |t| at a radius of 1, and `shares` how often they occur.
    """

    count: int
    rank: int
    reaches: Vector
    shares: Vector

    @staticmethod
    def of(loadings: Matrix) -> Correlated:
        """Products of the rows of `loadings` are the estimates' covariances."""
        unit = loadings / or_one(np.sqrt(row_squares(loadings)))[:, None]
        values, vectors = np.linalg.eigh(unit @ unit.T)
        kept = np.flatnonzero(values > 1e-9)[::-1]
        if not len(kept):
            return Correlated(len(unit), 1, np.ones(1), np.ones(1))
        root = vectors[:, kept] * np.sqrt(values[kept])
        z = ndtri(halton(max(min(_DIRECTIONS, 2**21 // len(kept)), 2048), len(kept)))
        largest = np.concatenate([np.abs(run @ root.T).max(axis=1) for run in runs(z, 2048)])
        bins = np.array_split(np.sort(largest / np.sqrt(row_squares(z))), _BINS)
        reaches, sizes = np.array([(each.mean(), len(each)) for each in bins]).T
        return Correlated(len(unit), len(kept), reaches, sizes / len(z))

    def tail(self, t: float, dof: float) -> float:
        squares = (t / self.reaches) ** 2
        if math.isinf(dof):
            return float(chdtrc(self.rank, squares) @ self.shares)
        return float(fdtrc(self.rank, dof, squares / self.rank) @ self.shares)


def adjusted_p_value(largest: Largest, p_value: float, dof: float) -> float:
    """Far in the tail the integral has few digits, and Bonferroni's bound is all but exact."""
    bound = min(largest.count * p_value, 1.0)
    if not bound > 1e-6 or math.isnan(dof):
        return bound
    return float(np.clip(largest.tail(-t_quantile(p_value / 2, dof), dof), p_value, bound))


def level_for_each(largest: Largest, level: float, dof: float) -> float:
    """The level of each interval, at which all hold together with this one."""
    alone, bound = -t_quantile((1 - level) / 2 / np.array([1, largest.count]), dof)

    def excess(t: float) -> float:
        return largest.tail(t, dof) - (1 - level)

    if not excess(alone) > 0:
        return level
    critical = bound if excess(bound) >= 0 else brentq(excess, alone, bound, xtol=1e-9)
    return float(1 - 2 * t_cdf(np.array(-critical), dof))
