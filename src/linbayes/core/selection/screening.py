"""A quick, rough score for every product of columns, to say which few deserve an exact one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from linbayes.common.arrays import Matrix, Vector

_STRENGTHS = np.array([1.0, 4.0, 16.0, 64.0])  # of the prior variance, times the rows' information


def product_gains(
    left: Sequence[Matrix], right: Sequence[Matrix], weights: Vector, scores: Vector, noise: Vector
) -> Matrix:
    """Score the products of each left set of functions with each right one: (left, right).

    It is the gain in log evidence if the products were orthogonal, to each other and to the model.
    `scores` are the derivatives of the rows' log likelihoods, and `noise` their variances.
    """
    first, second = np.vstack(left), np.vstack(right)
    sums = (first * scores) @ second.T
    information = (first**2 * np.maximum(noise, weights / 2)) @ (second**2).T
    squares = sums**2 / np.maximum(information, 1e-300)
    starts = [np.cumsum([0, *map(len, sets[:-1])]) for sets in (left, right)]

    def by_set(values: Matrix) -> Matrix:
        return np.add.reduceat(np.add.reduceat(values, starts[0], axis=0), starts[1], axis=1)

    totals = np.maximum(by_set(information), 1e-300)
    shares = information / totals.repeat(list(map(len, left)), 0).repeat(list(map(len, right)), 1)
    ratios = (strength * 2 * shares for strength in _STRENGTHS)
    return np.max([by_set(squares * r / (1 + r) - np.log1p(r)) / 2 for r in ratios], axis=0)
