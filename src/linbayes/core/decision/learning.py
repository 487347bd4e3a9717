"""This module finds what new rows would teach, and what that is worth to a choice among options.

This is preposterior analysis. All that is unknown is a standard normal vector ξ. New rows observe A
ξ plus standard normal noise, where A is called `measured`. They will move the mean of ξ by Dᵀw, for
a standard normal w, and leave it the covariance I - DᵀD, where

    D = L⁻¹A   and   LLᵀ = I + AAᵀ.

The rows of D are called directions. A candidate is a row that might be collected. It may measure
several quantities, so arrays for candidates are (candidates, quantities, ξ).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr

from linbayes.common.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    log_softmax,
    or_one,
    row_squares,
    runs,
)
from linbayes.core.decision.goals import Prospects
from linbayes.core.integration.points import normal_points
from linbayes.core.linalg.factor import triangularise

_QUASI_RANDOM_DIMENSIONS = 12  # the first coordinates of w; later ones are pseudo-random
_MOST_RIVALS = 16  # options towards which the importance sampler moves its points
_SCREENED_OPTIONS = 128  # the likeliest options, by which the candidates are ranked
_SHORTLIST = 8  # candidates for the first row whose gains are compared in full
_FARTHEST = 30.0  # a cap on a gap in sds, at which a normal density is still a positive float


@lru_cache(2)
def _normal_points(n: int, dimensions: int) -> Matrix:
    """Return fixed standard normal points in antithetic pairs, of shape (dimensions, n).

    A call for fewer dimensions gives the first coordinates of the same points.
    """
    quasi_random = normal_points(n, _QUASI_RANDOM_DIMENSIONS)
    n_further = max(dimensions - _QUASI_RANDOM_DIMENSIONS, 0)
    further = np.random.default_rng(0).standard_normal((n_further, n // 2))
    return np.vstack([quasi_random.T, np.hstack([further, -further])])[:dimensions]


def _n_points(affordable: float, least: int, most: int) -> int:
    """Round a number of points down to a power of two, and keep it within these limits."""
    return int(np.clip(2 ** math.floor(math.log2(max(affordable, 1))), least, most))


def _whitened(rows: Array, covariances: Array) -> Array:
    """Return L⁻¹ rows for each candidate, where LLᵀ = I + covariances."""
    return np.linalg.solve(np.linalg.cholesky(np.eye(rows.shape[1]) + covariances), rows)


def without_own(measured: Array, nuisance: Array) -> Array:
    """Integrate out the unknowns that belong to one row alone, such as the effect of a new group.

    `nuisance` holds each row's loadings B on those, as (rows, quantities, unknowns). They raise the
    covariance of its noise to I + BBᵀ, so `measured` is whitened by that.
    """
    return _whitened(measured, nuisance @ nuisance.swapaxes(1, 2))


@dataclass(frozen=True)
class Replicate:
    """The information about ξ in one copy of a planned set of rows, as the eigensystem of AᵀA."""

    axes: Matrix  # (axes, ξ), with orthonormal rows
    information: Vector  # (axes,), the eigenvalues λ

    @staticmethod
    def of(measured: Matrix, nuisance: Matrix) -> Replicate:
        """Summarise what one copy measures, which is (observations, ξ).

        `nuisance` holds the loadings on standard normal unknowns that each copy has afresh. They
        are integrated out by QR, whose trailing block is a root of the Schur complement.
        """
        if n_nuisance := nuisance.shape[1]:
            prior = np.eye(n_nuisance, n_nuisance + measured.shape[1])
            factor = triangularise(np.hstack([nuisance, measured]), prior)
            measured = factor[n_nuisance:, n_nuisance:]
        _, singular_values, axes = np.linalg.svd(measured, full_matrices=False)
        return Replicate(axes, singular_values**2)

    def directions(self, copies: float) -> Matrix:
        """Return D for n copies: each axis times sqrt(nλ / (1 + nλ))."""
        information = copies * self.information
        return np.sqrt(information / (1 + information))[:, None] * self.axes

    def error_and_clear(self, mean: float, loadings: Vector, copies: float, z: float) -> Vector:
        """Return a quantity's posterior sd after the copies, and its chance of being clear of 0.

        The quantity is `mean + loadings @ ξ`. It is clear if its new mean is over z new sds from 0,
        so the chance is the predictive power of the plan.
        """
        along = self.axes @ loadings
        unmeasured = loadings - along @ self.axes
        remaining_shares = 1 / (1 + copies * self.information)
        new_sd = math.sqrt(unmeasured @ unmeasured + along**2 @ remaining_shares)
        shift_sd = np.linalg.norm(self.directions(copies) @ loadings)
        margins = np.array([mean, -mean]) - z * new_sd
        by_side = ndtr(margins / shift_sd) if shift_sd else margins > 0
        return np.array([new_sd, by_side.sum()])


def _value_slopes(
    outlook: Callable[[Matrix], Matrix], shifts: Matrix, prospects: Prospects
) -> Matrix:
    """Return the slope of each option's expected value in its shift, by central differences."""
    step = 0.2 * or_one(np.sqrt(prospects.variances))[:, None]
    return (outlook(shifts + step) - outlook(shifts - step)) / (2 * step)


