"""What new rows would teach, and what that is worth to a choice among options.

All that is unknown is a standard normal vector ξ. Rows that measure A @ ξ, each with a noise of sd
1, will move its mean by D' @ w for standard normal w, and leave it the covariance I - D' @ D. The
rows of D are called directions.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import log_ndtr, ndtr

from linbayes.core.decision.goals import Prospects
from linbayes.core.integration.points import normal_points
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    log_softmax,
    or_one,
    row_squares,
    runs,
)
from linbayes.core.linalg.factor import triangularise

_EVEN_DIMENSIONS = 12  # get quasi-random points, and the others random ones
_CHALLENGERS = 16
_SCREENED_OPTIONS, _SHORTLIST = 128, 8


@lru_cache(2)
def _points(n: int, dimensions: int) -> Matrix:
    """By column. Fewer dimensions give the first of the same ones."""
    even, shape = (
        normal_points(n, _EVEN_DIMENSIONS),
        (max(dimensions - _EVEN_DIMENSIONS, 0), n // 2),
    )
    more = np.random.default_rng(0).standard_normal(shape)
    return np.vstack([even.T, np.hstack([more, -more])])[:dimensions]


def _n_points(cells: float, least: int, most: int) -> int:
    return int(np.clip(2 ** math.floor(math.log2(max(cells, 1))), least, most))


def _whitened(rows: Array, covariances: Array) -> Array:
    return np.linalg.solve(np.linalg.cholesky(np.eye(rows.shape[1]) + covariances), rows)


def without_own(measured: Array, own: Array) -> Array:
    """Rows of shape (rows, quantities, ξ), given their loadings on unknowns that none shares."""
    return _whitened(measured, own @ own.swapaxes(1, 2))


@dataclass(frozen=True)
class Replicate:
    """One copy of some rows: the axes of ξ that it measures, and its information along each."""

    axes: Matrix
    information: Vector

    @staticmethod
    def of(measured: Matrix, own: Matrix) -> Replicate:
        """`own` has the loadings on unknowns that each copy has afresh."""
        if size := own.shape[1]:
            prior = np.eye(size, size + measured.shape[1])
            measured = triangularise(np.hstack([own, measured]), prior)
            measured = measured[size:, size:]
        _, sizes, axes = np.linalg.svd(measured, full_matrices=False)
        return Replicate(axes, sizes**2)

    def directions(self, copies: float) -> Matrix:
        information = copies * self.information
        return np.sqrt(information / (1 + information))[:, None] * self.axes

    def error_and_clear(self, mean: float, loadings: Vector, copies: float, z: float) -> Vector:
        """Of one quantity: its sd afterwards, and the chance of then lying z sds from 0."""
        along = self.axes @ loadings
        unreached = loadings - along @ self.axes
        error = math.sqrt(unreached @ unreached + along**2 @ (1 / (1 + copies * self.information)))
        shift = np.linalg.norm(self.directions(copies) @ loadings)
        gaps = np.array([mean, -mean]) - z * error
        return np.array([error, (ndtr(gaps / shift) if shift else gaps > 0).sum()])


def _slopes(outlook: Callable[[Matrix], Matrix], shifts: Matrix, prospects: Prospects) -> Matrix:
    step = 0.2 * or_one(np.sqrt(prospects.variances))[:, None]
    return (outlook(shifts + step) - outlook(shifts - step)) / (2 * step)


def _challenges(prospects: Prospects, moves: Matrix) -> tuple[Indices, Matrix, Vector]:
    """The options likeliest to pass the leader: each one's nearest w that does, and log chance."""
    now, still = prospects.outlook(np.zeros(len(prospects))), np.zeros((len(prospects), 1))
    values, moves = now(still)[:, 0], moves * _slopes(now, still, prospects)
    apart = moves - moves[values.argmax()]
    sds = np.sqrt(row_squares(apart))
    rivals = np.flatnonzero(sds > 1e-9 * sds.max())
    distances = np.minimum((values.max() - values[rivals]) / sds[rivals], 30.0)
    logs = log_ndtr(-distances) + np.log(sds[rivals])
    top = np.argsort(-logs, kind="stable")[:_CHALLENGERS]
    return rivals[top], apart[rivals[top]] * (distances / sds[rivals])[top, None], logs[top]


def _tilted(points: Matrix, centres: Matrix, logs: Vector) -> tuple[Matrix, Vector]:
    """Half of the points move to where the choice changes, which may be far out. With weights."""
    if not len(centres):
        return points, np.ones(points.shape[1])
    n, shares = points.shape[1], np.exp(log_softmax(logs))
    chosen = np.minimum(np.searchsorted(shares.cumsum(), (np.arange(n) + 0.5) / n), len(logs) - 1)
    used = np.bincount(chosen, minlength=len(logs)) / n
    both = np.hstack([points, points + centres[chosen].T])
    ratios = np.exp(np.minimum(centres @ both - row_squares(centres)[:, None] / 2, 600.0))
    return both, 2 / (1 + used @ ratios)


