"""Precision and recall with their intervals, from a table of true and predicted classes."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtri

from linbayes.core.linalg.arrays import Matrix, Vector, or_one


def wilson(hits: Vector, totals: Vector, level: float) -> Matrix:
    """Return each share, and the two ends of Wilson's interval for it."""
    z, totals = ndtri((1 + level) / 2), or_one(totals)
    centre = (hits + z**2 / 2) / (totals + z**2)
    half = z * np.sqrt(np.maximum(hits * (1 - hits / totals), 0.0) + z**2 / 4) / (totals + z**2)
    lower, upper = np.where(hits > 0, centre - half, 0.0), np.minimum(centre + half, 1.0)
    return np.array([hits / totals, lower, np.where(hits < totals, upper, 1.0)])


def precision_and_recall(
    counts: Matrix, at: int, level: float, priors: Vector | None
) -> dict[str, float | None]:
    """Return both for one class, with the ends of their intervals. What is undefined is None.

    `counts` are by true and predicted class. With `priors`, precision is at those frequencies.
    """
    totals, flagged = counts.sum(axis=1), counts[:, at]
    rates = wilson(flagged, totals, level)
    recall = rates[:, at] if totals[at] else None
    precision = None
    if priors is None and flagged.any():
        precision = wilson(flagged[[at]], flagged.sum(keepdims=True), level)[:, 0]
    elif priors is not None and flagged @ priors:
        precision = _reweighted_precision(rates * priors, at)
    ends = ("", "_lower", "_upper")
    return {
        name + end: None if values is None else float(values[place])
        for name, values in (("precision", precision), ("recall", recall))
        for place, end in enumerate(ends)
    }


def _reweighted_precision(masses: Matrix, at: int) -> Vector:
    """Combine each class's flagged mass and its interval, by Zou and Donner's MOVER."""
    hits, (alarms, low, high) = masses[:, at], np.delete(masses, at, axis=1)
    total = alarms.sum()
    misses = total + np.array([0, -np.linalg.norm(alarms - low), np.linalg.norm(high - alarms)])
    ends = _least_share(hits, misses), 1 - _least_share(misses, hits)
    return np.array([hits[0] / (hits[0] + total), *ends])


def _least_share(own: Vector, other: Vector) -> float:
    """Return the lower end for own / (own + other), from each one's estimate and two ends.

    It is where the lower end for own - odds x other is 0.
    """
    product, shrunk = own[0] * other[0], own[1] * (2 * own[0] - own[1])
    if shrunk <= 0:
        return 0.0
    root = math.sqrt(max(product**2 - shrunk * other[2] * (2 * other[0] - other[2]), 0.0))
    return float(shrunk / (shrunk + product + root))
