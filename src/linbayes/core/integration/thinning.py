"""Thinning a weighted sample to a few nodes, reweighted so that smooth functions keep their means.

The functions are a fixed set of features. The nodes are chosen greedily and weighted by least
squares, as in matching pursuit, with any node dropped whose weight is not positive.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import lapack

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, or_one, row_squares

_FREQUENCY = 0.55  # of the slowest wave, in radians for each sd; the others are 2, 3 and 4 times it
_AMPLITUDES = np.exp(-((_FREQUENCY * np.arange(1, 5)) ** 2) / 3)  # faster waves matter less
_MOST_PAIRED = 12  # coordinates; with more, each pair gets one feature instead of four


def _features(points: Matrix, weights: Vector, is_sd: Mask) -> Matrix:
    """Evaluate the functions whose means should be kept, as a matrix of shape (nodes, features).

    They are a constant, the standardised coordinates z, sines and cosines of each z and of each
    pair's sum and difference, and the sds and variances whose logs `is_sd` marks. Each is scaled
    by how much it matters, and all but the constant are centred.
    """
    deviations = points - weights @ points
    z = deviations / or_one(np.sqrt(weights @ deviations**2))
    phases = np.exp(1j * _FREQUENCY * z)
    harmonics = np.cumprod(np.repeat(phases[:, :, None], len(_AMPLITUDES), axis=2), axis=2)
    waves = (harmonics * _AMPLITUDES).reshape(len(z), -1)
    first, second = np.triu_indices(z.shape[1], 1)
    if z.shape[1] <= _MOST_PAIRED:
        left, right = phases[:, first], phases[:, second]
        pair_waves = 0.3 * np.hstack([left * right, left * right.conj()])
        of_pairs = np.hstack([pair_waves.real, pair_waves.imag])
    else:
        of_pairs = 0.05 * np.tanh(z[:, first] / 2) * np.tanh(z[:, second] / 2)
    # A variance's upper tail sets the ends of intervals, though it has little weight.
    sd_powers = np.hstack([np.exp(power * deviations[:, is_sd]) for power in (1, 2)])
    sd_powers -= weights @ sd_powers
    sd_powers /= or_one(np.sqrt(weights @ sd_powers**2))
    features = np.hstack([z, waves.real, waves.imag, of_pairs, sd_powers])
    return np.column_stack([np.full(len(z), 10.0), features - weights @ features])


def thinned(points: Matrix, weights: Vector, is_sd: Mask, most: int) -> tuple[Indices, Vector]:
    """Choose at most `most` nodes, and return their positions and new weights that add up to 1.

    `points` has shape (nodes, coordinates), and `is_sd` marks the coordinates that are log sds.
    """
    candidates = np.flatnonzero(weights > 1e-10)
    weights = weights[candidates] / weights[candidates].sum()
    if len(candidates) <= most:
        return candidates, weights
    features = _features(points[candidates], weights, is_sd)
    target = weights @ features
    directions = features / np.sqrt(row_squares(features))[:, None]
    chosen: list[int] = []
    new_weights = np.zeros(0)
    residual = target
    for _ in range(2 * most):
        alignment = directions @ residual
        best = int(alignment.argmax())
        if len(chosen) == most or alignment[best] < 1e-6:
            break
        chosen.append(best)
        new_weights = _best_weights(features[chosen], target)
        while new_weights.min() <= 0:
            del chosen[new_weights.argmin()]
            new_weights = _best_weights(features[chosen], target)
        residual = target - new_weights @ features[chosen]
    order = np.argsort(chosen)
    return candidates[chosen][order], new_weights[order] / new_weights.sum()


def _best_weights(features: Matrix, target: Vector) -> Vector:
    """Return the w that minimises |w @ features - target|², with a tiny ridge for stability."""
    gram = features @ features.T
    gram.flat[:: len(gram) + 1] += 1e-9
    return np.asarray(lapack.dposv(gram, features @ target)[1])
