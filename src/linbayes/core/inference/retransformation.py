"""This module tests whether the training rows deny a mean that comes from a model of their logs.

Such a mean is exp(η) times a factor, the mean of exp(noise). It rests on the noise of the logs
having one shape in every row. So the rows' own total is compared with the model's in some cells:
all the rows together, each level of a category, and each fifth of a number.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Array, Mask, Matrix, Vector, capped_exp, or_one
from linbayes.common.columns import Categories, Column
from linbayes.core.predictive.residuals import ResidualDistribution

_FALSE_ALARMS = 0.01  # the chance that each of two tests is allowed, over all of a model's cells
# The shares by which an answer may be off, however many rows show it.
_TOLERANCE = 0.15  # of a mean in all, as any simple formula misses a little
_OF_SHAPE = 0.06  # of a mean through the shape of the noise, which is the fault of taking logs
_OF_EFFECT = 0.25  # of an effect, through that shape
_LEAST_GAP = 0.02  # of the mean, where the effect itself is small
_NEGLIGIBLE = 0.1  # standard errors of the mean log, by which smearing must move a mean


class CellSums(NamedTuple):
    """Weighted sums over the rows of each cell, of y + shift and of what the model expects of it.

    A variance takes each row's `chance` in place of its weight.
    """

    weight: Array
    chance: Array
    seen: Array  # y + shift
    smeared: Array  # its mean over the residuals' own distribution
    gaussian: Array  # its mean over Gaussian noise of the same variance
    ratio: Array  # of what was seen to the smeared mean
    squared_gap: Array  # between what was seen and the smeared mean
    variance: Array  # of that gap, by all the rows' residuals
    relative_variance: Array  # the same, over the square of the mean
    eta: Array
    residual: Array  # of the log
    eta_by_residual: Array
    z: Array  # the residual, over the sd of the row's noise
    z_squared: Array
    sd: Array  # of the noise


@dataclass(frozen=True)
class LoggedRows:
    """Some rows on the log scale. A censored row has the means of its terms over its range."""

    weight: Vector
    chance: Vector  # what a row's variance is multiplied by, in that of a weighted sum
    eta: Vector
    sd: Vector  # of the noise
    z: Matrix  # by row, values that the standardised residual may have
    shares: Vector  # of those values

    def distribution(self) -> ResidualDistribution:
        """Return the empirical distribution of the standardised residuals."""
        return ResidualDistribution.of(self.z.ravel(), np.outer(self.weight, self.shares).ravel())

    def summands(self, distribution: ResidualDistribution) -> Matrix:
        """Return the terms of `CellSums`, with the rows on the last axis."""
        eta, sd, weight, chance = self.eta, self.sd, self.weight, self.chance
        seen = capped_exp(eta[:, None] + sd[:, None] * self.z) @ self.shares
        factor = distribution.log_factor(sd)
        z = self.z @ self.shares
        smeared = capped_exp(eta + factor)
        relative = chance * distribution.relative_variance(sd)
        terms = CellSums(
            weight=weight,
            chance=chance,
            seen=weight * seen,
            smeared=weight * smeared,
            gaussian=weight * capped_exp(eta + sd**2 * distribution.moment(2) / 2),
            ratio=weight * (capped_exp(sd[:, None] * self.z - factor[:, None]) @ self.shares),
            squared_gap=chance * (seen - smeared) ** 2,
            variance=relative * smeared**2,
            relative_variance=relative,
            eta=weight * eta,
            residual=weight * sd * z,
            eta_by_residual=weight * eta * sd * z,
            z=weight * z,
            z_squared=weight * (self.z**2 @ self.shares),
            sd=weight * sd,
        )
        return np.array(terms)


@dataclass(frozen=True)
class ColumnCells:
    """The rows as one column divides them: by its labels, or from each of its edges to the next."""

    labels: tuple[str, ...]
    edges: Vector  # where each cell but the first begins
    sums: Matrix  # by field of `CellSums`, and by cell

    def holding(self, values: Column, chosen: Mask, *, boolean: bool) -> Mask:
        """Return whether each of a column's values lies in one of the chosen cells."""
        if not self.labels:
            return chosen[np.searchsorted(self.edges, np.asarray(values), side="right")]
        categories = Categories.of(values, boolean=boolean)
        labels = set(compress(self.labels, chosen))
        return np.array([label in labels for label in categories.labels], bool)[categories.codes]

    def merge(self, other: ColumnCells) -> ColumnCells:
        """Return the sums of both sets of rows, with the labels of either."""
        if self.labels == other.labels:
            return replace(self, sums=self.sums + other.sums)
        labels = sorted({*self.labels, *other.labels})
        places = {label: place for place, label in enumerate(labels)}
        sums = np.zeros((len(self.sums), len(labels)))
        for cells in self, other:
            sums[:, [places[label] for label in cells.labels]] += cells.sums
        return replace(self, labels=tuple(labels), sums=sums)


