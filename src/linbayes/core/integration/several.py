"""For each row, a mixture of Gaussians in several quantities."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, or_one

FAR = 4.0  # how much a component's variance of η may pass the typical one, in a mean


def lower_roots(covariances: Array) -> Array:
    """Cholesky factors of matrices that may be singular, in any units."""
    found, sizes = np.zeros_like(covariances), np.einsum("...ii->...i", covariances)
    for at in range(covariances.shape[-1]):
        earlier = found[..., at:, :at] @ found[..., at, :at, None]
        column = covariances[..., at:, at] - earlier[..., 0]
        pivot = np.where(column[..., :1] > 1e-13 * sizes[..., at, None], column[..., :1], 0.0)
        found[..., at:, at] = column * (pivot > 0) / or_one(np.sqrt(pivot))
    return found


@dataclass(frozen=True)
class RowGaussians:
    weights: Vector
    means: Array  # (components, rows, quantities)
    covariances: Array

    def merged(self, pools: Indices | None = None) -> RowGaussians:
        """With one component for each pool, of the same mean and covariance. By default, one."""
        pools = np.zeros(len(self.weights), np.intp) if pools is None else pools
        if pools.max() + 1 == len(pools):
            return self
        shares = np.where(pools == np.arange(pools.max() + 1)[:, None], self.weights, 0.0)
        shares /= (weights := shares.sum(axis=1))[:, None]
        means = self.means[:1] + np.tensordot(shares, self.means - self.means[:1], 1)
        gaps = self.means - means[pools]
        squares = self.covariances + gaps[..., None] * gaps[..., None, :]
        return RowGaussians(weights, means, np.tensordot(shares, squares, 1))

    def without_far_scales(self) -> RowGaussians:
        """Those that no row supports would leave a mean under the log link to one component."""
        own = self.covariances[..., 0, 0] + 1e-300
        factors = np.ones(self.means.shape)
        factors[..., 0] = np.sqrt(np.minimum((np.exp(self.weights @ np.log(own)) + FAR) / own, 1.0))
        scaled = self.covariances * factors[..., None] * factors[..., None, :]
        return replace(self, covariances=scaled)

    def roots(self, order: Indices) -> Array:
        """Each quantity moves with its own coordinate and those of the ones before it in order."""
        return lower_roots(self.covariances[..., order[:, None], order])[:, :, np.argsort(order)]

    def at(self, points: Matrix, rows: Indices) -> Array:
        """From standard normal points, shared out by weight: shape (quantities, points, rows)."""
        half = len(points) // 2  # the second half mirrors the first
        shares = (np.arange(len(points)) % half + 0.5) / half
        which = np.searchsorted(self.weights.cumsum()[:-1], shares)
        found = np.empty((points.shape[1], len(points), len(rows)))
        for at, roots in enumerate(lower_roots(self.covariances[:, rows])):
            own = self.means[at, rows, :, None] + roots @ points[which == at].T
            found[:, which == at] = own.transpose(1, 2, 0)
        return found
