"""This module chooses the nodes that stand for the posterior of a series' hyperparameters.

Short series weigh fixed quasi-random points of the prior, which they share. For a long series few
of those are near enough, so Fisher scoring finds the mode, and the points are drawn around it.
Either way the kept nodes are a systematic resample, and so have equal weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtr, softmax

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.forecasting import kalman, scales
from linbayes.core.forecasting.structure import SeriesStructure, System
from linbayes.core.integration.points import normal_points

N_KEPT = 32

# No real series is quite of this model, and its rows say less than the likelihood claims. So the
# evidence is taken to a power, as in generalised Bayes. Both were chosen with the trend's prior.
_POWER, _POWER_AMONG_SCALES = 0.6, 0.3
_PRIOR_POINTS, _POINTS_AT_MODE = 512, 40
NO_SEASON = 0.2  # the prior probability that a series lacks a season that its dates allow
_LEAST_EFFECTIVE = 3.0  # points of the prior, below which the mode is sought
_DIFFERENCE, _LONGEST_MOVE, _ENOUGH_GAIN, _MOST_MOVES = 1e-3, 1.5, 0.25, 15
_SEASON_GAIN = 3.0  # in log evidence at the mode, which is about the Occam factor of its sds


class Nodes(NamedTuple):
    """Equally probable nodes, each with its scale, and the best point that was seen."""

    values: Matrix
    scales: Indices
    best: Vector
    present: Mask  # the seasons at that point


class Scores(NamedTuple):
    """How well some nodes explain a series."""

    log_evidence: Matrix  # (nodes, scales)
    # Given a scale, an array (nodes, any) whose Jacobian J gives the information JᵀJ at node 0.
    features: Callable[[int], Matrix]


def _power(structure: SeriesStructure) -> float:
    """Return the evidence's power. Small counts say so little that they need all of it."""
    return 1.0 if structure.counts else _POWER


def gaussian_scores(system: System, steps: Vector, columns: Matrix, jacobians: Vector) -> Scores:
    """Score a response that has a column for each scale.

    An innovation v of sd σ has the Fisher information dv² / σ² + 2 (d log σ)².
    """
    innovations, log_sds, *_ = kalman.whitened(kalman.updates(system, steps), columns)
    squares, n = np.einsum("nrs,nrs->ns", innovations, innovations), len(steps) - 1

    def features(scale: int) -> Matrix:
        sds = np.sqrt(np.maximum(squares[:, [scale]] / n, np.finfo(float).tiny))
        relative = innovations[:, :, scale] * np.exp(log_sds - log_sds[0]) / sds[0]
        return np.hstack([relative, np.sqrt(2) * (log_sds + np.log(sds))])

    log_evidence = kalman.log_evidence(squares, log_sds.sum(axis=1, keepdims=True), n)
    return Scores(log_evidence + jacobians, features)


def _resampled(
    structure: SeriesStructure,
    points: Matrix,
    present: Mask,
    log_evidence: Matrix,
    log_ratios: Vector,
) -> tuple[Nodes, float]:
    """Return the kept nodes, and the effective number of the points that they came from.

    `log_ratios` is the prior's density over that which the points were drawn from.
    """
    possible = np.flatnonzero(np.isfinite(log_evidence).any(axis=0))
    logs = np.full(log_evidence.shape, -np.inf)
    logs[:, possible] = _power(structure) * log_evidence[:, possible] + log_ratios[:, None]
    totals = np.full_like(logs[0], -np.inf)
    totals[possible] = logsumexp(logs[:, possible], axis=0)
    shares = softmax(scales.log_weights(totals, _POWER_AMONG_SCALES))
    weights = np.exp(logs - np.where(np.isfinite(totals), totals, 0.0)) * shares
    # In this order the resample is stratified by the scale, and by the level's step over the noise.
    values = structure.values(points, present)
    order = np.argsort(values[:, 1] / values[:, 0], kind="stable")
    chosen = np.searchsorted(weights[order].T.cumsum(), (np.arange(N_KEPT) + 0.5) / N_KEPT)
    kept_scales, places = np.divmod(chosen, len(points))
    by_point = weights.sum(axis=1)
    best = by_point.argmax()
    nodes = Nodes(values[order[places]], kept_scales, points[best], present[best])
    return nodes, 1 / float(by_point @ by_point)


@lru_cache(8)
def _prior_points(n_hyperparameters: int, n_seasons: int) -> tuple[Matrix, Mask]:
    points = normal_points(_PRIOR_POINTS, n_hyperparameters + n_seasons)
    return points[:, :n_hyperparameters], ndtr(points[:, n_hyperparameters:]) > NO_SEASON


