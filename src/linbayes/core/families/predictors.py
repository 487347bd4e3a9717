"""The joint law of some predictors: a chain of categories, and then Gaussian numbers given those.

Rows come as category codes, -1 where missing, and standardised numbers, NaN where missing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    log_softmax,
    row_squares,
)

MOST_LEVELS = 30
"""Of a category that the others may follow, and that may follow them."""


def dummies(codes: Indices, n_levels: tuple[int, ...]) -> Matrix:
    """A constant, and a column for each later level of these categories."""
    each = (codes[:, [at]] == np.arange(1, n) for at, n in enumerate(n_levels) if n <= MOST_LEVELS)
    return np.hstack([np.ones((len(codes), 1)), *each])


@dataclass(frozen=True)
class Conditional:
    """For some rows that lack equally many numbers: the Gaussian law of those."""

    rows: Indices
    columns: Indices  # by row
    mean: Matrix
    root: Array
    log_density: Vector  # of the numbers that they have, but for a constant

    def marginals(self, wanted: Mask) -> Iterator[Conditional]:
        """Keep the numbers that are wanted, which is said of all the rows and all the numbers."""
        kept = wanted[self.rows[:, None], self.columns]
        if kept.all():
            yield self
            return
        counts = kept.sum(axis=1)
        for count in np.unique(counts):
            at = np.flatnonzero(counts == count)
            places = at[:, None], np.nonzero(kept[at])[1].reshape(len(at), count)
            rows = self.root[places]
            root = np.asarray(np.linalg.cholesky(rows @ rows.swapaxes(1, 2)), float)
            yield Conditional(
                self.rows[at], self.columns[places], self.mean[places], root, self.log_density[at]
            )


@dataclass(frozen=True)
class PredictorLaw:
    logits: tuple[Matrix, ...]  # for each category: by level, on the dummies of those before it
    slopes: Matrix  # of the numbers, on the dummies of all the categories
    covariance: Matrix

    @cached_property
    def n_levels(self) -> tuple[int, ...]:
        return tuple(map(len, self.logits))

    @cached_property
    def _precision(self) -> Matrix:
        return np.asarray(np.linalg.inv(self.covariance), float)

    def log_chances(self, codes: Indices) -> Vector:
        """Of rows that have every category."""
        columns, found = dummies(codes, self.n_levels), np.zeros(len(codes))
        for own, logits in zip(codes.T, self.logits, strict=True):
            if logits.shape[1] == 1:
                found += log_softmax(logits[:, 0])[own]
            else:
                each = log_softmax(columns[:, : logits.shape[1]] @ logits.T)
                found += each[np.arange(len(codes)), own]
        return found

    def log_density(self, codes: Indices, values: Matrix) -> Vector:
        """Of rows that have every category, over any numbers that they lack."""
        found = self.log_chances(codes)
        for each in self.conditionals(codes, values, np.isnan(values)):
            found[each.rows] += each.log_density
        return found

    def conditionals(self, codes: Indices, values: Matrix, missing: Mask) -> Iterator[Conditional]:
        means, counts = dummies(codes, self.n_levels) @ self.slopes, missing.sum(axis=1)
        gaps = np.where(missing, 0.0, values - means)
        pulls = gaps @ self._precision
        squares = (gaps * pulls).sum(axis=1)
        for count in np.unique(counts):
            rows = np.flatnonzero(counts == count)
            columns = np.nonzero(missing[rows])[1].reshape(len(rows), count)
            # Many rows share a pattern, and so a factor.
            _, first, same = np.unique(_keys(missing[rows]), return_index=True, return_inverse=True)
            own = columns[first]
            roots = np.linalg.cholesky(
                np.linalg.inv(self._precision[own[:, :, None], own[:, None]])
            )
            volumes = np.log(np.einsum("nii->ni", roots)).sum(axis=1)
            z = np.einsum("nji,nj->ni", root := roots[same], pulls[rows[:, None], columns])
            mean = means[rows[:, None], columns] - np.einsum("nij,nj->ni", root, z)
            logs = volumes[same] + (row_squares(z) - squares[rows]) / 2
            yield Conditional(rows, columns, mean, root, logs)


def _keys(missing: Mask) -> Array:
    packed = np.packbits(np.pad(missing, ((0, 0), (0, 1))), axis=1)
    if packed.shape[1] <= 8:
        return np.ascontiguousarray(np.pad(packed, ((0, 0), (0, 8 - packed.shape[1])))).view("u8")[
            :, 0
        ]
    return np.ascontiguousarray(packed).view(f"V{packed.shape[1]}")[:, 0]


def averaged(laws: list[PredictorLaw]) -> PredictorLaw:
    logits = tuple(
        np.mean(each, axis=0) for each in zip(*(law.logits for law in laws), strict=True)
    )
    slopes = np.mean([law.slopes for law in laws], axis=0)
    return PredictorLaw(logits, slopes, np.mean([law.covariance for law in laws], axis=0))


def numbers_given(
    x: Matrix, values: Matrix, weight: Vector, rng: np.random.Generator | None
) -> tuple[Matrix, Matrix]:
    """The slopes and covariance of a conjugate regression: a posterior draw, or else the mean."""
    n, size, weighted = weight.sum(), values.shape[1], x.T * weight
    spread = np.linalg.inv(weighted @ x + 0.1 * np.diag(np.arange(x.shape[1]) > 0))
    slopes = spread @ weighted @ values
    left = values - x @ slopes
    # The prior is all but flat, so that near copies can fill each other, unless rows are few.
    worth = max(2 * (size + x.shape[1]) + 4 - n, 0.0)
    scatter = (left.T * weight) @ left + (worth + 1e-6 * n) * np.eye(size)
    dof = n + worth + size + 1 - x.shape[1]
    if rng is None or not size:
        return slopes, scatter / (dof - size - 1)
    bartlett = np.tril(rng.standard_normal((size, size)), -1)
    bartlett += np.diag(np.sqrt(rng.chisquare(dof - np.arange(size))))
    root = np.linalg.solve(bartlett, np.linalg.cholesky(scatter).T).T
    moves = np.linalg.cholesky(spread) @ rng.standard_normal(slopes.shape) @ root.T
    return slopes + moves, root @ root.T


def normal_grid(size: int) -> tuple[Matrix, Vector]:
    """Even points along one standard normal, with weights that give it its variance exactly."""
    z = np.linspace(-1, 1, size) * min(math.sqrt(size - 1), 4.8)
    weights = np.exp(log_softmax(-(z**2) / 2))
    return z[:, None] / math.sqrt(weights @ z**2), weights