class _Rivals(NamedTuple):
    """The options most likely to overtake the present leader, the most important first."""

    options: Indices
    crossings: Matrix  # (rivals, w): the nearest w at which each draws level with the leader
    log_importance: Vector  # log of the chance of overtaking, times the sd of the gap in value


def _rivals(prospects: Prospects, moves: Matrix) -> _Rivals:
    """Find the leader's rivals, if the centres shift by `moves @ w` and values are linear in it."""
    outlook = prospects.outlook(np.zeros(len(prospects)))
    no_shift = np.zeros((len(prospects), 1))
    values = outlook(no_shift)[:, 0]
    value_moves = moves * _value_slopes(outlook, no_shift, prospects)
    gap_moves = value_moves - value_moves[values.argmax()]
    gap_sds = np.sqrt(row_squares(gap_moves))
    rivals = np.flatnonzero(gap_sds > 1e-9 * gap_sds.max())
    z = np.minimum((values.max() - values[rivals]) / gap_sds[rivals], _FARTHEST)
    log_importance = log_ndtr(-z) + np.log(gap_sds[rivals])
    top = np.argsort(-log_importance, kind="stable")[:_MOST_RIVALS]
    crossings = gap_moves[rivals[top]] * (z / gap_sds[rivals])[top, None]
    return _Rivals(rivals[top], crossings, log_importance[top])


def _importance_points(points: Matrix, rivals: _Rivals) -> tuple[Matrix, Vector]:
    """Add a copy of the points, moved to where the choice changes, and return all with weights.

    That may be far out in a tail. This is defensive importance sampling: half of the proposal is
    N(0, I), and half is Σ sₖ N(cₖ, I) over the rivals' crossings. A point w then has the weight 2 /
    (1 + Σ sₖ exp(cₖᵀw - |cₖ|² / 2)). Points are columns.
    """
    n, centres = points.shape[1], rivals.crossings
    if not len(centres):
        return points, np.ones(n)
    wanted_shares = np.exp(log_softmax(rivals.log_importance))
    rival_of_point = np.searchsorted(wanted_shares.cumsum(), (np.arange(n) + 0.5) / n)
    rival_of_point = np.minimum(rival_of_point, len(centres) - 1)
    shares = np.bincount(rival_of_point, minlength=len(centres)) / n
    both = np.hstack([points, points + centres[rival_of_point].T])
    ratios = np.exp(np.minimum(centres @ both - row_squares(centres)[:, None] / 2, 600.0))
    return both, 2 / (1 + shares @ ratios)


def gain(prospects: Prospects, new: Matrix, before: Matrix, cells: int = 2**21) -> float:
    """Return the expected value of sample information of some directions, after those `before`.

    That is E[max of the options' expected values, given both sets] less the same given `before`
    alone. Both sets are (directions, ξ). `cells` is the budget of options × points.
    """
    moves = prospects.loadings @ np.vstack([before, new]).T
    if not len(before) and moves.shape[1] > _QUASI_RANDOM_DIMENSIONS:
        # The directions that separate the options most get the quasi-random coordinates.
        moves = moves[:, np.argsort(-moves.var(axis=0), kind="stable")]
    # Where many options move apart from each other, few points average well.
    work_per_point = len(prospects) * max(moves.shape[1] / 64, 1)
    n_points = _n_points(cells / work_per_point, 256 if work_per_point > 2**13 else 1024, 2**15)
    points = _normal_points(n_points, moves.shape[1])
    points, weights = _importance_points(points, _rivals(prospects, moves))
    earlier = moves[:, : len(before)]
    shifts = earlier @ points[: len(before)] if len(before) else np.zeros((len(prospects), 1))
    leaders = prospects.outlook(row_squares(earlier))(shifts).argmax(axis=0)
    values = prospects.outlook(row_squares(moves))(moves @ points)
    # On average the leader's value stays as it is, so only a change of mind counts.
    rises = values.max(axis=0) - values[leaders, np.arange(len(weights))]
    return float(weights @ rises / len(weights))


def contenders(prospects: Prospects) -> Indices:
    """Return the options that might yet be chosen. Of many, the likeliest come first.

    They are the leader, its rivals, and the winners in draws of ξ at several multiples of its sd.
    """
    n_options, loadings = len(prospects), prospects.loadings
    if n_options <= _MOST_RIVALS:
        return np.arange(n_options)
    work_per_point = n_options * max(loadings.shape[1] / 256, 1)
    points = _normal_points(_n_points(2**22 / work_per_point, 256, 4096), loadings.shape[1])
    shifts = loadings @ points * np.resize([0.25, 0.5, 1.0, 1.0, 1.5], points.shape[1])
    wins = np.bincount(prospects.values(shifts).argmax(axis=0), minlength=n_options)
    leader = prospects.outlook(np.zeros(n_options))(np.zeros((n_options, 1))).argmax()
    wins[[leader, *_rivals(prospects, loadings).options]] += wins.sum()
    order = np.argsort(-wins, kind="stable")
    # If many draws have a winner to themselves, more draws would find yet others.
    if np.count_nonzero(wins == 1) >= 0.02 * points.shape[1]:
        return order
    return order[: np.count_nonzero(wins)]


