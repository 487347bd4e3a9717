"""Mixtures of multivariate Gaussians, for rows that each have several linear predictors."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one

FAR = 4.0
"""In a mean under the log link, a component's variance of η may pass the typical one by this."""

_ROUNDING = 1e-13  # of a variance; a pivot that is no larger counts as zero
_FEW_CELLS = 1000  # up to which LAPACK, matrix by matrix, is quicker than a loop over the columns


def lower_roots(covariances: Array) -> Array:
    """Return the lower Cholesky factor L, with L Lᵀ = Σ, of each matrix on the last two axes.

    A matrix may be singular. A variable that the earlier ones determine gets a column of zeros.
    """
    variances = covariances.diagonal(0, -2, -1)
    if covariances.size <= _FEW_CELLS and variances.all():
        with suppress(np.linalg.LinAlgError):
            roots = np.asarray(np.linalg.cholesky(covariances), np.float64)
            if (roots.diagonal(0, -2, -1) ** 2 > _ROUNDING * variances).all():
                return roots
    roots = np.zeros_like(covariances)
    for j in range(covariances.shape[-1]):
        explained = roots[..., j:, :j] @ roots[..., j, :j, None]
        column = covariances[..., j:, j] - explained[..., 0]
        is_positive = column[..., :1] > _ROUNDING * variances[..., j, None]
        pivot = np.where(is_positive, column[..., :1], 0.0)
        roots[..., j:, j] = column * (pivot > 0) / or_one(np.sqrt(pivot))
    return roots


def _mixed(shares: Matrix, values: Array) -> Array:
    """Return shares @ values over the values' first axis, with less overhead than `tensordot`."""
    return (shares @ values.reshape(len(values), -1)).reshape(len(shares), *values.shape[1:])


@dataclass(frozen=True)
class RowGaussians:
    """The joint distribution of several quantities in each row, as a mixture of Gaussians.

    The rows share the weights. The first quantity is the mean's linear predictor η.
    """

    weights: Vector  # (components,)
    means: Array  # (components, rows, quantities)
    covariances: Array  # (components, rows, quantities, quantities)

    def merged(self, pools: Indices | None = None) -> RowGaussians:
        """Replace each pool of components by one Gaussian with the same mean and covariance.

        `pools` gives each component's pool, numbered from 0. By default they are all in one.
        """
        if pools is None:
            pools = np.zeros(len(self.weights), np.intp)
        n_pools = pools.max() + 1
        if n_pools == len(pools):
            return self
        shares = np.where(pools == np.arange(n_pools)[:, None], self.weights, 0.0)
        weights = shares.sum(axis=1)
        shares /= weights[:, None]
        # Averaging differences from the first component keeps the digits of a large mean.
        means = self.means[:1] + _mixed(shares, self.means - self.means[:1])
        deviations = self.means - means[pools]
        second_moments = self.covariances + deviations[..., None] * deviations[..., None, :]
        return RowGaussians(weights, means, _mixed(shares, second_moments))

    def without_far_scales(self) -> RowGaussians:
        """Cap each component's variance of η at `FAR` above their weighted geometric mean.

        Under the log link a mean is exp(η + variance / 2). A component with a vast variance would
        dominate it, however little the data supports that component. Correlations are kept.
        """
        variances = self.covariances[..., 0, 0] + 1e-300
        cap = np.exp(self.weights @ np.log(variances)) + FAR
        factors = np.ones(self.means.shape)
        factors[..., 0] = np.sqrt(np.minimum(cap / variances, 1.0))
        scaled = self.covariances * factors[..., None] * factors[..., None, :]
        return replace(self, covariances=scaled)

    def roots(self, order: Indices) -> Array:
        """Return square roots L of the covariances, triangular when the rows are taken in `order`.

        In mean + L z, the quantity order[j] then depends only on z[0] to z[j].
        """
        return lower_roots(self.covariances[..., order[:, None], order])[:, :, np.argsort(order)]

    def at(self, points: Matrix, rows: Indices) -> Array:
        """Turn standard normal points into draws for these rows, shaped (quantities, points, rows).

        The components get points in proportion to their weights. The second half of the points
        must mirror the first, and each such pair goes to one component.
        """
        n_pairs, size = len(points) // 2, points.shape[1]
        positions = (np.arange(n_pairs) + 0.5) / n_pairs
        ends = [*positions.searchsorted(self.weights.cumsum()[:-1], "right"), n_pairs]
        # With a row of ones under the points, one product adds the means too.
        pairs = np.ones((size + 1, 2, n_pairs))
        pairs[:size] = points.T.reshape(size, 2, n_pairs)
        maps = np.concatenate(
            [lower_roots(self.covariances[:, rows]), self.means[:, rows, :, None]], axis=3
        ).swapaxes(1, 2)
        # Each row's points lie together, which is quicker both to fill and to sort.
        draws = np.empty((size * len(rows), 2, n_pairs))
        for of_component, start, stop in zip(maps, [0, *ends], ends, strict=False):
            for half in 0, 1:
                np.matmul(
                    of_component.reshape(-1, size + 1),
                    pairs[:, half, start:stop],
                    out=draws[:, half, start:stop],
                )
        return draws.reshape(size, len(rows), len(points)).swapaxes(1, 2)
