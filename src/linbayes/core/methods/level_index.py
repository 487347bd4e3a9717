"""The levels of a grouping or the times of a series, and the prior of an effect at each."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, or_one
from linbayes.core.linalg.tridiagonal import Tridiagonal

# The range of a log sd, for a response whose own sd is 1. Sums of squares lose a smaller one.
_LEAST_LOG_SD, _MOST_LOG_SD = -9.0, 3.0
_MOST_FISHER_Z = 7.0  # an autocorrelation of 1 - 2e-6, which is all but a random walk


def log_half_cauchy(log_sd: float) -> float:
    """Return the log density of the log of a half-Cauchy sd, but for a constant."""
    if not _LEAST_LOG_SD <= log_sd <= _MOST_LOG_SD:
        return -math.inf
    return log_sd - math.log1p(math.exp(2 * log_sd))


@dataclass(frozen=True)
class LevelIndex:
    """Each row's level of a grouping, or its time in one of some series that lie end to end.

    A grouping's effects are independent. Those of a series are a stationary AR(1) process. Both
    have two hyperparameters: the log sd of the innovation in one step, which for a group is its
    whole effect, and the Fisher z of the autocorrelation ρ = tanh(z), which for a group is 0.
    """

    codes: Indices
    gaps: Vector  # in steps back to the level before; infinite for a group or a series' start
    whole_steps: bool = False  # so that the autocorrelation may be negative

    @staticmethod
    def of_groups(codes: Indices, n_levels: int | None = None) -> LevelIndex:
        if n_levels is None:
            n_levels = int(codes.max()) + 1
        return LevelIndex(codes, np.full(n_levels, np.inf))

    def __len__(self) -> int:
        return len(self.gaps)

    @cached_property
    def linked(self) -> Mask:
        """Mark the levels that follow another in their series."""
        return np.isfinite(self.gaps)

    @cached_property
    def is_series(self) -> bool:
        return bool(self.linked.any())

    @cached_property
    def sizes(self) -> Indices:
        """Count each level's rows."""
        return np.bincount(self.codes, minlength=len(self))

    @cached_property
    def _distinct_steps(self) -> tuple[Vector, Indices]:
        """Return each distinct gap once, and where each level's own stands among them."""
        gaps = np.where(self.linked, self.gaps, 1.0)
        return np.unique(np.rint(gaps) if self.whole_steps else gaps, return_inverse=True)

    def take(self, rows: Indices) -> LevelIndex:
        return replace(self, codes=self.codes[rows])

    def sums(self, values: Vector | Mask) -> Vector:
        """Add up the rows' values within each level."""
        return np.bincount(self.codes, values, len(self)).astype(float, copy=False)

    def means(self, columns: Matrix, weight: Vector | None = None) -> Matrix:
        """Average each column within each level. A level with no weight gets 0."""
        totals = or_one(self.sizes.astype(float) if weight is None else self.sums(weight))
        means = np.empty((len(self), columns.shape[1]))
        for number, column in enumerate(columns.T):
            means[:, number] = self.sums(column if weight is None else column * weight) / totals
        return means

    def is_constant(self, values: Vector | Indices) -> bool:
        """Say whether the rows of each level all have the same value."""
        last = np.empty(len(self), values.dtype)
        last[self.codes] = values
        return bool((last[self.codes] == values).all())

    def precision(self, log_innovation: float, fisher_z: float = 0.0) -> Tridiagonal:
        """Return the prior precision of the effects b.

        Their variance is v = innovation² / (1 - ρ²). Over a gap of k steps,
        b[i] = ρᵏ b[i - 1] + a Gaussian of variance v (1 - ρ²ᵏ).
        """
        variance = (math.exp(log_innovation) * math.cosh(fisher_z)) ** 2
        if not self.is_series:
            return Tridiagonal(np.full(len(self), 1 / variance), np.zeros(len(self)))
        steps, places = self._distinct_steps
        correlations = np.where(self.linked, (math.tanh(fisher_z) ** steps)[places], 0.0)
        innovation_precisions = 1 / (variance * np.maximum(1 - correlations**2, 1e-9))
        links = -correlations * innovation_precisions
        diagonal = innovation_precisions.copy()
        diagonal[:-1] -= (correlations * links)[1:]
        return Tridiagonal(diagonal, links)

    def log_prior(self, log_innovation: float, fisher_z: float) -> float:
        """Return the log prior density of the hyperparameters, but for a constant.

        An effect's sd is half-Cauchy. The autocorrelation has the arcsine distribution, under
        which z has the density 1 / cosh(z).
        """
        lowest = -_MOST_FISHER_Z if self.whole_steps else 0.0
        if not lowest <= fisher_z <= _MOST_FISHER_Z:
            return -math.inf
        log_cosh = math.log(math.cosh(fisher_z))
        return log_half_cauchy(log_innovation + log_cosh) - log_cosh

    def precision_given(self, effects: Vector, rng: np.random.Generator) -> Tridiagonal:
        """Draw the hyperparameters of a series given its effects, and return the prior precision.

        The Fisher z is drawn on a grid, with the innovation sd integrated out under a prior that
        is flat in its log. The variance is then scaled inverse chi-squared.
        """
        grid = np.arange(-3.0 if self.whole_steps else 0.0, _MOST_FISHER_Z, 0.1)
        squares = np.empty(len(grid))
        log_posterior = -np.log(np.cosh(grid))
        for point, fisher_z in enumerate(grid):
            unit = self.precision(0.0, fisher_z)
            squares[point] = max(float(effects @ unit.times(effects)), 1e-200)
            log_squares = len(self) * math.log(squares[point])
            log_posterior[point] += (unit.log_pivots.sum() - log_squares) / 2
        chosen = int(np.argmax(log_posterior + rng.gumbel(size=len(grid))))
        variance = squares[chosen] / rng.chisquare(len(self))
        return self.precision(math.log(variance) / 2, grid[chosen])
