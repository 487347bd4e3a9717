"""This module estimates the variance of summed scores, where rows at one x may share their noise.

That is the cluster-robust variance: the sum, over the values of x, of the square of each one's
total score. It is estimated in one pass and fixed memory. A value is hashed to a bucket and a sign,
and in the square of a bucket's signed total the products of different values cancel on average
(Alon, Matias and Szegedy, 1996).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from linbayes.common.arrays import Array, Indices, Vector

N_BUCKETS = 16  # in each cell, which is a narrow range of x
_LEAST_RISE = 1.15  # in the variance; a smaller one may be the estimate's own error
_LEAST_LEFT = 0.25  # the share of the clusters' noise that a fit is taken to leave
# These are SplitMix64's multipliers. The shifts differ, so the hash is not `hashing.mixed`.
_MIXERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def buckets_and_signs(coordinates: Sequence[Vector]) -> tuple[Indices, Vector]:
    """Return a bucket and a sign for each row, which depend on its coordinates alone."""
    bits = np.zeros(len(coordinates[0]), np.uint64)
    for values in coordinates:
        bits ^= (np.asarray(values, np.float64) + 0.0).view(np.uint64)  # -0.0 becomes 0.0
        for mixer in _MIXERS:
            bits ^= bits >> np.uint64(31)
            bits *= mixer
    top = (bits >> np.uint64(48)).astype(np.intp)
    return top // 2 % N_BUCKETS, np.where(top % 2, -1.0, 1.0)


def clustered(sums: Array, edf: float) -> tuple[Array, float]:
    """Return the sums with the clusters' squared scores in place of the rows', and their ratio.

    `sums` is (4 + N_BUCKETS, ..., cells): the four sums of `missed_bends.summands`, and then each
    bucket's signed total of the scores. The first result is (4, ..., cells). The clusters' squares
    are raised for the `edf` degrees of freedom that the fit took from them. Unless ties plainly add
    variance, the rows' squares stay and the ratio is 1.
    """
    score, information, squares, signal = sums[:4]
    cluster_squares = (sums[4:] ** 2).sum(axis=0)
    if not cluster_squares.sum() > _LEAST_RISE * squares.sum() > 0:
        return sums[:4], 1.0
    cluster_squares /= max(1 - edf / np.count_nonzero(sums[4:]), _LEAST_LEFT)
    return np.array([score, information, cluster_squares, signal]), float(
        cluster_squares.sum() / squares.sum()
    )
