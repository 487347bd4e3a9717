"""Choosing a Gaussian classifier's pooling, shrinkage and power by the log loss out of sample.

The classifier is P(k | x) ∝ p(x | k)^power exp(offset_k) P(k), where p is a Gaussian or Student t
density with a pooled and shrunk covariance. Every candidate on a grid is scored by leave-one-out.
The scores are kept as sums, in a `Scorecard`, so that an update can add to them and choose again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, log_softmax
from linbayes.core.fits.tuning import Scorecard, Tuning
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.priors.default import DECISIVE
from linbayes.core.solvers.blends import Blends
from linbayes.core.summaries.class_rows import ClassRows
from linbayes.core.summaries.moments import is_wide
from linbayes.parallel.threads import ordered_map, threaded_pass

# A saved scorecard is laid out by these, so a change to them needs a migration.
_BORROWED = (20.0, 6.0, 2.0, 0.6)  # rows that a class borrows from the pool, for each column
SHRINKAGES = (1e-6, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.95)
TAIL_DOFS = (100.0, 30.0, 10.0, 5.0, 3.0)
_LOG_POWERS = math.log(2) * np.arange(-8, 4, dtype=np.float64)  # from 1/256 to 8

# Weak priors keep the choices finite where no left-out row is wrong.
_POWER_SDS = (2.0, 0.7)  # of the log of the power, below 0 and above it
_OFFSET_SD = 1.0
_TIE = 1e-3  # added to the log loss for each step along a list of candidates, to break ties
_TILE = 2**15  # numbers, so that a tile stays in the cache while it is squared
_MOST_WEIGHT = 1e8  # beyond this, rounding would hide the priors
_THREADED = 20_000  # rows × classes, from which the poolings are scored in threads


@dataclass(frozen=True)
class Candidates:
    """The values to try. Every combination of them is scored, at every power."""

    poolings: tuple[float, ...]
    tail_dofs: tuple[float, ...]
    shrinkages: tuple[float, ...]  # or one NaN, where the user gave the shrinkage

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the grid: (poolings, tails, shrinkages, powers)."""
        return len(self.poolings), len(self.tail_dofs), len(self.shrinkages), len(_LOG_POWERS)


def poolings_for(blends: Blends) -> tuple[float, ...]:
    """Return the poolings to try, from 1 down to 0.

    Each lends every class a fixed number of rows, so its scores stay relevant as rows are added.
    """
    n_rows = sum(len(scatter.root) for scatter in blends.scatters)
    if is_wide(n_rows, len(blends.sd)):
        return 1.0, 0.0  # between those, every class needs a root as large as the whole table
    lent = np.array(_BORROWED) * blends.n_columns
    return 1.0, *(lent / (lent + blends.weights.mean())).tolist(), 0.0


def student_stretch(dof: float) -> float:
    """Return the factor from a covariance to the squared scale of the t that has it."""
    return 1 - 2 / dof


def left_out_log_densities(
    blends: Blends, rows: ClassRows, pooling: float, candidates: Candidates
) -> Iterator[Array]:
    """Yield the leave-one-out log densities under each of the candidates' `tail_dofs` in turn.

    Each array has shape (shrinkages, classes, rows), and is relative to the row's best class.
    """
    distances, log_determinants = blends.left_out(rows, pooling, np.array(candidates.shrinkages))
    for dof in candidates.tail_dofs:
        logs = t_log_density(distances / student_stretch(dof), dof, len(blends.sd))
        logs -= log_determinants / 2
        yield logs - logs.max(axis=1, keepdims=True)


def scorecard(blends: Blends, rows: ClassRows, candidates: Candidates) -> Scorecard:
    """Score every candidate on these rows, which must be sorted by class."""
    shares = blends.weights / blends.weights.sum()

    def of_pooling(pooling: float) -> Array:
        by_tail = left_out_log_densities(blends, rows, pooling, candidates)
        return np.stack([_sums_by_power(logs, rows, shares) for logs in by_tail], axis=1)

    with threaded_pass():
        apply = ordered_map if len(rows) * len(shares) > _THREADED else map
        losses, missed, claimed = np.stack(list(apply(of_pooling, candidates.poolings)), axis=1)
    weights = np.bincount(rows.y, rows.weight, len(shares)).astype(np.float64)
    return Scorecard(weights, losses, missed, claimed)


