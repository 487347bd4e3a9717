"""What a known group or series says of a new row's predictors.

This serves imputation. Its numbers are the numeric predictors, and its categories are the others.

The covariate model describes a row of an unknown group. For each level, a fitted model also keeps
the mean of its rows' residuals under the covariate model. That is a noisy measurement of the
level's effect, so it moves a new row's Gaussian and narrows it. The means are rounded, so that no
row's value can be read back from a level that has few rows, or whose rows are all alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.families.covariate_model import CovariateModel

ROUNDING = 0.5
"""The step to which a level's mean is rounded, in sds of the predictor."""

_LEAST_SHARE = 1e-3  # of a new row's variance that is left when all its levels are known
_FARTHEST_STRATUM = 24  # 4,096 steps from a series' end, past which that end says nothing
_UNKNOWN = -1  # the stratum of a row whose level the model has not seen


class Conditioning(NamedTuple):
    """How knowing some rows' levels of one term changes the distribution of their numbers.

    Rows whose levels are about equally well measured form a stratum, and share a covariance.
    """

    offsets: Matrix  # added to the means: (rows, numbers)
    strata: Indices
    explained: dict[int, Matrix]  # by stratum: what is taken from the covariance


def _conditioned(
    means: Matrix, strata: Indices, covariances: dict[int, tuple[Matrix, Matrix]]
) -> Conditioning:
    """Condition each row's numbers on the rounded means of its level.

    By stratum, `covariances` holds C, that of a new row with the means, and V, that of the means.
    Rounding adds a uniform error to V. The gain is then K = C V⁻¹, and K Cᵀ is explained.
    """
    offsets = np.zeros_like(means)
    explained = {}
    for stratum, (cross, variance) in covariances.items():
        gain = np.linalg.solve(variance + ROUNDING**2 / 12 * np.eye(len(cross)), cross.T).T
        offsets[strata == stratum] = means[strata == stratum] @ gain.T
        explained[stratum] = gain @ cross.T
    return Conditioning(offsets, strata, explained)


@dataclass(frozen=True)
class GroupMeans:
    """The predictors' means in each level of a grouping, and their variance components."""

    between: Matrix  # the covariance of the levels' effects on the numbers
    within: Matrix  # and that of the rows about those
    counts: Vector  # of each level's rows
    means: Matrix  # (levels, numbers)
    # For each category: what each level adds to its log probabilities. Empty if that isn't kept.
    tilts: tuple[Matrix, ...]

    def conditioning(self, levels: Indices) -> Conditioning:
        """Return what these rows' levels say of them. A level past the last one is unknown.

        A stratum is the log to base 2 of the level's size, rounded down.
        """
        known = np.minimum(levels, len(self.counts) - 1)
        counts = np.where(levels == known, self.counts[known], 0.0)
        strata = np.where(counts >= 1, np.log2(np.maximum(counts, 1)).astype(np.intp), _UNKNOWN)
        covariances = {
            int(stratum): (self.between, self.between + self.within / 2.0**stratum)
            for stratum in np.unique(strata[strata != _UNKNOWN])
        }
        return _conditioned(self.means[known], strata, covariances)

    def tilt(self, levels: Indices, codes: Indices) -> Vector:
        """Return what the rows' levels add to the log probability of these categories."""
        total = np.zeros(len(levels))
        is_known = levels < len(self.counts)
        for tilts, column in zip(self.tilts, codes[is_known].T, strict=True):
            if tilts.size:
                total[is_known] += tilts[levels[is_known], column]
        return total


@dataclass(frozen=True)
class SeriesEnds:
    """The predictors at the last time of each series, from which they go on as AR(1) processes."""

    covariance: Matrix  # of the numbers' means at one time
    correlations: Vector  # of each number with itself one step later
    times: Vector  # the last of each series
    means: Matrix  # (series, numbers)

    def conditioning(self, series: Indices, times: Vector, step: float) -> Conditioning:
        """Return what their series' ends say of these rows. A series past the last is unknown.

        A stratum is twice the log to base 2 of the number of steps from that end, rounded up.
        """
        known = np.minimum(series, len(self.times) - 1)
        steps = np.maximum(np.abs(times - self.times[known]) / step, 1.0)
        strata = np.ceil(2 * np.log2(steps) - 0.1).astype(np.intp)
        strata[(series != known) | (strata > _FARTHEST_STRATUM)] = _UNKNOWN
        covariances = {}
        for stratum in np.unique(strata[strata != _UNKNOWN]):
            correlations = self.correlations ** (2 ** (stratum / 2))
            covariances[int(stratum)] = correlations[:, None] * self.covariance, self.covariance
        return _conditioned(self.means[known], strata, covariances)


def within_limits(part: Matrix, whole: Matrix, least: float, most: float) -> Matrix:
    """Clip the eigenvalues of a symmetric matrix, relative to a covariance, to these shares."""
    if not whole.size:
        return part
    shares, axes = eigh((part + part.T) / 2, whole)
    loadings = whole @ axes
    return (loadings * np.clip(shares, least, most)) @ loadings.T


def models_by_stratum(
    model: CovariateModel, conditionings: Sequence[Conditioning], n_rows: int
) -> Iterator[tuple[Indices, CovariateModel]]:
    """Yield each set of rows that share all their strata, and their model about their offsets."""
    if not conditionings or not n_rows:
        yield np.arange(n_rows), model
        return
    strata = np.column_stack([term.strata for term in conditionings])
    for combination in np.unique(strata, axis=0):
        pairs = zip(conditionings, combination, strict=True)
        explained = sum(term.explained.get(stratum, 0.0) for term, stratum in pairs)
        remaining = within_limits(model.covariance - explained, model.covariance, _LEAST_SHARE, 1.0)
        rows = np.flatnonzero((strata == combination).all(axis=1))
        yield rows, replace(model, covariance=remaining)
