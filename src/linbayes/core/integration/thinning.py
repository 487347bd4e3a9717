"""A few of many weighted nodes, reweighted so that smooth functions keep their averages."""

from __future__ import annotations

import numpy as np

from linbayes.core.linalg.arrays import Indices, Mask, Matrix, Vector, or_one

_FREQUENCIES = np.array([0.4, 0.9, 1.5, 2.2])  # for each sd of a coordinate
_MOST_PAIRS = 12  # coordinates for which their pairs get more than a covariance


def _features(points: Matrix, weights: Vector, is_sd: Mask) -> Matrix:
    """Functions whose averages should be kept, each scaled by how much it matters."""
    gaps = points - weights @ points
    z = gaps / or_one(np.sqrt(weights @ gaps**2))
    angles = z[:, :, None] * _FREQUENCIES
    waves = np.exp(1j * angles - _FREQUENCIES**2 / 3).reshape(len(z), -1)
    first, second = np.triu_indices(z.shape[1], 1)
    if z.shape[1] <= _MOST_PAIRS:
        pairs = 0.3 * np.exp(
            0.6j * np.hstack([z[:, first] + z[:, second], z[:, first] - z[:, second]])
        )
        crossed = np.hstack([pairs.real, pairs.imag])
    else:
        crossed = 0.05 * np.tanh(z[:, first] / 2) * np.tanh(z[:, second] / 2)
    # A variance's upper tail sets the ends of intervals, though it has little weight.
    growing = np.hstack([np.exp(power * gaps[:, is_sd]) for power in (1, 2)])
    growing -= weights @ growing
    growing /= or_one(np.sqrt(weights @ growing**2))
    found = np.hstack([z, waves.real, waves.imag, crossed, growing])
    return np.column_stack([np.full(len(z), 10.0), found - weights @ found])


def thinned(points: Matrix, weights: Vector, is_sd: Mask, most: int) -> tuple[Indices, Vector]:
    """The places and weights of the nodes to keep: a greedy, non-negative least squares fit."""
    live = np.flatnonzero(weights > 1e-10)
    weights = weights[live] / weights[live].sum()
    if len(live) <= most:
        return live, weights
    features = _features(points[live], weights, is_sd)
    target, lengths = weights @ features, np.linalg.norm(features, axis=1)
    chosen, own, miss = np.zeros(0, np.intp), np.zeros(0), target
    for _ in range(3 * most):
        promise = features @ miss / lengths
        if len(chosen) == most or promise.max() < 1e-6:
            break
        chosen = np.append(chosen, promise.argmax())
        while ((own := _fitted(features[chosen], target)) <= 0).any():
            chosen = np.delete(chosen, own.argmin())
        miss = target - own @ features[chosen]
    order = np.argsort(chosen)
    return live[chosen[order]], own[order] / own.sum()


def _fitted(rows: Matrix, target: Vector) -> Vector:
    gram = rows @ rows.T
    gram.flat[:: len(gram) + 1] += 1e-9
    return np.asarray(np.linalg.solve(gram, rows @ target))