def _sums_by_power(log_densities: Array, rows: ClassRows, shares: Vector) -> Array:
    """Score the rows at every power with no offsets, where `shares` are the P(k).

    The result has shape (3, shrinkages, powers, classes). It stacks each class's log loss, the
    probability that its rows gave to other classes, and that which other rows gave to it.
    """
    sums = np.zeros((3, len(log_densities), len(_LOG_POWERS), len(shares)))
    losses, missed, claimed = sums  # these are views
    powers = np.exp(_LOG_POWERS)
    tile_rows = max(_TILE // log_densities[..., 0].size, 128)
    for start in range(0, len(rows), tile_rows):
        span = slice(start, start + tile_rows)
        y, weight, tile = rows.y[span], rows.weight[span], log_densities[..., span]
        # The probability of a row's true class is exp(log_numerators) / denominators.
        log_numerators = powers[:, None] * tile[:, None, y, np.arange(len(y))] + np.log(shares[y])
        denominators = np.empty(log_numerators.shape)
        tempered = np.exp(powers[0] * tile)
        for i in range(len(powers)):
            # The floor keeps squares from becoming subnormal numbers, which are slow.
            np.maximum(tempered, 1e-100, out=tempered)
            denominators[:, i] = shares @ tempered
            claimed[:, i] += (tempered @ (weight / denominators[:, i])[..., None])[..., 0] * shares
            tempered *= tempered  # each power is twice the last
        row_losses = np.log(denominators) - log_numerators
        weight_by_class = weight[:, None] * (y[:, None] == np.arange(len(shares)))
        to_true_class = np.exp(-np.minimum(row_losses, 200.0)) @ weight_by_class
        losses += row_losses @ weight_by_class
        missed += weight_by_class.sum(axis=0) - to_true_class
        claimed -= to_true_class
    return np.maximum(sums, 0.0)


def _power_penalty(log_power: Array) -> Array:
    """Return minus the log prior density of the log of the power, up to a constant."""
    return (log_power / np.where(log_power < 0, *_POWER_SDS)) ** 2 / 2


def best_tuning(card: Scorecard, candidates: Candidates) -> Tuning:
    """Return the candidate of least loss, with a power and offsets from the scorecard alone.

    The offsets are one step of iterative scaling, which evens the probability that a class's rows
    give away with what it takes from others. Each candidate is credited with that step's gain.
    """
    damping = 1 - 1 / len(card.weights)  # since every class's offset moves at once
    missed, claimed = card.missed + _OFFSET_SD**-2, card.claimed + _OFFSET_SD**-2
    offsets = damping * np.log(missed / claimed)
    gains = 2 * damping * ((np.sqrt(missed) - np.sqrt(claimed)) ** 2).sum(axis=-1)
    totals = card.losses.sum(axis=-1) - gains + _power_penalty(_LOG_POWERS)
    least, positions = _minima_between_points(totals)
    least += _TIE * np.indices(least.shape).sum(axis=0)
    best = np.unravel_index(least.argmin(), least.shape)
    grid = np.arange(len(_LOG_POWERS))
    return Tuning(
        candidates.poolings[best[0]],
        candidates.shrinkages[best[2]],
        math.exp(np.interp(positions[best], grid, _LOG_POWERS)),
        np.array([np.interp(positions[best], grid, of_class) for of_class in offsets[best].T]),
        candidates.tail_dofs[best[1]],
        card,
    )


def _minima_between_points(values: Array) -> tuple[Array, Array]:
    """Return the minimum along the last axis, and its position there, which may be fractional.

    Both come from the parabola through the least value and its neighbours.
    """
    middle = np.clip(values.argmin(axis=-1), 1, values.shape[-1] - 2)[..., None]
    left, centre, right = (np.take_along_axis(values, middle + i, -1)[..., 0] for i in (-1, 0, 1))
    slope = (right - left) / 2
    curvature = np.maximum(right + left - 2 * centre, 1e-12)
    steps = np.clip(-slope / curvature, -1.0, 1.0)
    minima = np.minimum(centre + steps * (slope + steps * curvature / 2), values.min(axis=-1))
    return minima, middle[..., 0] + steps


def calibrated(
    tuning: Tuning, logs: Matrix, rows: ClassRows, shares: Vector, seen: Vector | None = None
) -> Tuning:
    """Refit the power and the offsets to left-out log densities `logs`, of shape (rows, classes).

    This is Platt's scaling for several classes, whose prior probabilities are `shares`. A row that
    has only the share `seen` of the columns gets that share of the offsets.
    """
    seen = np.ones(len(rows)) if seen is None else seen
    total = min(rows.effective_weight, _MOST_WEIGHT)
    rows = replace(rows, weight=rows.weight * (total / rows.weight.sum()))
    objective = partial(_calibration_objective, logs, rows, np.log(shares), seen)
    start = np.append(math.log(tuning.power), tuning.offsets)
    point, hessian = _minimise(partial(objective, _OFFSET_SD), start)
    if (sd := _narrower_offset_sd(point[1:], hessian)) is not None:
        point, _ = _minimise(partial(objective, sd), point)
    return replace(tuning, power=math.exp(point[0]), offsets=point[1:])


def _minimise(
    objective: Callable[[Vector], tuple[float, Vector, Matrix]], point: Vector
) -> tuple[Vector, Matrix]:
    """Return the minimum and the Hessian there, by Newton steps that are halved until they help.

    `objective` gives the value, the gradient and the Hessian. No step moves a coordinate by over 1.
    """
    value, gradient, hessian = objective(point)
    for _ in range(100):
        step = -np.linalg.solve(hessian, gradient)
        step /= max(np.abs(step).max(), 1.0)
        highest_allowed = value * (1 + 1e-13)
        value, gradient, hessian = objective(point + step)
        while value > highest_allowed:
            step /= 2
            value, gradient, hessian = objective(point + step)
        point = point + step
        if np.abs(step).max() < 1e-8:
            break
    return point, hessian


def _narrower_offset_sd(offsets: Vector, hessian: Matrix) -> float | None:
    """Return the offsets' prior sd of most evidence, if that is decisively better than the usual.

    Many classes that are truly Gaussian need no offsets, and would otherwise get their noise.
    Along each axis of the offsets' Gaussian posterior, the likelihood has an information J and a
    score h at zero. The log evidence for the sd s is Σ [h² / (J + 1/s²) - log(1 + J s²)] / 2.
    """
    variances, axes = np.linalg.eigh(np.linalg.inv(hessian)[1:, 1:])
    information = np.maximum(1 / variances - _OFFSET_SD**-2, 0.0)
    scores = offsets @ axes / variances
    sds = _OFFSET_SD * np.geomspace(0.01, 1.0, 40)[:, None]
    by_axis = scores**2 / (information + sds**-2.0) - np.log1p(information * sds**2)
    log_evidence = by_axis.sum(axis=1) / 2
    if log_evidence.max() > log_evidence[-1] + DECISIVE:
        return float(sds[log_evidence.argmax(), 0])
    return None


def _calibration_objective(
    logs: Matrix, rows: ClassRows, log_shares: Vector, seen: Vector, offset_sd: float, point: Vector
) -> tuple[float, Vector, Matrix]:
    """Return the penalised log loss, its gradient and its Hessian, at [log power, offsets].

    The Hessian's one term that can be negative is bounded, to keep the whole positive definite.
    """
    weight = rows.weight
    true_class = np.arange(len(rows)), rows.y
    tempered = math.exp(point[0]) * logs
    log_p = log_softmax(tempered + log_shares + np.outer(seen, point[1:]))
    p = np.exp(log_p)
    precisions = np.full(len(point), offset_sd**-2)
    precisions[0] = (_POWER_SDS[1] if point[0] >= 0 else _POWER_SDS[0]) ** -2
    value = precisions @ point**2 / 2 - weight @ log_p[true_class]

    centred = tempered - (p * tempered).sum(axis=1, keepdims=True)  # d log p / d log power
    power_gradient = -weight @ centred[true_class]
    errors = p.copy()
    errors[true_class] -= 1
    gradient = np.append(power_gradient, (weight * seen) @ errors) + precisions * point

    hessian = np.diag(precisions)
    power_information = weight @ (p * centred**2).sum(axis=1)
    hessian[0, 0] += power_information + max(power_gradient, -precisions[0] / 2)
    hessian[0, 1:] = hessian[1:, 0] = (weight * seen) @ (p * centred)
    offset_weights = weight * seen**2
    hessian[1:, 1:] += np.diag(offset_weights @ p) - (p.T * offset_weights) @ p
    return float(value), gradient, hessian
