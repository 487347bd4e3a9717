"""A few of many weighted nodes, reweighted so that smooth functions keep their averages."""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from linbayes.core.linalg.arrays import Indices, Mask, Matrix, Vector, or_one, row_squares

_STEP = 0.55  # between the frequencies of its waves, for each sd of a coordinate
_DAMPING = np.exp(-((_STEP * np.arange(1, 5)) ** 2) / 3)
_MOST_PAIRS = 12  # coordinates for which their pairs get more than a covariance


def _features(points: Matrix, weights: Vector, is_sd: Mask) -> Matrix:
    """Functions whose averages should be kept, each scaled by how much it matters."""
    gaps = points - weights @ points
    z = gaps / or_one(np.sqrt(weights @ gaps**2))
    turns = np.exp(1j * _STEP * z)
    waves = np.cumprod(np.repeat(turns[:, :, None], len(_DAMPING), axis=2), axis=2) * _DAMPING
    waves = waves.reshape(len(z), -1)
    first, second = np.triu_indices(z.shape[1], 1)
    if z.shape[1] <= _MOST_PAIRS:
        left, right = turns[:, first], turns[:, second]
        pairs = 0.3 * np.hstack([left * right, left * right.conj()])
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
    target = weights @ features
    directions = features / np.sqrt(row_squares(features))[:, None]
    chosen: list[int] = []
    own, miss = np.zeros(0), target
    for _ in range(2 * most):
        promise = directions @ miss
        if len(chosen) == most or promise[best := int(promise.argmax())] < 1e-6:
            break
        chosen.append(best)
        while (own := _fitted(rows := features[chosen], target)).min() <= 0:
            del chosen[own.argmin()]
        miss = target - own @ rows
    order = np.argsort(chosen)
    return live[chosen][order], own[order] / own.sum()


def _fitted(rows: Matrix, target: Vector) -> Vector:
    gram = rows @ rows.T
    gram.flat[:: len(gram) + 1] += 1e-9
    return np.asarray(lapack.dposv(gram, rows @ target)[1])
