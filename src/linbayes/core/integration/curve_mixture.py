"""A mixture whose components are drawn curves, with summaries that keep the curves' order.

If every component's mean rises from one row to the next, and its width stays, so does every
quantile. The Gaussian approximations that serve other mixtures would lose that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from linbayes.common.arrays import Indices, Matrix, Numbers, Vector
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians

_POINT = 1e-10  # a component with less than this share of the variance has no width to speak of
# The cumulative weights at which the curves of one pool are cut into bins, from low to high.
_EDGES = np.concatenate([[0.0], ndtr(np.linspace(-2.25, 2.25, 11)), [1.0]])
# Five bins keep 92% of a Gaussian's variance, which is enough beside a new row's own noise.
_FEW_EDGES = np.concatenate([[0.0], ndtr(np.array([-1.24, -0.38, 0.38, 1.24])), [1.0]])


@dataclass(frozen=True)
class CurveMixture(Mixture):
    """A mixture of many curves. Those in one of the `pools` have like widths and dispersions."""

    pools: Indices  # by component, numbered from 0

    def take(self, rows: Indices) -> CurveMixture:
        return replace(self, offsets=self.offsets[rows], squares=self.squares[rows])

    def interval(self, level: float, mean: Vector) -> tuple[Vector, Vector]:
        return mean + self.quantile((1 - level) / 2), mean + self.quantile((1 + level) / 2)

    def quantile(self, probability: Numbers) -> Vector:
        """Return each row's quantile. A difference along one curve has only the drawn values."""
        probabilities = np.broadcast_to(probability, len(self.squares))
        is_discrete = self.squares.min(axis=1) <= _POINT * (self.offsets**2 @ self.weights)
        quantiles = np.empty(len(probabilities))
        wide = np.flatnonzero(~is_discrete)
        quantiles[wide] = Mixture.take(self, wide).quantile(probabilities[wide])
        offsets = self.offsets[is_discrete]
        order = np.argsort(offsets, axis=1)
        is_below = self.weights[order].cumsum(axis=1)[:, :-1] < probabilities[is_discrete, None]
        rows = np.arange(len(offsets))
        quantiles[is_discrete] = offsets[rows, order[rows, is_below.sum(axis=1)]]
        return quantiles

    def pooled(
        self, dispersions: Matrix, noise: Numbers, by_row: Matrix | None = None
    ) -> tuple[Mixture, Matrix]:
        """Join the curves of each pool into a few bins by their rank in each row.

        The mean between two quantiles rises wherever all the curves do.
        """
        if by_row is not None:
            return super().pooled(dispersions, noise, by_row)
        members = [self.pools == pool for pool in range(self.pools.max() + 1)]
        totals = np.array([self.weights[chosen].sum() for chosen in members])
        shares = (self.weights / totals[self.pools] * members).T
        offsets = [
            _bin_means(self.offsets[:, chosen], self.weights[chosen] / total, _EDGES)
            for chosen, total in zip(members, totals, strict=True)
        ]
        squares, dispersions = (
            np.repeat(values @ shares, len(_EDGES) - 1, axis=1)
            for values in (self.squares, dispersions)
        )
        weights = np.outer(totals, np.diff(_EDGES)).ravel()
        return Mixture(weights, np.hstack(offsets), squares, self.dof), dispersions


def binned(by_curve: RowGaussians, pools: Indices, *, coarsely: bool) -> RowGaussians:
    """Do as `CurveMixture.pooled` does, for rows whose first quantity alone follows the curves."""
    edges = _FEW_EDGES if coarsely else _EDGES
    totals = (pools == np.arange(pools.max() + 1)[:, None]) @ by_curve.weights
    shares = by_curve.weights / totals[pools]
    first = by_curve.means[..., 0].T
    bins = [_bin_means(first[:, pools == p], shares[pools == p], edges) for p in range(len(totals))]
    others = by_curve.means.copy()
    others[..., 0] = 0.0
    merged = replace(by_curve, means=others).merged(pools)
    means, covariances = (
        np.repeat(part, len(edges) - 1, axis=0) for part in (merged.means, merged.covariances)
    )
    means[..., 0] = np.hstack(bins).T
    return RowGaussians(np.outer(totals, np.diff(edges)).ravel(), means, covariances)


def _bin_means(values: Matrix, weights: Vector, edges: Vector) -> Matrix:
    """Return each row's weighted mean between the quantiles at each two neighbouring edges."""
    order = np.argsort(values, axis=1)
    values, ordered = np.take_along_axis(values, order, 1), weights[order]
    cumulative = ordered.cumsum(axis=1)
    straddling = (cumulative[:, None, :-1] < edges[:, None]).sum(axis=2)
    totals, reached, at_edges = (
        np.take_along_axis(part, straddling, 1)
        for part in ((ordered * values).cumsum(axis=1), cumulative, values)
    )
    return np.diff(totals - (reached - edges) * at_edges) / np.diff(edges)
