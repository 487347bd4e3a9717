"""Newton, quasi-Newton and gradient descent. All stop on the unit-free Newton decrement."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from linbayes.core.fits.history import History
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.linalg.factor import damped_cholesky, solve_gram
from linbayes.core.solvers.objective import Evaluation, Objective
from linbayes.engine.threads import serial_blas

_ROUNDING = 1e-13  # of an objective, summed over many rows


@dataclass(frozen=True)
class Optimum:
    point: Vector
    found: Evaluation  # at the point, or one negligible step before it
    factor: Matrix | None  # of the Hessian
    converged: bool


def newton(
    objective: Objective, start: Vector, history: History, tol: float, max_steps: int
) -> Optimum:
    """Newton's method with backtracking. With no steps allowed, it only judges `start`."""
    here, last = objective.at(start, hessian=True), math.inf
    while True:
        assert here.hessian is not None
        factor = damped_cholesky(here.hessian)
        step = -solve_gram(factor, here.gradient)
        decrement = history.record(here.value, float(here.gradient @ step))
        if decrement <= tol or 0.95 * last < decrement < 1e-7:
            return Optimum(here.point + step, here, factor, True)
        there = _search(objective, here, step, hessian=True) if max_steps > 0 else None
        if there is None:
            return Optimum(here.point, here, factor, False)
        here, last, max_steps = there, decrement, max_steps - 1


def _search(
    objective: Objective, here: Evaluation, step: Vector, *, hessian: bool = False
) -> Evaluation | None:
    """Shorten the step until it helps. Where rounding hides the gain, the slope decides."""
    slope, length = float(here.gradient @ step), 1.0
    for attempt in range(60):
        there = objective.at(here.point + length * step, hessian=hessian and not attempt)
        rise = there.value - here.value
        if abs(rise) <= _ROUNDING * here.value:
            helps = float(there.gradient @ step) <= -0.9 * slope
        else:
            helps = rise <= 1e-4 * length * slope
        if helps:
            return objective.at(there.point, hessian=True) if hessian and attempt else there
        vertex = -slope * length / (2 * (rise - slope * length)) if rise > 0 else 0.5
        length *= min(max(vertex, 0.1), 0.5)
    return None


def descend(
    objective: Objective,
    start: Vector,
    history: History,
    tol: float,
    max_steps: int,
    *,
    precondition: Callable[[Vector], Vector],
    memory: int,
    rescale: bool,
) -> Optimum:
    """Limited-memory BFGS around a preconditioner. With no memory, it is gradient descent.

    `rescale` is for a preconditioner that has the Hessian's shape but not its size.
    """
    here, scale = objective.at(start), 1.0
    pairs: deque[tuple[Vector, Vector, float]] = deque(maxlen=memory)
    while True:
        step, lengths = -here.gradient, []
        for move, change, curvature in reversed(pairs):
            lengths.append(move @ step / curvature)
            step -= lengths[-1] * change
        step = scale * precondition(step)
        for move, change, curvature in pairs:
            step += (lengths.pop() - change @ step / curvature) * move
        if history.record(here.value, float(here.gradient @ step)) <= tol:
            return Optimum(here.point + step, here, None, True)
        there = _search(objective, here, step) if max_steps > 0 else None
        if there is None:
            return Optimum(here.point, here, None, False)
        move, change = there.point - here.point, there.gradient - here.gradient
        curvature = float(move @ change)
        if curvature > 1e-150:
            pairs.append((move, change, curvature))
            if rescale:
                scale = curvature / max(float(change @ precondition(change)), 1e-300)
        here, max_steps = there, max_steps - 1


def scaled_descent(
    objective: Objective,
    start: Vector,
    history: History,
    tol: float,
    max_steps: int,
    *,
    squares: Vector,
    memory: int,
) -> Optimum:
    """`descend` in standardised columns, whose sums of squares are given. It needs no matrix."""
    diagonal = np.maximum(squares / 4 + objective.precision, np.finfo(float).tiny)
    # Idle BLAS threads spin, and would take a core from the sparse products.
    with serial_blas() if objective.source.sparse else nullcontext():
        return descend(
            objective,
            start,
            history,
            tol,
            max_steps,
            precondition=lambda gradient: gradient / diagonal,
            memory=memory,
            rescale=True,
        )
