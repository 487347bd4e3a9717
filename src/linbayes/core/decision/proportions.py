"""This module gives precision and recall, with intervals, from a confusion matrix."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Matrix, Vector, or_one


def as_count(weight: float) -> float:
    """Return a total weight as an int if it is whole, so that it is shown as a count."""
    return int(weight) if float(weight).is_integer() else float(weight)


def wilson(hits: Vector, totals: Vector, level: float) -> Matrix:
    """Return each share and Wilson's score interval for it, as rows: estimate, lower, upper.

    For h hits in n, the interval is (h + z²/2 ± z sqrt(h (1 - h/n) + z²/4)) / (n + z²).
    """
    z = ndtri((1 + level) / 2)
    totals = or_one(totals)
    centre = (hits + z**2 / 2) / (totals + z**2)
    half = z * np.sqrt(np.maximum(hits * (1 - hits / totals), 0.0) + z**2 / 4) / (totals + z**2)
    lower = np.where(hits > 0, centre - half, 0.0)
    upper = np.where(hits < totals, np.minimum(centre + half, 1.0), 1.0)
    return np.array([hits / totals, lower, upper])


def precision_and_recall(
    counts: Matrix, event: int, level: float, priors: Vector | None
) -> dict[str, float | None]:
    """Return the precision and recall of the class numbered `event`, with their intervals.

    `counts` is (true class, predicted class). With `priors`, the precision is that among rows of
    those class frequencies. What is undefined is None.
    """
    totals, flagged = counts.sum(axis=1), counts[:, event]
    rates = wilson(flagged, totals, level)
    recall = rates[:, event] if totals[event] else None
    precision = None
    if priors is None and flagged.any():
        precision = wilson(flagged[[event]], flagged.sum(keepdims=True), level)[:, 0]
    elif priors is not None and flagged @ priors:
        precision = _reweighted_precision(rates * priors, event)
    ends = ("", "_lower", "_upper")
    return {
        name + end: None if values is None else float(values[place])
        for name, values in (("precision", precision), ("recall", recall))
        for place, end in enumerate(ends)
    }


def _reweighted_precision(masses: Matrix, event: int) -> Vector:
    """Return the precision and its interval, by Zou and Donner's MOVER.

    MOVER, the method of variance estimates recovery, builds an interval for a sum or a ratio from
    those of independent parts. `masses` is (3, classes): the estimate and the two ends of P(class)
    P(flagged | class).
    """
    hits = masses[:, event]
    estimates, lower, upper = np.delete(masses, event, axis=1)
    total = estimates.sum()
    margins = [0, -np.linalg.norm(estimates - lower), np.linalg.norm(upper - estimates)]
    false_alarms = total + np.array(margins)
    return np.array(
        [
            hits[0] / (hits[0] + total),
            _least_share(hits, false_alarms),
            1 - _least_share(false_alarms, hits),
        ]
    )


def _least_share(a: Vector, b: Vector) -> float:
    """Return the lower end of the interval for a / (a + b). Each is (estimate, lower, upper).

    Its odds r put MOVER's lower end for a - r b at 0, which is a quadratic equation in r:

        (a - r b)² = (a - lower a)² + r² (upper b - b)².
    """
    product = a[0] * b[0]
    constant = a[1] * (2 * a[0] - a[1])
    if constant <= 0:
        return 0.0
    root = math.sqrt(max(product**2 - constant * b[2] * (2 * b[0] - b[2]), 0.0))
    return float(constant / (constant + product + root))