def from_prior(
    structure: SeriesStructure,
    steps: Vector,
    responses: Sequence[Matrix],
    jacobians: Sequence[Vector],
) -> list[tuple[Nodes, bool]]:
    """Weigh the prior's points for several series, each of which is at the first of these times.

    Each has a column for each scale. With its nodes comes whether enough points had any weight.
    """
    points, present = _prior_points(structure.n_hyperparameters, len(structure.seasons))
    lengths = np.array([len(response) for response in responses])
    columns = np.zeros((len(steps), len(responses), len(scales.NAMES)))
    for number, response in enumerate(responses):
        columns[: len(response), number] = response
    is_seen = 1.0 * (np.arange(len(steps))[:, None] < lengths)
    by_column = np.repeat(is_seen, len(scales.NAMES), axis=1)
    squares = np.zeros((len(points), by_column.shape[1]))
    log_determinants = np.zeros((len(points), len(responses)))
    moves = kalman.updates(System(structure, structure.values(points, present)), steps)
    for update, innovations, _ in kalman.filtered(moves, columns.reshape(len(steps), -1)):
        innovations *= by_column[update.rows]
        squares += np.einsum("nrc,nrc->nc", innovations, innovations)
        log_determinants += update.log_sds @ is_seen[update.rows]
    by_series = squares.reshape(len(points), len(responses), -1)
    evidence = kalman.log_evidence(by_series, log_determinants[:, :, None], lengths[:, None] - 1.0)
    resamples = (
        _resampled(
            structure, points, present, evidence[:, number] + jacobian, np.zeros(len(points))
        )
        for number, jacobian in enumerate(jacobians)
    )
    return [(nodes, effective >= _LEAST_EFFECTIVE) for nodes, effective in resamples]


Scorer = Callable[[System], Scores]


def _mode(structure: SeriesStructure, score: Scorer, start: Vector) -> tuple[Vector, Matrix]:
    """Return the posterior's mode and its precision there, by Fisher scoring with halved steps.

    One pass of the filter, at a point and at its neighbours, gives the gradient and information.
    """
    identity, everything = np.eye(len(start)), np.ones(len(structure.seasons), bool)
    around = _DIFFERENCE * np.vstack([np.zeros(len(start)), identity])
    point, move, height, precision = start, np.zeros(len(start)), -np.inf, identity
    for _ in range(_MOST_MOVES):
        trial = point + move
        scores = score(System(structure, structure.values(trial + around, everything)))
        scale = int(scores.log_evidence[0].argmax())
        logs, features = _power(structure) * scores.log_evidence[:, scale], scores.features(scale)
        gain = logs[0] - trial @ trial / 2 - height
        if not gain > 0:
            move = move / 2.5
            if move @ precision @ move / 2 < _ENOUGH_GAIN:
                break
            continue
        point, height = trial, logs[0] - trial @ trial / 2
        jacobian = (features[1:] - features[0]) / _DIFFERENCE
        precision = _power(structure) * jacobian @ jacobian.T + identity
        gradient = (logs[1:] - logs[0]) / _DIFFERENCE - point
        move = np.linalg.solve(precision, gradient)
        if gradient @ move / 2 < _ENOUGH_GAIN:
            break
        move *= min(1.0, _LONGEST_MOVE / np.abs(move).max())
    return point, precision


def around_mode(structure: SeriesStructure, score: Scorer, start: Vector, testable: Mask) -> Nodes:
    """Weigh points of Laplace's approximation, and drop each `testable` season that adds nothing.

    The same pass scores the mode with all the seasons, without each in turn, and with none.
    """
    mode, precision = _mode(structure, score, start)
    normal = _spread(len(mode))
    points = mode + np.linalg.solve(np.linalg.cholesky(precision).T, normal.T).T
    n_seasons = len(structure.seasons)
    cases = np.vstack([np.ones(n_seasons, bool), ~np.eye(n_seasons, dtype=bool)])
    everything = np.tile(cases[0], (len(points), 1))
    values = structure.values(
        np.vstack([np.tile(mode, (len(cases), 1)), points, mode]),
        np.vstack([cases, everything, ~cases[0]]),
    )
    log_evidence = score(System(structure, values)).log_evidence
    by_case = log_evidence[: len(cases)].max(axis=1)
    present = ~testable | (by_case[0] - by_case[1:] > _SEASON_GAIN)
    if by_case[0] - log_evidence[-1].max() > _SEASON_GAIN * n_seasons and not present.any():
        present = cases[0]  # each could stand in for another
    log_ratios = (np.sum(normal**2, axis=1) - np.sum(points**2, axis=1)) / 2
    nodes, _ = _resampled(
        structure, points, everything & present, log_evidence[len(cases) : -1], log_ratios
    )
    return nodes._replace(best=mode)


def _spread(dimensions: int) -> Matrix:
    """Return a few standard normal points in antithetic pairs."""
    half = normal_points(_PRIOR_POINTS, dimensions)[: _POINTS_AT_MODE // 2]
    return np.vstack([half, -half])
