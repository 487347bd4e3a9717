"""What a known group or series says of a new row's predictors.

The predictors' law is that of a row of an unknown group. For each level a model also keeps the
mean of its rows' residuals under that law. This is a noisy measurement of the level's effect, so
it moves a new row's Gaussian and narrows it. Means are rounded, so that no row's value can be
read back from a level that has few rows, or whose rows are all alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from linbayes.core.families.predictors import PredictorLaw
from linbayes.core.linalg.arrays import Indices, Matrix, Vector

ROUNDING = 0.5
"""The step to which a level's mean is rounded, in sds of the predictor."""

_LEAST_SHARE = 1e-3  # of a new row's variance that is left when all its levels are known
_FARTHEST = 24  # steps from a series' end, in half powers of two, past which it says nothing


class Clue(NamedTuple):
    """One grouping's word on some rows. Rows of one kind are narrowed alike."""

    offsets: Matrix
    kinds: Indices
    explained: dict[int, Matrix]  # by kind: what is taken from the covariance


def _measured(means: Matrix, kinds: Indices, covariances: dict[int, tuple[Matrix, Matrix]]) -> Clue:
    """Condition on the means, given their covariance with a new row and their own, by kind."""
    offsets, explained = np.zeros_like(means), {}
    for kind, (cross, variance) in covariances.items():
        gain = np.linalg.solve(variance + ROUNDING**2 / 12 * np.eye(len(cross)), cross.T).T
        offsets[kinds == kind] = means[kinds == kind] @ gain.T
        explained[kind] = gain @ cross.T
    return Clue(offsets, kinds, explained)


@dataclass(frozen=True)
class GroupMeans:
    """The predictors of one grouping's levels."""

    between: Matrix  # the covariance of the levels' effects on the numbers
    within: Matrix
    counts: Vector  # of each level's rows
    means: Matrix  # by level and number
    tilts: tuple[Matrix, ...]  # for each category: what a level adds to each log chance, if kept

    def clue(self, levels: Indices) -> Clue:
        """A level past the last one is unknown."""
        known = np.minimum(levels, len(self.counts) - 1)
        counts = np.where(levels == known, self.counts[known], 0.0)
        kinds = np.where(counts >= 1, np.log2(np.maximum(counts, 1)).astype(np.intp), -1)
        covariances = {
            int(kind): (self.between, self.between + self.within / 2.0**kind)
            for kind in np.unique(kinds[kinds >= 0])
        }
        return _measured(self.means[known], kinds, covariances)

    def tilt(self, levels: Indices, codes: Indices) -> Vector:
        """Return what the rows' levels add to the log chance of these categories."""
        total, known = np.zeros(len(levels)), levels < len(self.counts)
        for tilts, column in zip(self.tilts, codes[known].T, strict=True):
            if tilts.size:
                total[known] += tilts[levels[known], column]
        return total


@dataclass(frozen=True)
class SeriesEnds:
    """The predictors at the last time of each series."""

    covariance: Matrix  # of the numbers' means at one time
    correlations: Vector  # of each with itself one step later
    times: Vector
    means: Matrix  # by series and number

    def clue(self, series: Indices, times: Vector, step: float) -> Clue:
        """A series past the last one is unknown."""
        known = np.minimum(series, len(self.times) - 1)
        steps = np.maximum(np.abs(times - self.times[known]) / step, 1.0)
        kinds = np.ceil(2 * np.log2(steps) - 0.1).astype(np.intp)
        kinds[(series != known) | (kinds > _FARTHEST)] = -1
        covariances = {}
        for kind in np.unique(kinds[kinds >= 0]):
            kept = self.correlations ** (2 ** (kind / 2))
            covariances[int(kind)] = kept[:, None] * self.covariance, self.covariance
        return _measured(self.means[known], kinds, covariances)


def within_limits(part: Matrix, whole: Matrix, least: float, most: float) -> Matrix:
    """Clip a symmetric matrix so that in every direction it is such a share of a covariance."""
    if not whole.size:
        return part
    shares, axes = eigh((part + part.T) / 2, whole)
    back = whole @ axes
    return (back * np.clip(shares, least, most)) @ back.T


def narrowed(
    law: PredictorLaw, clues: Sequence[Clue], n_rows: int
) -> Iterator[tuple[Indices, PredictorLaw]]:
    """Give each set of rows whose levels are equally well known, and its law about its offsets."""
    if not clues or not n_rows:
        yield np.arange(n_rows), law
        return
    kinds = np.column_stack([clue.kinds for clue in clues])
    for combination in np.unique(kinds, axis=0):
        explained = (c.explained.get(k, 0.0) for c, k in zip(clues, combination, strict=True))
        left = within_limits(law.covariance - sum(explained), law.covariance, _LEAST_SHARE, 1.0)
        yield np.flatnonzero((kinds == combination).all(axis=1)), replace(law, covariance=left)
