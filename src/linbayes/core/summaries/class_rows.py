"""This module picks rows that stand for all the rows of some classes, in any order or units.

A Gaussian classifier is tuned by leaving out each of these in turn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, dense, row_squares
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.moments import Moments

_BINS = 2**18  # into which rows are hashed, and which are drawn whole
_BINS_PER_UNIT = 2**20  # of a row's log squared distance, so the bins wrap around many times
_STAND_INS = 200  # simulated rows for each class


@dataclass(frozen=True)
class ClassRows:
    """A weighted sample of labelled rows, held in memory."""

    x: Matrix  # (rows, columns)
    y: Indices  # each row's class
    weight: Vector  # the total weight of the rows that each stands for
    count: Vector  # the weight that leaving it out removes: one, or its own if that is less
    chance: Vector  # its probability of inclusion in the sample

    @staticmethod
    def of(block: Block) -> ClassRows:
        """Take every row of a block."""
        weight = block.weighted(np.ones(len(block)))
        count, chance = np.minimum(weight, 1.0), np.ones(len(block))
        return ClassRows(dense(block.read()), block.y, weight, count, chance)

    def __len__(self) -> int:
        return len(self.y)

    def __add__(self, other: ClassRows) -> ClassRows:
        return ClassRows(
            np.vstack([self.x, other.x]),
            np.append(self.y, other.y),
            np.append(self.weight, other.weight),
            np.append(self.count, other.count),
            np.append(self.chance, other.chance),
        )

    def take(self, chosen: Indices) -> ClassRows:
        return ClassRows(
            self.x[chosen],
            self.y[chosen],
            self.weight[chosen],
            self.count[chosen],
            self.chance[chosen],
        )

    @property
    def effective_weight(self) -> float:
        """Return the effective sample size, (Σ w)² / Σ (w / chance), which is Σ w if all are in."""
        return float(self.weight.sum() ** 2 / (self.weight / self.chance).sum())


def sample_by_value(
    source: Source, groups: Sequence[Moments | None], sd: Vector, most: int
) -> ClassRows:
    """Return all the rows or, of many, a weighted sample of about `most` distinct ones.

    A row falls in a bin by the low digits of its distance from its class's mean, in units of `sd`.
    Bins are drawn with a chance in proportion to their mass, in which rare classes and far rows
    count for more. So the values alone decide which rows are drawn. A drawn row's weight is divided
    by its chance, as in Horvitz and Thompson's estimator. `groups` has each class's moments.
    """
    if (n_rows := sum(group.n_rows for group in groups if group)) <= most:
        return source.fold(ClassRows.of, ClassRows.__add__)
    means = np.array([group.mean if group else 0 * sd for group in groups])
    weights = np.array([group.weight if group else math.inf for group in groups])
    importance = 1 / weights + len(weights) / weights[np.isfinite(weights)].sum()
    (masses,) = source.total(partial(_bin_masses, means, sd, importance))
    chances = _inclusion_chances(masses, n_rows, most)
    chances[np.random.default_rng(0).random(_BINS) >= chances] = 0.0

    def merge(left: ClassRows, right: ClassRows) -> ClassRows:
        return _without_repeats(left + right, means, sd)

    return source.fold(partial(_drawn, means, sd, chances), merge)


def _bins(means: Matrix, sd: Vector, block: Block) -> tuple[Indices, Vector]:
    """Return each row's bin, and its mean squared distance from its class's mean."""
    tiles = block.dense_tiles()
    squares = np.concatenate([row_squares((x - means[block.y[span]]) / sd) for span, x in tiles])
    squares /= len(sd)
    return np.floor(_BINS_PER_UNIT * np.log(squares + 1e-9)).astype(np.intp) % _BINS, squares


def _bin_masses(means: Matrix, sd: Vector, importance: Vector, block: Block) -> tuple[Vector]:
    """Sum weight × the class's importance × (1 + mean squared distance) over each bin's rows."""
    bins, squares = _bins(means, sd, block)
    masses = block.weighted(importance[block.y] * (1 + squares))
    return (np.bincount(bins, masses, _BINS).astype(np.float64),)


def _inclusion_chances(masses: Vector, n_rows: int, most: int) -> Vector:
    """Return each bin's chance of being drawn, so that about `most` distinct rows are expected."""
    occupied = np.count_nonzero(masses)
    if occupied <= most:
        return np.where(masses > 0, 1.0, 0.0)
    # The share of empty bins tells how many rows are distinct (linear counting), until hardly any
    # are left.
    distinct = -_BINS * math.log1p(-occupied / _BINS) if occupied < 0.99 * _BINS else n_rows
    return np.minimum(masses * (most * occupied / distinct / masses.sum()), 1.0)


def _drawn(means: Matrix, sd: Vector, chances: Vector, block: Block) -> ClassRows:
    """Return a block's rows in the drawn bins. `chances` is 0 for every other bin."""
    chance = chances[_bins(means, sd, block)[0]]
    chosen = np.flatnonzero(chance)
    rows = ClassRows.of(block.take(chosen))
    rows = replace(rows, weight=rows.weight / chance[chosen], chance=chance[chosen])
    return _without_repeats(rows, means, sd)


def _without_repeats(rows: ClassRows, means: Matrix, sd: Vector) -> ClassRows:
    """Merge equal rows, which a random projection finds, and add up their weights."""
    values = np.column_stack([(rows.x - means[rows.y]) / sd, rows.y, rows.count])
    keys = (values * np.random.default_rng(1).normal(size=values.shape[1])).sum(axis=1)
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    weight = np.bincount(places, rows.weight).astype(np.float64)
    return replace(rows.take(first), weight=weight)


def stand_ins(groups: Sequence[Moments | None], weights: Vector) -> ClassRows:
    """Simulate rows of Gaussian classes, given their sample moments, with these total weights.

    Given its class's mean and scatter RᵀR, a row is the mean plus sqrt(1 - 1/n) uᵀR, where u is
    the first few coordinates of a random unit vector in n - 1 dimensions. So it can be left out of
    those moments as a real row can.
    """
    by_class = []
    ones = np.ones(_STAND_INS)
    for k in np.flatnonzero(weights).tolist():
        group = groups[k]
        assert group is not None
        root = group.triangular().factor[: max(group.n_rows - 1, 0)]
        n = max(group.weight, 1.0)
        rng = np.random.default_rng(0)
        z = rng.standard_normal((_STAND_INS, len(root)))
        squares = row_squares(z) + rng.chisquare(max(n - 1 - len(root), 1e-9), _STAND_INS)
        moves = z * np.sqrt((1 - 1 / n) / np.maximum(squares, 1e-300))[:, None]
        x, y = group.mean + moves @ root, np.full(_STAND_INS, k)
        weight = np.full(_STAND_INS, weights[k] / _STAND_INS)
        by_class.append(ClassRows(x, y, weight, count=ones, chance=ones))
    return reduce(ClassRows.__add__, by_class)
