"""Cheap starting points for Newton's method, where a Hessian costs many times a gradient.

A rough Hessian comes from a sample of the rows, or from treating the classes one by one. It then
preconditions BFGS on the true objective, which needs only gradients.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.history import History
from linbayes.core.linalg.factor import solve_gram
from linbayes.core.solvers.newton import Optimum, descend, newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Block, Source, weighted_sum

_ROWS_PER_COLUMN = 300  # in the sample for two classes; more classes get more
_MOST_PASSES = 20  # of BFGS over all the rows
# Multiples of the tolerance.
_HANDOVER = 1000  # where BFGS hands over to Newton's method
_RELAXED = 100  # where Newton's method may then stop, if BFGS converged fast


@dataclass(frozen=True)
class ClassTally:
    """The number of rows and the total weight in each class. A regression has one class."""

    rows: Vector
    weights: Vector

    @staticmethod
    def of(source: Source) -> ClassTally:
        """Count the rows of a classifier, in one pass."""
        n_classes = len(source.layout.outcomes)

        def count(block: Block) -> tuple[Vector, Vector]:
            rows = np.bincount(block.y, minlength=n_classes).astype(np.float64)
            if block.weight is None:
                return rows, rows
            return rows, np.bincount(block.y, block.weight, minlength=n_classes).astype(np.float64)

        rows, weights = source.total(count)
        return ClassTally(rows, weights)


def draw_sample(source: Source, tally: ClassTally) -> Source | None:
    """Sample about equally many rows from each class, weighted so that they stand for all.

    Return None if the rows are sparse, or if the sample would be over a quarter of them.
    """
    n_classes = len(tally.rows)
    n_coefficients = source.layout.n_slopes + 1
    wanted = max(_ROWS_PER_COLUMN * n_coefficients * (n_classes + 2) / 4, 2000)
    if tally.rows.sum() < 4 * wanted or source.sparse:
        return None
    rates = np.minimum(wanted / n_classes / np.maximum(tally.rows, 1), 1.0)
    return source.map(partial(_sample_block, rates)).kept()


def _sample_block(rates: Vector, block: Block) -> Block | None:
    """Keep each row with the chance that its class has, and divide its weight by that chance."""
    chance = rates[block.y] if len(rates) > 1 else np.full(len(block), rates[0])
    chosen = np.flatnonzero(np.random.default_rng(len(block)).random(len(block)) < chance)
    if not len(chosen):
        return None
    sample = block.take(chosen)
    if not np.isfinite(x := sample.read()).all():
        return sample  # keeps its row numbers for the error that follows
    weight = (1.0 if sample.weight is None else sample.weight) / chance[chosen]
    return Block(x, sample.y, weight, offset=sample.offset)


def sampled_start(
    objective: Objective,
    start: Vector,
    sample: Source,
    squares: Vector,
    tally: ClassTally,
    history: History,
    tol: float,
    max_steps: int,
) -> tuple[Vector, float]:
    """Return a point near the optimum, and the decrement at which Newton's method may then stop.

    `squares` is the weighted sum of squares of the column behind each coordinate.
    """
    # About one row's worth of ridge keeps a sample that is separated, or lacks a level, finite.
    precision = objective.precision + squares / tally.rows.sum()
    on_sample = replace(objective, source=sample, precision=precision)
    rough = newton(on_sample, start, History(), 3e-2, 20)
    point = _quasi_newton(objective, rough, history, _HANDOVER * tol, max_steps)
    # Fast progress shows that the objective is all but quadratic in every direction. One exact
    # Newton step then squares the decrement, and the Hessian before it is as good as after.
    log_ratios = np.diff(np.log(np.maximum(history.decrement, 1e-300)))
    return point, _RELAXED * tol if (log_ratios < -2).all() else tol


def rough_start(
    objective: Objective, start: Vector, history: History, tol: float, max_steps: int
) -> Vector:
    """Return a point near the optimum for many classes, steering by a Hessian for each class."""
    class_by_class = cast(Softmax, objective.likelihood.family).rough()
    likelihood = replace(objective.likelihood, family=class_by_class)
    rough = newton(replace(objective, likelihood=likelihood), start, History(), 0.05, 4)
    return _quasi_newton(objective, rough, history, tol / 2, max_steps)


def _quasi_newton(
    objective: Objective, rough: Optimum, history: History, tol: float, max_steps: int
) -> Vector:
    """Run BFGS from a rough optimum, with the Hessian there as its preconditioner."""
    assert rough.factor is not None
    return descend(
        objective,
        rough.point,
        history,
        tol,
        min(max_steps, _MOST_PASSES),
        precondition=partial(solve_gram, rough.factor),
        memory=_MOST_PASSES,
        rescale=False,
    ).point


def mean_offset(source: Source) -> float:
    """Return the weighted mean of the model's offset, or 0 if it has none."""
    if not source.layout.offset:
        return 0.0
    total, weight = source.total(_offset_sums)
    return float(total / weight)


def _offset_sums(block: Block) -> tuple[float, float]:
    return weighted_sum(block.plus_offset(np.zeros(len(block))), block.weight), block.total_weight