def _rough_gains(prospects: Prospects, directions: Array, before: Matrix) -> Vector:
    """Return each candidate's gain if only the leader and its best single rival could be chosen.

    If a rival is z sds behind, and its gap in value will move with the sd s, that gain is s (φ(z) -
    z Φ(-z)). It is averaged over what the directions `before` may show.
    """
    earlier = prospects.loadings @ before.T
    work_per_point = len(prospects) * directions.shape[0] * directions.shape[1]
    shifts = np.zeros((len(prospects), 1))
    if len(before):
        shifts = earlier @ _normal_points(1024, len(before))[:, : max(2**20 // work_per_point, 16)]
    outlook = prospects.outlook(row_squares(earlier))
    values = outlook(shifts).T  # (points, options)
    slopes = _value_slopes(outlook, shifts, prospects).T
    leaders = values.argmax(axis=1)
    gaps = values.max(axis=1, keepdims=True) - values
    gains = []
    for batch in runs(directions, 2**18 // (values.size * directions.shape[1])):
        # The moves are (candidates, quantities, points, options).
        moves = (batch @ prospects.loadings.T)[:, :, None] * slopes
        moves -= moves[:, :, np.arange(len(leaders)), leaders][..., None]
        sds = np.sqrt((moves**2).sum(axis=1))
        z = np.minimum(gaps / or_one(sds), _FARTHEST)
        normal_loss = np.exp(-(z**2) / 2) / math.sqrt(math.tau) - z * ndtr(-z)
        gains.append((sds * normal_loss).max(axis=2).mean(axis=1))
    return np.concatenate(gains)


def _greedy_design(
    measured: Array, n: int, choose: Callable[[Array, Matrix], tuple[int, float]]
) -> tuple[Indices, Vector]:
    """Choose n candidates in turn, with repeats allowed, and return them with their gains.

    `choose` takes every candidate's directions and those chosen so far, and returns a candidate and
    its gain. Once ξ has the covariance Σ, a candidate's directions are L⁻¹AΣ, where LLᵀ = I + AΣAᵀ.
    """
    before = np.zeros((0, measured.shape[2]))
    cross_covariances = measured.copy()  # AΣ
    chosen, gains = [], []
    for _ in range(n):
        directions = _whitened(cross_covariances, cross_covariances @ measured.swapaxes(1, 2))
        candidate, its_gain = choose(directions, before)
        chosen.append(candidate)
        gains.append(its_gain)
        new = directions[candidate]
        cross_covariances -= (measured @ new.T) @ new
        before = np.vstack([before, new])
    return np.array(chosen), np.array(gains)


def variance_falls(loadings: Matrix, directions: Array) -> Vector:
    """Return how far each candidate lowers the summed variance of the quantities `loadings @ ξ`."""
    moves = directions.reshape(-1, directions.shape[2]) @ loadings.T
    return row_squares(moves).reshape(len(directions), -1).sum(axis=1)


def most_informative(loadings: Matrix, measured: Array, n: int) -> tuple[Indices, Vector]:
    """Choose n candidates that in turn lower the summed variance of `loadings @ ξ` the most.

    This is a greedy Bayesian A-optimal design for those quantities. The second result is the fall
    that each candidate brings.
    """
    loadings = triangularise(loadings) if len(loadings) > loadings.shape[1] else loadings

    def choose(directions: Array, before: Matrix) -> tuple[int, float]:
        falls = variance_falls(loadings, directions)
        first = int((falls >= falls.max() * (1 - 1e-9)).argmax())  # rounding breaks no tie
        return first, falls[first]

    return _greedy_design(measured, n, choose)


def most_useful(prospects: Prospects, measured: Array, n: int) -> tuple[Indices, Vector]:
    """Choose n candidates that in turn add most to the value of the choice, and return their gains.

    This is a greedy design by the knowledge gradient. Candidates are ranked by `_rough_gains`, and
    for the first row the leading few are compared by `gain`.
    """
    prospects = prospects.take(contenders(prospects)[: 2 * _SCREENED_OPTIONS])
    likeliest = prospects.take(np.arange(min(len(prospects), _SCREENED_OPTIONS)))

    def choose(directions: Array, before: Matrix) -> tuple[int, float]:
        order = np.argsort(-_rough_gains(likeliest, directions, before), kind="stable")
        best = order[0]
        if not len(before):
            gains = [
                gain(likeliest, directions[candidate], before, 2**17)
                for candidate in order[:_SHORTLIST]
            ]
            best = order[np.argmax(gains)]
        return int(best), gain(prospects, directions[best], before, 2**19)

    return _greedy_design(measured, n, choose)