@dataclass(frozen=True)
class Denial:
    """A cell whose own mean is not the model's. The column is empty for all the rows together."""

    column: str
    cell: int
    observed: float  # the mean of the cell's responses
    expected: float  # the model's mean for those rows


@dataclass(frozen=True)
class Retransformation:
    """What a model keeps of its training rows, where its means are worked out from logs."""

    residuals: ResidualDistribution
    columns: dict[str, ColumnCells]  # the name "" has one cell, of all the rows
    shift: float  # the logs are of the response plus this
    least: float  # of the responses
    level_variance: float  # the variance of the fitted log, at the average row
    gaussian_fit: bool  # whether the fit took the noise of the logs to be Gaussian
    centred: bool  # whether it made the residuals' mean 0
    can_smear: bool

    @cached_property
    def _all(self) -> CellSums:
        """The sums over all the rows."""
        return CellSums(*self.columns[""].sums[:, 0])

    @cached_property
    def _noise(self) -> ResidualDistribution:
        """The distribution of a new row's noise, over the sd that the model gives it."""
        distribution = self.residuals.centred() if self.centred else self.residuals
        return distribution.scaled() if self.gaussian_fit else distribution

    @cached_property
    def _is_gaussian(self) -> bool:
        """Whether the factor exp(σ² / 2) stands: the rows allow it, or their own is as good."""
        if not self.gaussian_fit:
            return False
        overall = self._all
        n = float(overall.weight**2 / overall.chance)  # the effective number of rows
        sd = float(overall.sd / overall.weight)
        change = abs(float(self._noise.log_factor(sd)) - sd**2 / 2)
        return change < _NEGLIGIBLE * sd / math.sqrt(n) or not self._noise.denies_gaussian(n)

    @property
    def smeared_noise(self) -> ResidualDistribution | None:
        """The distribution that means are to be averaged over, or None if that is Gaussian."""
        return self._noise if self.can_smear and not self._is_gaussian else None

    @property
    def smeared_variance(self) -> float:
        """The variance of the log of the smeared mean, at the average row."""
        return float(self._all.relative_variance / self._all.weight**2)

    def denied_cells(self, column: str) -> Mask:
        """Return the cells of a column whose own means are clearly not the model's, and by much."""
        tolerance = _OF_SHAPE if self._judges_factor(column) else _TOLERANCE
        return self._comparisons[column].is_far(tolerance)

    @cached_property
    def denied_share(self) -> float:
        """The share of the rows that are in denied cells, counted once for each column."""
        by_column = (
            CellSums(*cells.sums).weight @ self.denied_cells(name)
            for name, cells in self.columns.items()
        )
        return float(sum(by_column) / self._all.weight)

    def denial(self, column: str, *, of_effect: bool = False) -> Denial | None:
        """Return the cell of a column that denies its mean most, if any does.

        An effect is also denied where the means are near enough, but their differences are not.
        """
        if column not in self.columns:
            return None
        comparison, denied = self._comparisons[column], self.denied_cells(column)
        if of_effect and not denied.any() and comparison.distorts_effect():
            denied = comparison.is_clear
        if not denied.any():
            return None
        cell = int(np.argmax(np.where(denied, comparison.scores, -1.0)))
        return Denial(
            column, cell, float(comparison.observed[cell]), float(comparison.expected[cell])
        )

    def _judges_factor(self, column: str) -> bool:
        """Say whether this is the cell of all rows, in a model that keeps a factor they deny."""
        return not (column or self.can_smear or self._is_gaussian)

    @cached_property
    def _comparisons(self) -> dict[str, _Comparison]:
        """Each column's comparison, with Bonferroni's correction over all the cells."""
        n_cells = sum(cells.sums.shape[1] for cells in self.columns.values())
        critical = -float(ndtri(_FALSE_ALARMS / n_cells / 2))
        return {name: self._compared(name, critical) for name in self.columns}

    def _compared(self, column: str, critical: float) -> _Comparison:
        """Compare each cell's totals. A score past `critical` is beyond chance.

        An amount's tail makes the gap a weak test, and the larger of two variances keeps it safe.
        The logs make a strong one, and where they show a fault a modest gap bears it out.
        """
        sums = CellSums(*self.columns[column].sums)
        of_factor = self._judges_factor(column)
        weight = or_one(sums.weight)
        overall = self._all
        # Shrinkage leaves a row's residual correlated with its fitted value.
        cross_product = overall.eta_by_residual - overall.eta * overall.residual / overall.weight
        expected = sums.gaussian if of_factor else sums.smeared
        expected = expected * capped_exp(cross_product / overall.weight)
        gap = np.abs(sums.seen - expected)
        scores = gap / np.sqrt(or_one(np.maximum(sums.squared_gap, sums.variance)))
        has_fault = of_factor | (self._log_scores(sums) > critical)
        is_borne_out = gap > 2 * np.sqrt(np.minimum(sums.squared_gap, sums.variance))
        misfit = sums.residual / weight - overall.residual / overall.weight
        shape = sums.ratio / weight * capped_exp(-misfit) / (overall.ratio / overall.weight)
        return _Comparison(
            observed=sums.seen / weight - self.shift,
            expected=expected / weight - self.shift,
            of_shape=expected / weight * (shape - 1),
            scores=scores,
            is_clear=(sums.weight > 0) & ((scores > critical) | (has_fault & is_borne_out)),
        )

    def _log_scores(self, sums: CellSums) -> Vector:
        """Return by cell the larger normal score: of its residuals' mean, or of their variance."""
        overall = self._all
        weight = or_one(sums.weight)
        n = np.maximum(weight**2 / or_one(sums.chance), 1.0)
        square = overall.z_squared / overall.weight or 1.0
        of_mean = (sums.z / weight - overall.z / overall.weight) * np.sqrt(n / square)
        # A mean square is as a chi-square, whose cube root is Gaussian (Wilson and Hilferty, 1931).
        variance = max(self.residuals.scaled().moment(4) - 1, 0.5) / (9 * n)
        of_variance = (np.cbrt(sums.z_squared / weight / square) - 1 + variance) / np.sqrt(variance)
        return np.maximum(np.abs(of_mean), np.abs(of_variance))


@dataclass(frozen=True)
class _Comparison:
    """By cell, the rows' own mean of the response and the model's."""

    observed: Vector
    expected: Vector
    of_shape: Vector  # the part of their gap that a well-fitted mean of the logs would leave
    scores: Vector  # their gap, over its standard error
    is_clear: Mask  # whether the gap is beyond chance

    @property
    def _size(self) -> Vector:
        """The smaller of the two means, which tolerances are shares of."""
        return np.minimum(np.abs(self.observed), np.abs(self.expected))

    def is_far(self, tolerance: float) -> Mask:
        """Mark the cells whose gap is beyond chance, and large in all or through the shape."""
        gap = np.abs(self.observed - self.expected)
        for_shape = np.minimum(gap, np.abs(self.of_shape)) > _OF_SHAPE * self._size
        return self.is_clear & (for_shape | (gap > tolerance * self._size))

    def distorts_effect(self) -> bool:
        """Say whether the noise's shape moves the clear cells by much of the column's effect."""
        gaps = np.append(self.of_shape[self.is_clear], 0.0)
        least = max(_OF_EFFECT * np.ptp(self.observed), _LEAST_GAP * self._size.mean())
        return bool(np.ptp(gaps) > least)
