"""A design with one large category, summarised without a column for each level."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from linbayes.core.linalg import doubled
from linbayes.core.linalg.arrays import Matrix, Vector, or_one
from linbayes.core.linalg.factor import triangularise
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.block_factor import choose_shift
from linbayes.core.summaries.blocks import Block, LevelRows, Source
from linbayes.core.summaries.layout import INTERCEPT, Grouping, LargeCategory
from linbayes.core.summaries.moments import Moments, block_moments, check_square_fits


def by_number(columns: range, block: Block) -> Block:
    """With the category's columns as a grouping, and the others dense."""
    x, others = block.read(), np.delete(np.arange(block.x.shape[1]), columns)
    selector = np.zeros((x.shape[1], len(others) + 1))
    selector[others, np.arange(len(others))] = 1.0
    selector[columns.start : columns.stop, -1] = np.arange(1, len(columns) + 1)
    found = x @ selector
    groups = (LevelRows(found[:, -1].astype(np.intp), np.ones((len(block), 1))),)
    return replace(block, x=found[:, :-1], rows=None, x_low=None, groups=groups)


def _pieces(large: LargeCategory, block: Block) -> Iterator[Block]:
    width = large.rest.n_slopes + 1
    pieces = block.pieces(max(2**21, 2 * large.n_levels * width), width=width)
    return map(partial(by_number, large.columns), pieces)


def as_grouping(source: Source, large: LargeCategory, sd: float) -> Source:
    """The same model, if each level has an effect of this sd about the intercept."""
    levels = tuple(map(str, range(large.n_levels)))
    grouping = Grouping("", levels, (INTERCEPT,), (), np.zeros(1), sd)
    layout = replace(large.rest, groups=(grouping,))
    parts = source.parts.split(partial(_pieces, large))
    return replace(source, parts=parts, layout=layout, sparse=False)


@dataclass(frozen=True)
class LevelMoments:
    """The other columns and the responses: their means by level, and the scatter about those."""

    start: int  # of the category's columns
    weights: Vector
    shift: Vector
    means: Matrix  # less the shift
    within: Moments

    @staticmethod
    def of(large: LargeCategory, block: Block) -> LevelMoments:
        (levels,), weight = block.groups, 1.0 if block.weight is None else block.weight
        block = replace(block, y=block.y.reshape(len(block), -1))
        shift, width = choose_shift(block), block.x.shape[1]
        values = np.empty((len(block), len(shift)), order="F")
        np.subtract(block.x, shift[:width], out=values[:, :width])
        np.subtract(block.y, shift[width:], out=values[:, width:])
        weights = np.bincount(levels.codes, block.weight, large.n_levels).astype(np.float64)
        means = by_level(levels.codes, large.n_levels, values.T * weight) / or_one(weights)
        values -= means.take(levels.codes, axis=1).T
        gaps = Block(values[:, :width], values[:, width:], block.weight)
        within = block_moments(large.rest.names, gaps)
        return LevelMoments(large.columns.start, weights, shift, means.T, within)

    def merge(self, other: LevelMoments) -> LevelMoments:
        weights = self.weights + other.weights
        gaps, shares = (
            other.means + (other.shift - self.shift) - self.means,
            other.weights / or_one(weights),
        )
        within = self.within.merge(other.within)
        factor = triangularise(within.factor, np.sqrt(self.weights * shares)[:, None] * gaps)
        means = self.means + shares[:, None] * gaps
        return LevelMoments(self.start, weights, self.shift, means, replace(within, factor=factor))

    @property
    def average(self) -> Vector:
        """Of all the rows, less the shift."""
        return self.weights @ self.means / self.within.weight

    def _between(self) -> Matrix:
        return np.sqrt(self.weights)[:, None] * (self.means - self.average)

    def pooled(self) -> Moments:
        """Without the category."""
        mean, low = doubled.add(self.shift, self.average)
        factor = triangularise(self.within.factor, self._between())
        return replace(self.within, mean=mean, mean_low=low, factor=factor)

    def expanded(self) -> Moments:
        """With a column for each level after the first."""
        check_square_fits(
            len(self.weights), "Here a large category needs a column for each level, which"
        )
        pooled, shares = self.pooled(), self.weights / self.within.weight
        levels = np.sqrt(self.weights)[:, None] * (np.eye(len(shares)) - shares)[:, 1:]
        rows = np.vstack([self._between(), self.within.factor])
        levels = np.pad(levels, ((0, len(self.within.factor)), (0, 0)))
        factor = triangularise(np.hstack([rows[:, : self.start], levels, rows[:, self.start :]]))
        mean = np.insert(pooled.mean, self.start, shares[1:])
        low = np.insert(pooled.mean_low, self.start, 0 * shares[1:])
        return replace(pooled, mean=mean, mean_low=low, factor=factor)


def _of_block(large: LargeCategory, block: Block) -> LevelMoments:
    return reduce(LevelMoments.merge, (LevelMoments.of(large, p) for p in _pieces(large, block)))


def summarise_levels(
    source: Source, large: LargeCategory, previous: LevelMoments | None = None
) -> LevelMoments:
    found = source.fold(partial(_of_block, large), LevelMoments.merge)
    return found if previous is None else previous.merge(found)
