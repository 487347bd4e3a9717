"""The law of a new row: a family's own, averaged over its score and its dispersion."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, ndtri

from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.roots import least_whole, rising_root
from linbayes.core.integration.rules import chi_square
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, capped_exp, log_sum_exp

if TYPE_CHECKING:
    from linbayes.core.families.scalar import Scalar

_FAR = 4.0  # how much a component's score variance may pass the typical one, in a mean


@dataclass(frozen=True)
class AveragedLaw:
    """A spread with finite degrees of freedom is an estimate's, and its dispersion is one too."""

    family: Scalar  # with the dispersion of each component
    score: Vector
    spread: Mixture
    plug_in: bool

    def _moments(self, order: int) -> Matrix:
        """Of each component's mean response, under the log link."""
        squares, weights = self.spread.squares, self.spread.weights
        # Under a heavy-tailed scale this mean is infinite, from scales that no row supports.
        typical = np.exp(np.log(squares + 1e-300) @ weights)[:, None]
        squares = np.minimum(squares, typical + _FAR)
        return capped_exp(order * (self.score[:, None] + self.spread.offsets + order * squares / 2))

    @cached_property
    def mean(self) -> Vector:
        if self.plug_in or not self.family.log_link:
            return self.family.inverse_link(self.score)
        return self._moments(1) @ self.spread.weights

    def std(self) -> Vector:
        weights = self.spread.weights
        if not self.family.log_link:
            zeros = np.zeros_like(self.spread.squares)
            return np.sqrt(self.spread.std() ** 2 + self.family.variance(zeros, zeros) @ weights)
        first, second = self._moments(1), self._moments(2)
        between = np.maximum(second @ weights - (first @ weights) ** 2, 0.0)
        return np.sqrt(between + self.family.variance(first, second) @ weights)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        lower, upper = self.spread.interval(level, self.score)
        return self.family.inverse_link(lower), self.family.inverse_link(upper)

    @cached_property
    def _components(self) -> tuple[Vector, Matrix, Matrix, Matrix]:
        """Their weights and, by row, their scores' means and variances and their dispersions."""
        spread, dof = self.spread, self.spread.dof
        dispersions = np.broadcast_to(self.family.dispersion, spread.squares.shape)
        noise = self.family.link_variance(self.score[:, None])
        spread, dispersions = spread.pooled(dispersions, noise)
        if math.isfinite(dof):
            shares, weights = chi_square(dof)
            spread, dispersions = spread.repeated(weights), dispersions / shares
            spread = replace(spread, squares=spread.squares / shares)
        return spread.weights, self.score[:, None] + spread.offsets, spread.squares, dispersions

    def log_density(self, y: Vector) -> Vector:
        weights, means, variances, dispersions = self._components
        family = self.family.at(dispersions)
        each = family.tilted(y[:, None], means, variances, 1.0)[0] + family.log_peak(y[:, None])
        return log_sum_exp(each + np.log(weights))

    def _averaged(self, function: str, y: Vector, rows: Indices) -> Vector:
        weights, *by_row = self._components
        means, variances, dispersions = (each[rows].ravel() for each in by_row)
        each = self.family.at(dispersions).averaged(
            function, np.repeat(y, len(weights)), means, variances
        )
        return each.reshape(len(rows), len(weights)) @ weights

    def tails(self, y: Vector) -> tuple[Vector, Vector]:
        y, rows = np.floor(y) if self.family.counts else y, np.arange(len(y))
        possible = ~self.family.invalid(y)
        below, above = (
            self._averaged(f, np.where(possible, y, 1.0), rows) for f in ("cdf", "survival")
        )
        return below * possible, np.where(possible, above, 1.0)

    def misses(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self._averaged("shortfall", amount, np.arange(len(amount)))
        return below, np.maximum(below + replace(self, plug_in=False).mean - amount, 0.0)

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, probability: Any) -> Vector:
        """For counts, the least whole number with at least this probability at or below it."""
        weights, means, variances, dispersions = self._components
        family, target = (
            self.family.at(dispersions),
            np.broadcast_to(ndtri(probability), len(means)),
        )
        noise = family.link_variance(means) if family.log_link else dispersions
        centre, width = self.score, np.sqrt((variances + noise) @ weights)
        known = np.flatnonzero(np.isfinite(centre + width + target))
        centre, width, target = centre[known], width[known], target[known]

        def miss(y: Vector, at: Indices) -> Vector:
            below = self._averaged("cdf", y, known[at])
            return ndtri(np.clip(below, 1e-300, 1 - 1e-16)) - target[at]

        def value(z: Vector, at: Indices | slice) -> Vector:
            score = centre[at] + width[at] * z
            return np.exp(np.clip(score, -700.0, 300.0)) if family.log_link else score

        found = np.full(len(means), np.nan)
        if family.counts:
            run = np.maximum(width * expit(centre), 0.1 * (centre < 0))
            start = np.logaddexp(centre, -math.log(2)) + run * target
            found[known] = least_whole(miss, start, run)
        else:
            root = rising_root(lambda z, at: miss(value(z, at), at), target)
            found[known] = value(root, slice(None))
        return found
