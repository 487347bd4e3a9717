"""The covariate model: a joint distribution for the predictors that a row may lack.

Each category has a multinomial logistic regression on the categories before it. Given them all,
the numbers are multivariate Gaussian, with means that are linear in the categories' dummies. This
is a general location model. Rows come as a matrix of category codes, -1 where one is missing, and
a matrix of standardised numbers, NaN where one is missing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Vector,
    log_softmax,
    row_squares,
)

MOST_LEVELS = 30
"""A category with more levels is taken as independent of the other predictors."""

_DUMMY_PRECISION = 0.1  # of the prior on a dummy's slope, in rows, which serves a level with none
_FARTHEST_NODE = 4.8  # sds, beyond which a Gaussian has under 2e-6 of its mass


def dummies(codes: Indices, n_levels: tuple[int, ...]) -> Matrix:
    """Return a constant column, and one for each level but the first of these categories."""
    indicators = (
        codes[:, [category]] == np.arange(1, count)
        for category, count in enumerate(n_levels)
        if count <= MOST_LEVELS
    )
    return np.hstack([np.ones((len(codes), 1)), *indicators])


@dataclass(frozen=True)
class Conditional:
    """The Gaussian distribution of the missing numbers, in some rows that each lack k of them."""

    rows: Indices
    columns: Indices  # those that are missing: (rows, k)
    mean: Matrix  # (rows, k)
    root: Array  # the lower Cholesky factor of the covariance: (rows, k, k)
    log_density: Vector  # of the numbers that each row has, but for a constant

    def marginals(self, wanted: Mask) -> Iterator[Conditional]:
        """Yield the marginals of the wanted numbers, for the rows that want equally many.

        `wanted` has a row for every row of the table, and a column for every number.
        """
        kept = wanted[self.rows[:, None], self.columns]
        if kept.all():
            yield self
            return
        counts = kept.sum(axis=1)
        for count in np.unique(counts):
            alike = np.flatnonzero(counts == count)
            places = alike[:, None], np.nonzero(kept[alike])[1].reshape(len(alike), count)
            loadings = self.root[places]
            yield Conditional(
                rows=self.rows[alike],
                columns=self.columns[places],
                mean=self.mean[places],
                root=np.asarray(np.linalg.cholesky(loadings @ loadings.swapaxes(1, 2)), float),
                log_density=self.log_density[alike],
            )


@dataclass(frozen=True)
class CovariateModel:
    """The parameters of the covariate model."""

    logits: tuple[Matrix, ...]  # for each category: (its levels, dummies of those before it)
    slopes: Matrix  # (dummies of all the categories, numbers)
    covariance: Matrix  # of the numbers given the categories

    @cached_property
    def n_levels(self) -> tuple[int, ...]:
        return tuple(map(len, self.logits))

    @cached_property
    def _precision(self) -> Matrix:
        return np.asarray(np.linalg.inv(self.covariance), float)

    def log_chances(self, codes: Indices) -> Vector:
        """Return the log probability of each row's categories, none of which may be missing."""
        columns = dummies(codes, self.n_levels)
        total = np.zeros(len(codes))
        for levels, logits in zip(codes.T, self.logits, strict=True):
            if logits.shape[1] == 1:
                total += log_softmax(logits[:, 0])[levels]
            else:
                by_level = log_softmax(columns[:, : logits.shape[1]] @ logits.T)
                total += by_level[np.arange(len(codes)), levels]
        return total

    def log_density(self, codes: Indices, values: Matrix) -> Vector:
        """Return each row's log density, with any missing numbers integrated out."""
        total = self.log_chances(codes)
        for conditional in self.conditionals(codes, values, np.isnan(values)):
            total[conditional.rows] += conditional.log_density
        return total

    def conditionals(self, codes: Indices, values: Matrix, missing: Mask) -> Iterator[Conditional]:
        """Yield the distribution of the missing numbers given the rest, by how many are missing.

        Let P be the precision, m the missing numbers, and r a row's residuals with 0 at m. Their
        covariance is C = P[m, m]⁻¹, and their mean moves by -C g, where g = (P r)[m]. The other
        numbers have the log density (log|C| + gᵀ C g - rᵀ P r) / 2, but for a constant.
        """
        means = dummies(codes, self.n_levels) @ self.slopes
        residuals = np.where(missing, 0.0, values - means)
        gradients = residuals @ self._precision
        squares = (residuals * gradients).sum(axis=1)
        counts = missing.sum(axis=1)
        for count in np.unique(counts):
            rows = np.flatnonzero(counts == count)
            columns = np.nonzero(missing[rows])[1].reshape(len(rows), count)
            # Many rows share a pattern, and so a factor.
            _, firsts, pattern_of_row = np.unique(
                _pattern_keys(missing[rows]), return_index=True, return_inverse=True
            )
            patterns = columns[firsts]
            precisions = self._precision[patterns[:, :, None], patterns[:, None]]
            pattern_roots = np.linalg.cholesky(np.linalg.inv(precisions))
            log_volumes = np.log(np.einsum("nii->ni", pattern_roots)).sum(axis=1)
            roots = pattern_roots[pattern_of_row]
            whitened = np.einsum("nji,nj->ni", roots, gradients[rows[:, None], columns])
            mean = means[rows[:, None], columns] - np.einsum("nij,nj->ni", roots, whitened)
            log_density = log_volumes[pattern_of_row] + (row_squares(whitened) - squares[rows]) / 2
            yield Conditional(rows, columns, mean, roots, log_density)


