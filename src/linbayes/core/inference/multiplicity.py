"""This module adjusts tests and intervals to hold for a whole table of estimates at once.

Each adjustment controls the family-wise error rate.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc, fdtrc, ndtri

from linbayes.common.arrays import Matrix, Vector, or_one, row_squares, runs
from linbayes.core.integration.mixture import t_cdf, t_quantile
from linbayes.core.integration.points import halton

_DIRECTIONS = 2**16  # the most quasi-random directions over which `Correlated` averages
_BINS = 512  # into which their results are pooled, so that a tail is cheap to evaluate


def holm(p_values: Vector) -> Vector:
    """Return Holm's step-down adjusted p-values. A NaN stays, and is not counted as a test.

    The j-th least of m is multiplied by m - j + 1, and then raised to any before it.
    """
    order = np.argsort(p_values)[: int(np.isfinite(p_values).sum())]
    adjusted = p_values.copy()
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)


class Largest(Protocol):
    """The null distribution of the largest |t| statistic in a table of estimates."""

    @property
    def count(self) -> int:
        """Return the number of estimates."""

    def tail(self, t: float, dof: float) -> float:
        """Return the chance that the largest |t| passes t, at these degrees of freedom."""


@dataclass(frozen=True)
class AllPairs:
    """The largest |t| among all differences of some means, by Tukey's studentised range."""

    n_means: int

    @property
    def count(self) -> int:
        return math.comb(self.n_means, 2)

    def tail(self, t: float, dof: float) -> float:
        from scipy.stats import studentized_range

        return float(studentized_range.sf(math.sqrt(2) * t, self.n_means, dof))


@dataclass(frozen=True)
class Correlated:
    """The largest |t| among estimates with any correlations, which generalises Dunnett's test.

    The whitened errors are a radius r times a uniform direction, and r² / rank has an F
    distribution. If the largest |t| in a direction is r m, its tail there is P(r > t / m). That is
    averaged over the directions (the spherical-radial method).
    """

    count: int
    rank: int  # of the estimates' correlation matrix
    unit_maxima: Vector  # values of m, the largest |t| at a radius of 1
    shares: Vector  # the share of the directions that each value stands for

    @staticmethod
    def of(loadings: Matrix) -> Correlated:
        """Tabulate the distribution for estimates whose covariance is `loadings @ loadings.T`."""
        unit = loadings / or_one(np.sqrt(row_squares(loadings)))[:, None]
        values, vectors = np.linalg.eigh(unit @ unit.T)
        positive = np.flatnonzero(values > 1e-9)[::-1]
        if not (rank := len(positive)):
            return Correlated(len(unit), 1, np.ones(1), np.ones(1))
        root = vectors[:, positive] * np.sqrt(values[positive])
        z = ndtri(halton(max(min(_DIRECTIONS, 2**21 // rank), 2048), rank))
        largest = np.concatenate([np.abs(run @ root.T).max(axis=1) for run in runs(z, 2048)])
        bins = np.array_split(np.sort(largest / np.sqrt(row_squares(z))), _BINS)
        unit_maxima, sizes = np.array([(members.mean(), len(members)) for members in bins]).T
        return Correlated(len(unit), rank, unit_maxima, sizes / len(z))

    def tail(self, t: float, dof: float) -> float:
        squared_radii = (t / self.unit_maxima) ** 2
        if math.isinf(dof):
            return float(chdtrc(self.rank, squared_radii) @ self.shares)
        return float(fdtrc(self.rank, dof, squared_radii / self.rank) @ self.shares)


def adjusted_p_value(largest: Largest, p_value: float, dof: float) -> float:
    """Return the chance that the table's largest |t| passes the one with this two-sided p-value.

    Far in the tail that chance has few digits, so Bonferroni's bound is returned.
    """
    bonferroni = min(largest.count * p_value, 1.0)
    if not bonferroni > 1e-6 or math.isnan(dof):
        return bonferroni
    return float(np.clip(largest.tail(-t_quantile(p_value / 2, dof), dof), p_value, bonferroni))


def level_for_each(largest: Largest, level: float, dof: float) -> float:
    """Return the level that each interval needs, for all to hold together at the given level.

    Its critical value lies between the unadjusted one and Bonferroni's.
    """
    unadjusted, bonferroni = -t_quantile((1 - level) / 2 / np.array([1, largest.count]), dof)

    def excess(t: float) -> float:
        return largest.tail(t, dof) - (1 - level)

    if not excess(unadjusted) > 0:
        return level
    critical = (
        bonferroni if excess(bonferroni) >= 0 else brentq(excess, unadjusted, bonferroni, xtol=1e-9)
    )
    return float(1 - 2 * t_cdf(np.array(-critical), dof))