def gain(prospects: Prospects, new: Matrix, before: Matrix, cells: int = 2**21) -> float:
    """The mean rise in the best option's value from some directions, after those `before`."""
    moves = prospects.loadings @ np.vstack([before, new]).T
    if not len(before) and moves.shape[1] > _EVEN_DIMENSIONS:
        # The widest moves get the even points.
        moves = moves[:, np.argsort(-moves.var(axis=0), kind="stable")]
    # Where many options move apart from each other, few points average well.
    size = len(prospects) * max(moves.shape[1] / 64, 1)
    points = _points(_n_points(cells / size, 256 if size > 2**13 else 1024, 2**15), moves.shape[1])
    points, weights = _tilted(points, *_challenges(prospects, moves)[1:])
    earlier = moves[:, : len(before)]
    shifts = earlier @ points[: len(before)] if len(before) else np.zeros((len(prospects), 1))
    leaders = prospects.outlook(row_squares(earlier))(shifts).argmax(axis=0)
    values = prospects.outlook(row_squares(moves))(moves @ points)
    # On average the leader's value stays as it is, so only a change of mind counts.
    rises = values.max(axis=0) - values[leaders, np.arange(len(weights))]
    return float(weights @ rises / len(weights))


def contenders(prospects: Prospects) -> Indices:
    """The options that might yet be chosen, the likeliest first."""
    if len(prospects) <= _CHALLENGERS:
        return np.arange(len(prospects))
    loadings = prospects.loadings
    size = len(prospects) * max(loadings.shape[1] / 256, 1)
    points = _points(_n_points(2**22 / size, 256, 4096), loadings.shape[1])
    shifts = loadings @ points * np.resize([0.25, 0.5, 1.0, 1.0, 1.5], points.shape[1])
    wins = np.bincount(prospects.values(shifts).argmax(axis=0), minlength=len(prospects))
    now = prospects.outlook(np.zeros(len(prospects)))(np.zeros((len(prospects), 1)))
    wins[[now.argmax(), *_challenges(prospects, loadings)[0]]] += wins.sum()
    # If many draws have a winner to themselves, more draws would find yet others.
    settled = np.count_nonzero(wins == 1) < 0.02 * points.shape[1]
    return np.argsort(-wins, kind="stable")[: np.count_nonzero(wins) if settled else None]


def _rough_gains(prospects: Prospects, directions: Array, before: Matrix) -> Vector:
    """For each candidate: its gain if only the leader and one other option could be chosen."""
    earlier = prospects.loadings @ before.T
    size = len(prospects) * directions.shape[0] * directions.shape[1]
    shifts = np.zeros((len(prospects), 1))
    if len(before):
        shifts = earlier @ _points(1024, len(before))[:, : max(2**20 // size, 16)]
    outlook = prospects.outlook(row_squares(earlier))
    values, slopes = outlook(shifts).T, _slopes(outlook, shifts, prospects).T
    leaders, gaps = values.argmax(axis=1), values.max(axis=1, keepdims=True) - values
    found = []
    for some in runs(directions, 2**18 // (values.size * directions.shape[1])):
        moves = (some @ prospects.loadings.T)[:, :, None] * slopes
        moves -= moves[:, :, np.arange(len(leaders)), leaders][..., None]
        sds = np.sqrt((moves**2).sum(axis=1))
        z = np.minimum(gaps / or_one(sds), 30.0)
        excess = np.exp(-(z**2) / 2) / math.sqrt(math.tau) - z * ndtr(-z)
        found.append((sds * excess).max(axis=2).mean(axis=1))
    return np.concatenate(found)


def _one_by_one(
    measured: Array, n: int, choose: Callable[[Array, Matrix], tuple[int, float]]
) -> tuple[Indices, Vector]:
    before, left, found = np.zeros((0, measured.shape[2])), measured.copy(), []
    for _ in range(n):
        directions = _whitened(left, left @ measured.swapaxes(1, 2))
        found.append(choose(directions, before))
        new = directions[found[-1][0]]
        left -= (measured @ new.T) @ new
        before = np.vstack([before, new])
    chosen, gains = zip(*found, strict=True)
    return np.array(chosen), np.array(gains)


def variance_falls(loadings: Matrix, directions: Array) -> Vector:
    """For each candidate, in the sum of the variances of quantities with these loadings."""
    flat = directions.reshape(-1, directions.shape[2]) @ loadings.T
    return row_squares(flat).reshape(len(directions), -1).sum(axis=1)


def most_informative(loadings: Matrix, measured: Array, n: int) -> tuple[Indices, Vector]:
    """Candidates that in turn lower the sum of those variances most, and by how much."""
    loadings = triangularise(loadings) if len(loadings) > loadings.shape[1] else loadings

    def choose(directions: Array, before: Matrix) -> tuple[int, float]:
        falls = variance_falls(loadings, directions)
        first = int((falls >= falls.max() * (1 - 1e-9)).argmax())  # rounding breaks no tie
        return first, falls[first]

    return _one_by_one(measured, n, choose)


def most_useful(prospects: Prospects, measured: Array, n: int) -> tuple[Indices, Vector]:
    """Candidates that in turn add most to the worth of the choice, and what each adds."""
    prospects = prospects.take(contenders(prospects)[: 2 * _SCREENED_OPTIONS])
    likeliest = prospects.take(np.arange(min(len(prospects), _SCREENED_OPTIONS)))

    def choose(directions: Array, before: Matrix) -> tuple[int, float]:
        order = np.argsort(-_rough_gains(likeliest, directions, before), kind="stable")
        best = order[0]
        if not len(before):
            each = [gain(likeliest, directions[at], before, 2**17) for at in order[:_SHORTLIST]]
            best = order[np.argmax(each)]
        return int(best), gain(prospects, directions[best], before, 2**19)

    return _one_by_one(measured, n, choose)
