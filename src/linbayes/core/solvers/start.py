"""Fast starts: Newton on a sample or with a rough Hessian, then quasi-Newton on the whole."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.history import History
from linbayes.core.linalg.arrays import Vector
from linbayes.core.linalg.factor import solve_gram
from linbayes.core.solvers.newton import Optimum, descend, newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Block, Source, weighted_sum

_ROWS_PER_COLUMN = 300
_MOST_PASSES = 20
_HANDOVER, _SQUARED = 1000, 100  # of the tolerance: where quasi-Newton stops, and then Newton


@dataclass(frozen=True)
class Tally:
    """The rows and the weight in each class. A regression has one class."""

    rows: Vector
    weights: Vector

    @staticmethod
    def of(source: Source) -> Tally:
        size = len(source.layout.outcomes)

        def count(block: Block) -> tuple[Vector, Vector]:
            rows = np.bincount(block.y, minlength=size).astype(np.float64)
            if block.weight is None:
                return rows, rows
            return rows, np.bincount(block.y, block.weight, minlength=size).astype(np.float64)

        return Tally(*source.total(count))


def draw_sample(source: Source, tally: Tally) -> Source | None:
    """An equal number of rows from each class, weighted to stand for all. None on small data."""
    n_classes, size = len(tally.rows), source.layout.n_slopes + 1
    wanted = max(_ROWS_PER_COLUMN * size * (n_classes + 2) / 4, 2000)
    if tally.rows.sum() < 4 * wanted or source.sparse:
        return None
    rates = np.minimum(wanted / n_classes / np.maximum(tally.rows, 1), 1.0)
    return source.map(partial(_sample_block, rates)).kept()


def _sample_block(rates: Vector, block: Block) -> Block | None:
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
    tally: Tally,
    history: History,
    tol: float,
    max_steps: int,
) -> tuple[Vector, float]:
    """A point near the optimum, and the decrement at which Newton's method may then stop."""
    # About one row's worth of ridge keeps a sample that is separated, or lacks a level, finite.
    steadied = objective.precision + squares / tally.rows.sum()
    on_sample = replace(objective, source=sample, precision=steadied)
    rough = newton(on_sample, start, History(), 3e-2, 20)
    point = _quasi_newton(objective, rough, history, _HANDOVER * tol, max_steps)
    # Fast progress shows that the objective is all but quadratic in every direction. One exact
    # Newton step then squares the decrement, and the Hessian before it is as good as after.
    gains = np.diff(np.log(np.maximum(history.decrement, 1e-300)))
    return point, _SQUARED * tol if (gains < -2).all() else tol


def rough_start(
    objective: Objective, start: Vector, history: History, tol: float, max_steps: int
) -> Vector:
    """For many classes, whose Hessian costs many gradients: steer by its rough one."""
    likelihood = replace(
        objective.likelihood, family=cast(Softmax, objective.likelihood.family).rough()
    )
    rough = newton(replace(objective, likelihood=likelihood), start, History(), 0.05, 4)
    return _quasi_newton(objective, rough, history, tol / 2, max_steps)


def _quasi_newton(
    objective: Objective, rough: Optimum, history: History, tol: float, max_steps: int
) -> Vector:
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
    if not source.layout.offset:
        return 0.0
    total, weight = source.total(_offset_sums)
    return float(total / weight)


def _offset_sums(block: Block) -> tuple[float, float]:
    return weighted_sum(block.plus_offset(np.zeros(len(block))), block.weight), block.total_weight
