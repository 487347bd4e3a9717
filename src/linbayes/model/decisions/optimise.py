"""From ranges to a few hundred points: the best one, those that might be, and an even spread."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.optimize import minimize

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.integration.points import halton

MOST_POINTS = 300
_EXPLORED, _STARTS, _RIVALS = 2048, 4, 200
_STEP = 1e-4


@dataclass(frozen=True)
class Points:
    """Some points in the space of options."""

    chosen: Indices  # each one's combination of the lists
    shares: Matrix  # of the way along each range

    def __len__(self) -> int:
        return len(self.chosen)

    def __add__(self, other: Points) -> Points:
        return Points(np.append(self.chosen, other.chosen), np.vstack([self.shares, other.shares]))

    def __getitem__(self, index: Indices | list[int] | slice) -> Points:
        return Points(self.chosen[index], self.shares[index])


Values = Callable[[Points], Matrix]
"""Each point's value at some draws of the posterior, which are the same at every call."""


def evenly(n: int, n_combinations: int, n_ranges: int) -> Points:
    """Return about `n` evenly spread points. Every combination has the same ones."""
    shares = halton(max(n // n_combinations, 1), n_ranges)
    if n_ranges == 1:
        shares = (np.arange(len(shares))[:, None] + 0.5) / len(shares)
    return _in_each(shares, n_combinations)


def _in_each(shares: Matrix, n_combinations: int) -> Points:
    chosen = np.tile(np.arange(n_combinations), len(shares))
    return Points(chosen, np.repeat(shares, n_combinations, axis=0))


def lattice(n_combinations: int, n_ranges: int) -> Points:
    """Return the corners and the middles, where designed experiments put their runs."""
    values = (0.0, 0.5, 1.0) if n_combinations * 3**n_ranges <= _EXPLORED else (0.0, 1.0)
    points = _in_each(np.array(list(product(values, repeat=n_ranges))), n_combinations)
    if len(points) <= _EXPLORED:
        return points
    return points[np.random.default_rng(0).permutation(len(points))[:_EXPLORED]]


def _climbed(values: Values, start: Points, unit: float) -> tuple[Points, float]:
    """Return the local maximum of the mean value near `start`, and its height in this `unit`.

    The method is L-BFGS-B, on central differences.
    """
    moves = _STEP * np.eye(start.shares.shape[1])

    def downhill(shares: Vector) -> tuple[float, Vector]:
        up, down = np.minimum(shares + moves, 1.0), np.maximum(shares - moves, 0.0)
        near = np.vstack([shares, up, down])
        losses = -values(Points(start.chosen.repeat(len(near)), near)).mean(axis=1) / unit
        above, below = np.split(losses[1:], 2)
        return losses[0], (above - below) / (up - down).diagonal()

    limits = {"maxfun": 60, "ftol": 1e-11, "gtol": 1e-6}
    bounds = [(0, 1)] * len(moves)
    optimum = minimize(downhill, start.shares[0], jac=True, bounds=bounds, options=limits)
    return Points(start.chosen, optimum.x[None]), -optimum.fun


def _starts(points: Points, heights: Vector) -> list[Points]:
    """Return the highest point, and then the highest that lie far from those before."""
    starts, left = list[Points](), np.argsort(-heights, kind="stable")
    while len(left) and len(starts) < _STARTS:
        starts.append(top := points[left[:1]])
        apart = np.abs(points.shares[left] - top.shares).max(axis=1) > 0.25
        left = left[apart | (points.chosen[left] != top.chosen)]
    return starts


def searched(rough: Values, fine: Values, n_combinations: int, n_ranges: int) -> Points:
    """Return the best point, then its rivals, then an even spread.

    `fine` has more draws than `rough`.
    """
    even = evenly(max(_EXPLORED, 8 * n_combinations), n_combinations, n_ranges)
    pool = even + lattice(n_combinations, n_ranges)
    values = rough(pool)
    heights = values.mean(axis=1)
    level, unit = heights.max(), float(heights.max() - np.median(heights)) or 1.0

    def climbed(start: Points) -> tuple[Points, float]:
        return _climbed(lambda points: fine(points) - level, start, unit)

    best, _ = max(map(climbed, _starts(pool, heights)), key=lambda pair: pair[1])
    beside = _in_each(best.shares, n_combinations)
    if (other := rough(beside).mean(axis=1).argmax()) != best.chosen[0]:
        best, _ = max(map(climbed, (best, beside[[other]])), key=lambda pair: pair[1])
    spreads = np.resize([0.5, 0.2, 0.08, 0.03], 1024)[:, None]
    offsets = spreads * (2 * halton(len(spreads), n_ranges, seed=1) - 1)
    near = Points(best.chosen.repeat(len(spreads)), np.clip(best.shares + offsets, 0, 1))
    # Nearer than this, a point is the best one over again.
    near = near[np.flatnonzero(np.abs(near.shares - best.shares).max(axis=1) > 0.005)]
    pool, values = near + beside + pool, np.vstack([rough(near + beside), values])
    winners, wins = np.unique(values.argmax(axis=0), return_counts=True)
    rivals = pool[winners[np.argsort(-wins, kind="stable")[:_RIVALS]]]
    spread = evenly(MOST_POINTS - 1 - len(rivals), n_combinations, n_ranges)
    return (best + rivals + spread)[:MOST_POINTS]
