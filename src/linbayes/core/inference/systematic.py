"""Systematic samples of rows, with chances in proportion to size."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Indices, Vector

LEAST_SAMPLE = 500
"""The rows that a sample has, however few would be enough in theory."""


def sample_weights(sizes: Vector, weights: Vector, order: Indices, n: float) -> Vector:
    """Return each row's weight in a sample of at most about n rows, or 0 if it is left out.

    Going through the rows in `order`, one is picked for each nth of Σ weight × size, and any row
    that is larger than that is kept as it is. An order that the values decide makes the sample the
    same from any source, and spreads it evenly over those values.
    """
    unit = weights @ sizes / n
    order = order[(sizes[order] > 0) & (sizes[order] < unit)]
    passed = np.floor((weights * sizes)[order].cumsum() / unit + 0.5)
    sampled = np.where(sizes >= unit, weights, 0.0)
    sampled[order] = np.diff(passed, prepend=0.0) * unit / sizes[order]
    return sampled
