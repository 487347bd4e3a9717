"""This module finds exact weighted quantiles of a column too long to sort, by passes of counting.

They depend on the values and their weights alone, and so not on the rows' order or their source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Vector

_SPLITS = 512  # each pass divides a bin that holds a quantile into about this many
_TIE = 1e-9  # of the total weight: a probability this near to a flat stretch is on it


@dataclass(frozen=True)
class Bins:
    """A histogram with each bin's least and greatest value, which are inf and -inf if empty."""

    weights: Vector
    lows: Vector
    highs: Vector

    @staticmethod
    def of(edges: Vector, values: Vector, weight: Vector | None) -> Bins:
        """Count the values from each edge up to the next. None may be below the first edge."""
        if not len(values):
            return Bins(np.zeros(len(edges)), *np.full((2, len(edges)), [[np.inf], [-np.inf]]))
        if weight is None:
            values, running = np.sort(values), np.arange(len(values) + 1.0)
        else:
            order = np.argsort(values)
            values, running = values[order], np.append(0.0, np.cumsum(weight[order]))
        starts = np.searchsorted(values, edges)
        stops = np.append(starts[1:], len(values))
        filled = stops > starts
        return Bins(
            running[stops] - running[starts],
            np.where(filled, values.take(starts, mode="clip"), np.inf),
            np.where(filled, values[stops - 1], -np.inf),
        )

    def merge(self, other: Bins) -> Bins:
        return Bins(
            self.weights + other.weights,
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
        )


def quantiles(
    count: Callable[[Vector], Bins], low: float, high: float, probabilities: Vector
) -> Vector:
    """Return the quantiles of a column whose values lie from `low` to `high`.

    `count` makes one pass over the rows, for the given edges. The bins that hold a quantile are
    divided until each has one distinct value. Where the distribution function is flat at a
    probability, the quantile is midway between the values on either side.
    """
    ranges = [(low, high)]
    return quantiles_of_each(lambda edges: {0: count(edges[0])}, ranges, probabilities)[0]


def quantiles_of_each(
    count: Callable[[dict[int, Vector]], dict[int, Bins]],
    ranges: Sequence[tuple[float, float]],
    probabilities: Vector,
) -> list[Vector]:
    """Do the same for several columns, in shared passes. `count` goes by the columns' places."""
    shares = np.concatenate([probabilities - _TIE, probabilities + _TIE]).clip(1e-300, 1.0)
    edges = {at: np.linspace(*ends, 16 * _SPLITS) for at, ends in enumerate(ranges)}
    settled = {}
    while edges:
        for at, bins in count(edges).items():
            running = np.cumsum(bins.weights)
            holding = np.searchsorted(running, shares * running[-1])
            lows, highs = bins.lows[holding], bins.highs[holding]
            if (lows == highs).all():
                settled[at] = lows.reshape(2, -1).mean(axis=0)
                del edges[at]
                continue
            finer = np.linspace(lows, highs, _SPLITS).ravel()
            above = np.nextafter(highs, np.inf)
            edges[at] = np.unique(np.concatenate([[ranges[at][0]], finer, above]))
    return [settled[at] for at in range(len(ranges))]