def _pattern_keys(missing: Mask) -> Array:
    """Pack each row's pattern of holes into one sortable value: an integer, where that fits."""
    packed = np.packbits(np.pad(missing, ((0, 0), (0, 1))), axis=1)  # never of no bytes
    n_bytes = packed.shape[1]
    if n_bytes > 8:
        return np.ascontiguousarray(packed).view(f"V{n_bytes}")[:, 0]
    padded = np.pad(packed, ((0, 0), (0, 8 - n_bytes)))
    return np.ascontiguousarray(padded).view("u8")[:, 0]


def averaged(models: Sequence[CovariateModel]) -> CovariateModel:
    """Return the covariate model whose parameters are the means of these models' parameters."""
    by_category = zip(*(model.logits for model in models), strict=True)
    return CovariateModel(
        logits=tuple(np.mean(logits, axis=0) for logits in by_category),
        slopes=np.mean([model.slopes for model in models], axis=0),
        covariance=np.mean([model.covariance for model in models], axis=0),
    )


def numbers_given(
    x: Matrix, values: Matrix, weight: Vector, rng: np.random.Generator | None
) -> tuple[Matrix, Matrix]:
    """Regress several numbers on x, and return the slopes and the residual covariance.

    They are a draw from the conjugate posterior or, without `rng`, its mean. The covariance is
    inverse Wishart, drawn by Bartlett's decomposition, and the slopes are matrix normal given it.
    """
    n_rows, n_columns, n_numbers = weight.sum(), x.shape[1], values.shape[1]
    weighted = x.T * weight
    ridge = _DUMMY_PRECISION * np.diag(np.arange(n_columns) > 0)
    unit_covariance = np.linalg.inv(weighted @ x + ridge)
    slopes = unit_covariance @ weighted @ values
    residuals = values - x @ slopes
    # The prior is all but flat, so that near copies can fill each other, unless rows are few.
    prior_rows = max(2 * (n_numbers + n_columns) + 4 - n_rows, 0.0)
    scatter = (residuals.T * weight) @ residuals + (prior_rows + 1e-6 * n_rows) * np.eye(n_numbers)
    dof = n_rows + prior_rows + n_numbers + 1 - n_columns
    if rng is None or not n_numbers:
        return slopes, scatter / (dof - n_numbers - 1)
    bartlett = np.tril(rng.standard_normal((n_numbers, n_numbers)), -1)
    bartlett += np.diag(np.sqrt(rng.chisquare(dof - np.arange(n_numbers))))
    root = np.linalg.solve(bartlett, np.linalg.cholesky(scatter).T).T
    errors = np.linalg.cholesky(unit_covariance) @ rng.standard_normal(slopes.shape) @ root.T
    return slopes + errors, root @ root.T


def normal_grid(size: int) -> tuple[Matrix, Vector]:
    """Return evenly spaced points (size, 1) and weights, with a mean of 0 and a variance of 1."""
    z = np.linspace(-1, 1, size) * min(math.sqrt(size - 1), _FARTHEST_NODE)
    weights = np.exp(log_softmax(-(z**2) / 2))
    return z[:, None] / math.sqrt(weights @ z**2), weights
