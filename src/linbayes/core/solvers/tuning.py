"""Choosing a Gaussian classifier's pooling, shrinkage and power by the log loss out of sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.core.fits.tuning import Scorecard, Tuning
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.linalg.arrays import Array, Matrix, Vector, log_softmax
from linbayes.core.priors.default import DECISIVE
from linbayes.core.solvers.blends import Blends
from linbayes.core.summaries.class_rows import ClassRows
from linbayes.core.summaries.moments import is_wide
from linbayes.engine.threads import ordered_map, threaded_pass

# A saved scorecard is laid out by these, so a change to them needs a migration.
_BORROWED = (20.0, 6.0, 2.0, 0.6)  # rows of the pooled covariance, for each column
SHRINKAGES = (1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.95)
TAIL_DOFS = (100.0, 30.0, 10.0, 5.0, 3.0)
_LOG_POWERS = math.log(2) * np.arange(-8, 4, dtype=np.float64)

# Weak priors keep the choices finite where no left-out row is wrong.
_POWER_SDS = (2.0, 0.7)  # of the log of the power, below 0 and above it
_OFFSET_SD = 1.0
_TIE = 1e-3  # in log loss, added for each step along a list of candidates
_TILE = 2**15  # numbers, so that a tile stays in the cache while it is squared
_MOST_WEIGHT = 1e8  # beyond this, rounding would hide the priors
_THREADED = 20_000  # rows x classes


@dataclass(frozen=True)
class Candidates:
    poolings: tuple[float, ...]
    tail_dofs: tuple[float, ...]
    shrinkages: tuple[float, ...]  # or one NaN, where the user gave the shrinkage

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.poolings), len(self.tail_dofs), len(self.shrinkages), len(_LOG_POWERS)


def poolings_for(blends: Blends) -> tuple[float, ...]:
    """Return the poolings to try, from 1 down to 0.

    Each lends every class a fixed number of rows, so its scores stay relevant as rows are added.
    """
    n_rows, n_columns = sum(len(own.root) for own in blends.scatters), len(blends.sd)
    if is_wide(n_rows, n_columns):
        return 1.0, 0.0  # between those, every class needs a root as large as the whole table
    lent = np.array(_BORROWED) * blends.n_columns
    return 1.0, *(lent / (lent + blends.weights.mean())).tolist(), 0.0


def student_stretch(dof: float) -> float:
    """Return the factor from a covariance to the squared scale of the t that has it."""
    return 1 - 2 / dof


def left_out_log_densities(
    blends: Blends, rows: ClassRows, pooling: float, candidates: Candidates
) -> Iterator[Array]:
    """Yield for each tail an array (shrinkages, classes, rows), whose top for each row is 0."""
    distances, log_determinants = blends.left_out(rows, pooling, np.array(candidates.shrinkages))
    for dof in candidates.tail_dofs:
        logs = t_log_density(distances / student_stretch(dof), dof, len(blends.sd))
        logs -= log_determinants / 2
        yield logs - logs.max(axis=1, keepdims=True)


def scorecard(blends: Blends, rows: ClassRows, candidates: Candidates) -> Scorecard:
    """Score every candidate on these rows, which must be sorted by class."""
    shares = blends.weights / blends.weights.sum()

    def of_pooling(pooling: float) -> Array:
        each = left_out_log_densities(blends, rows, pooling, candidates)
        return np.stack([_sums_by_power(logs, rows, shares) for logs in each], axis=1)

    with threaded_pass():
        apply = ordered_map if len(rows) * len(shares) > _THREADED else map
        sums = np.stack(list(apply(of_pooling, candidates.poolings)), axis=1)
    return Scorecard(np.bincount(rows.y, rows.weight, len(shares)).astype(np.float64), *sums)


def _sums_by_power(logs: Array, rows: ClassRows, shares: Vector) -> Array:
    """Return the losses, missed and claimed, each of shape (shrinkages, powers, classes)."""
    sums = np.zeros((3, len(logs), len(_LOG_POWERS), len(shares)))
    powers, step = np.exp(_LOG_POWERS), max(_TILE // logs[..., 0].size, 128)
    for start in range(0, len(rows), step):
        y, weight = rows.y[start : start + step], rows.weight[start : start + step]
        tile, places = logs[..., start : start + step], np.arange(len(y))
        own_logs = powers[:, None] * tile[:, None, y, places] + np.log(shares[y])
        densities = np.exp(powers[0] * tile)
        totals = np.empty(own_logs.shape)
        for at in range(len(powers)):
            # The floor keeps squares from becoming subnormal numbers, which are slow.
            np.maximum(densities, 1e-100, out=densities)
            totals[:, at] = shares @ densities
            sums[2, :, at] += (densities @ (weight / totals[:, at])[..., None])[..., 0] * shares
            densities *= densities  # each power is twice the last
        losses = np.log(totals) - own_logs
        by_class = weight[:, None] * (y[:, None] == np.arange(len(shares)))
        right = np.exp(-np.minimum(losses, 200.0)) @ by_class
        sums[0] += losses @ by_class
        sums[1] += by_class.sum(axis=0) - right
        sums[2] -= right
    return np.maximum(sums, 0.0)


def _power_penalty(log_power: Array) -> Array:
    return (log_power / np.where(log_power < 0, *_POWER_SDS)) ** 2 / 2


def best_tuning(card: Scorecard, candidates: Candidates) -> Tuning:
    """Return the candidate of least loss, with a power and offsets from the scorecard alone.

    The offsets are one step of iterative scaling, which evens the probability that a class's rows
    give away with what it takes from others. Each candidate is credited with that step's gain.
    """
    n_classes = len(card.weights)
    missed, claimed = card.missed + _OFFSET_SD**-2, card.claimed + _OFFSET_SD**-2
    offsets = (1 - 1 / n_classes) * np.log(missed / claimed)
    gains = 2 * (1 - 1 / n_classes) * ((np.sqrt(missed) - np.sqrt(claimed)) ** 2).sum(axis=-1)
    totals = card.losses.sum(axis=-1) - gains + _power_penalty(_LOG_POWERS)
    # A parabola through the least and its neighbours gives the power between those of the grid.
    middle = np.clip(totals.argmin(axis=-1), 1, len(_LOG_POWERS) - 2)[..., None]
    below, at, above = (np.take_along_axis(totals, middle + i, -1)[..., 0] for i in (-1, 0, 1))
    slope, curvature = (above - below) / 2, np.maximum(above + below - 2 * at, 1e-12)
    steps = np.clip(-slope / curvature, -1.0, 1.0)
    least = np.minimum(at + steps * (slope + steps * curvature / 2), totals.min(axis=-1))
    least += _TIE * np.indices(least.shape).sum(axis=0)
    best = np.unravel_index(least.argmin(), least.shape)
    place, grid = middle[best][0] + steps[best], np.arange(len(_LOG_POWERS))
    return Tuning(
        candidates.poolings[best[0]],
        candidates.shrinkages[best[2]],
        math.exp(np.interp(place, grid, _LOG_POWERS)),
        np.array([np.interp(place, grid, own) for own in offsets[best].T]),
        candidates.tail_dofs[best[1]],
        card,
    )


def calibrated(
    tuning: Tuning, logs: Matrix, rows: ClassRows, shares: Vector, seen: Vector | None = None
) -> Tuning:
    """Refit the power and the offsets to left-out log densities, of shape (rows, classes).

    This is Platt's scaling, by Gauss-Newton steps in the log of the power and the offsets. A row
    that has only the share `seen` of the columns gets that share of the offsets.
    """
    seen = np.ones(len(rows)) if seen is None else seen
    total = min(rows.effective_weight, _MOST_WEIGHT)
    rows = replace(rows, weight=rows.weight * (total / rows.weight.sum()))
    terms = partial(_calibration_terms, logs, rows, np.log(shares), seen)
    start = np.append(math.log(tuning.power), tuning.offsets)
    point, hessian = _minimise(partial(terms, _OFFSET_SD), start)
    if (sd := _narrower_offset_sd(point[1:], hessian)) is not None:
        point = _minimise(partial(terms, sd), point)[0]
    return replace(tuning, power=math.exp(point[0]), offsets=point[1:])


def _minimise(
    objective: Callable[[Vector], tuple[float, Vector, Matrix]], point: Vector
) -> tuple[Vector, Matrix]:
    value, gradient, hessian = objective(point)
    for _ in range(100):
        step = -np.linalg.solve(hessian, gradient)
        step /= max(np.abs(step).max(), 1.0)
        while (trial := objective(point + step))[0] > value * (1 + 1e-13):
            step /= 2
        point, (value, gradient, hessian) = point + step, trial
        if np.abs(step).max() < 1e-8:
            break
    return point, hessian


def _narrower_offset_sd(offsets: Vector, hessian: Matrix) -> float | None:
    """Return the offsets' sd of most evidence, if that is decisively better than the usual one.

    Many classes that are truly Gaussian need no offsets, and would otherwise get their noise.
    """
    variances, axes = np.linalg.eigh(np.linalg.inv(hessian)[1:, 1:])
    information = np.maximum(1 / variances - _OFFSET_SD**-2, 0.0)
    pulls, sds = offsets @ axes / variances, _OFFSET_SD * np.geomspace(0.01, 1.0, 40)[:, None]
    gains = pulls**2 / (information + sds**-2.0) - np.log1p(information * sds**2)
    evidence = gains.sum(axis=1) / 2
    return float(sds[evidence.argmax(), 0]) if evidence.max() > evidence[-1] + DECISIVE else None


def _calibration_terms(
    logs: Matrix, rows: ClassRows, log_shares: Vector, seen: Vector, offset_sd: float, point: Vector
) -> tuple[float, Vector, Matrix]:
    """Return the penalised log loss, its gradient, and a positive definite Hessian."""
    tempered, places, weight = math.exp(point[0]) * logs, np.arange(len(rows)), rows.weight
    log_p = log_softmax(tempered + log_shares + np.outer(seen, point[1:]))
    p = np.exp(log_p)
    centred = tempered - (p * tempered).sum(axis=1, keepdims=True)
    slope = -weight @ centred[places, rows.y]
    errors = p.copy()
    errors[places, rows.y] -= 1
    precisions = np.full(len(point), offset_sd**-2)
    precisions[0] = _POWER_SDS[int(point[0] >= 0)] ** -2
    hessian, squares = np.diag(precisions), weight * seen**2
    curvature = weight @ (p * centred**2).sum(axis=1)
    hessian[0, 0] += curvature + max(slope, -precisions[0] / 2)
    hessian[0, 1:] = hessian[1:, 0] = (weight * seen) @ (p * centred)
    hessian[1:, 1:] += np.diag(squares @ p) - (p.T * squares) @ p
    value = precisions @ point**2 / 2 - weight @ log_p[places, rows.y]
    return float(value), np.append(slope, (weight * seen) @ errors) + precisions * point, hessian
