"""This module summarises a design with one large category, without a column for each level.

As in a one-way analysis of covariance, the scatter splits into parts within and between levels.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.core.linalg import doubled
from linbayes.core.linalg.factor import triangularise
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.block_factor import choose_shift
from linbayes.core.summaries.blocks import Block, LevelRows, Source
from linbayes.core.summaries.layout import INTERCEPT, Grouping, LargeCategory
from linbayes.core.summaries.moments import Moments, block_moments, check_square_fits


def by_number(columns: range, block: Block) -> Block:
    """Replace a category's indicator columns by a grouping that holds each row's level number.

    The baseline is level 0. The other columns become dense.
    """
    x = block.read()
    others = np.delete(np.arange(x.shape[1]), columns)
    # One product copies the other columns, and makes a last one of the level numbers.
    selector = np.zeros((x.shape[1], len(others) + 1))
    selector[others, np.arange(len(others))] = 1.0
    selector[columns.start : columns.stop, -1] = np.arange(1, len(columns) + 1)
    selected = x @ selector
    groups = (LevelRows(selected[:, -1].astype(np.intp), np.ones((len(block), 1))),)
    return replace(block, x=selected[:, :-1], rows=None, x_low=None, groups=groups)


def _pieces(large: LargeCategory, block: Block) -> Iterator[Block]:
    """Yield the block `by_number`, in pieces that are small enough to make dense."""
    width = large.rest.n_slopes + 1
    pieces = block.pieces(max(2**21, 2 * large.n_levels * width), width=width)
    return map(partial(by_number, large.columns), pieces)


def as_grouping(source: Source, large: LargeCategory, sd: float) -> Source:
    """Return the rows with the large category as a random intercept whose sd is known."""
    levels = tuple(map(str, range(large.n_levels)))
    grouping = Grouping("", levels, (INTERCEPT,), (), np.zeros(1), sd)
    layout = replace(large.rest, groups=(grouping,))
    parts = source.parts.split(partial(_pieces, large))
    return replace(source, parts=parts, layout=layout, sparse=False)


@dataclass(frozen=True)
class LevelMoments:
    """The means of [other columns, responses] in each level, and the scatter about those means."""

    start: int  # the place of the category's first column in the full design
    weights: Vector  # (levels,): the total weight in each
    shift: Vector  # (columns,): a point near the overall mean
    means: Matrix  # (levels, columns), less the shift
    within: Moments  # of the rows less their levels' means

    @staticmethod
    def of(large: LargeCategory, block: Block) -> LevelMoments:
        """Summarise a block that `by_number` has made."""
        (levels,) = block.groups
        weight = 1.0 if block.weight is None else block.weight
        block = replace(block, y=block.y.reshape(len(block), -1))
        shift = choose_shift(block)
        width = block.x.shape[1]
        values = np.empty((len(block), len(shift)), order="F")
        np.subtract(block.x, shift[:width], out=values[:, :width])
        np.subtract(block.y, shift[width:], out=values[:, width:])
        weights = np.bincount(levels.codes, block.weight, large.n_levels).astype(np.float64)
        means = by_level(levels.codes, large.n_levels, values.T * weight) / or_one(weights)
        values -= means.take(levels.codes, axis=1).T
        deviations = Block(values[:, :width], values[:, width:], block.weight)
        within = block_moments(large.rest.names, deviations)
        return LevelMoments(large.columns.start, weights, shift, means.T, within)

    def merge(self, other: LevelMoments) -> LevelMoments:
        """Return the summary of both sets of rows.

        In each level, the gap d between the two means adds w₁w₂ / (w₁ + w₂) d dᵀ to the scatter.
        """
        weights = self.weights + other.weights
        gaps = other.means + (other.shift - self.shift) - self.means
        shares = other.weights / or_one(weights)
        within = self.within.merge(other.within)
        factor = triangularise(within.factor, np.sqrt(self.weights * shares)[:, None] * gaps)
        means = self.means + shares[:, None] * gaps
        return LevelMoments(self.start, weights, self.shift, means, replace(within, factor=factor))

    @property
    def average(self) -> Vector:
        """Return the mean of all the rows, less the shift."""
        return self.weights @ self.means / self.within.weight

    def _between(self) -> Matrix:
        """Return a root of the scatter between the levels' means: (levels, columns)."""
        return np.sqrt(self.weights)[:, None] * (self.means - self.average)

    def pooled(self) -> Moments:
        """Return the moments of the design without the category."""
        mean, low = doubled.add(self.shift, self.average)
        factor = triangularise(self.within.factor, self._between())
        return replace(self.within, mean=mean, mean_low=low, factor=factor)

    def expanded(self) -> Moments:
        """Return the moments of the full design, with an indicator for each level but the first."""
        check_square_fits(
            len(self.weights), "Here a large category needs a column for each level, which"
        )
        pooled = self.pooled()
        shares = self.weights / self.within.weight
        indicators = np.sqrt(self.weights)[:, None] * (np.eye(len(shares)) - shares)[:, 1:]
        rows = np.vstack([self._between(), self.within.factor])
        indicators = np.pad(indicators, ((0, len(self.within.factor)), (0, 0)))
        factor = triangularise(
            np.hstack([rows[:, : self.start], indicators, rows[:, self.start :]])
        )
        mean = np.insert(pooled.mean, self.start, shares[1:])
        low = np.insert(pooled.mean_low, self.start, np.zeros(len(shares) - 1))
        return replace(pooled, mean=mean, mean_low=low, factor=factor)


def _of_block(large: LargeCategory, block: Block) -> LevelMoments:
    return reduce(LevelMoments.merge, (LevelMoments.of(large, p) for p in _pieces(large, block)))


def summarise_levels(
    source: Source, large: LargeCategory, previous: LevelMoments | None = None
) -> LevelMoments:
    """Summarise the rows by level in one pass, and add them to any earlier summary."""
    moments = source.fold(partial(_of_block, large), LevelMoments.merge)
    return moments if previous is None else previous.merge(moments)
