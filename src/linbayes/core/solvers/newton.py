"""Newton's method, limited-memory BFGS and gradient descent, for a convex objective.

All stop on the relative Newton decrement, √(gᵀH⁻¹g / objective), which has no units. Those that
lack the Hessian H use their own approximation of it. Each adds its iterations to a `History`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.fits.history import History
from linbayes.core.linalg.factor import damped_cholesky, solve_gram
from linbayes.core.solvers.objective import Evaluation, Objective
from linbayes.parallel.threads import serial_blas

_ROUNDING = 1e-13  # the relative error of an objective that is summed over many rows
_STALLED = 1e-7  # a decrement below this that has stopped falling is put down to rounding
# The customary constants of the two Wolfe conditions.
_ARMIJO = 1e-4
_CURVATURE = 0.9


class Smooth(Protocol):
    """A positive convex function with two derivatives, such as an `Objective`."""

    def at(self, point: Vector, *, hessian: bool = False) -> Evaluation: ...


@dataclass(frozen=True)
class Optimum:
    """Where a minimisation ended."""

    point: Vector
    evaluation: Evaluation  # the objective at the point, or one negligible step before it
    factor: Matrix | None  # the Hessian's upper Cholesky factor, if the method computed one
    converged: bool


def newton(
    objective: Smooth, start: Vector, history: History, tol: float, max_steps: int
) -> Optimum:
    """Minimise by Newton's method with backtracking. With no steps, it only judges `start`."""
    here = objective.at(start, hessian=True)
    last_decrement = math.inf
    while True:
        assert here.hessian is not None
        factor = damped_cholesky(here.hessian)
        step = -solve_gram(factor, here.gradient)
        decrement = history.record(here.value, float(here.gradient @ step))
        if decrement <= tol or 0.95 * last_decrement < decrement < _STALLED:
            return Optimum(here.point + step, here, factor, True)
        there = _line_search(objective, here, step, hessian=True) if max_steps > 0 else None
        if there is None:
            return Optimum(here.point, here, factor, False)
        here = there
        last_decrement = decrement
        max_steps -= 1


def _line_search(
    objective: Smooth, here: Evaluation, step: Vector, *, hessian: bool = False
) -> Evaluation | None:
    """Shorten a step until it meets Armijo's condition, and evaluate there. None means failure.

    Where rounding hides the change in the objective, the slope at the step's end decides instead.
    """
    slope = float(here.gradient @ step)
    length = 1.0
    for attempt in range(60):
        # The whole step usually succeeds, so only its pass also sums the Hessian.
        there = objective.at(here.point + length * step, hessian=hessian and attempt == 0)
        rise = there.value - here.value
        if abs(rise) <= _ROUNDING * here.value:
            helps = float(there.gradient @ step) <= -_CURVATURE * slope
        else:
            helps = rise <= _ARMIJO * length * slope
        if helps:
            return objective.at(there.point, hessian=True) if hessian and attempt > 0 else there
        # Go to the minimum of the parabola that has these two values and the first slope.
        vertex = -slope * length / (2 * (rise - slope * length)) if rise > 0 else 0.5
        length *= min(max(vertex, 0.1), 0.5)
    return None


class _Secant(NamedTuple):
    """What one step of BFGS showed of the Hessian."""

    move: Vector
    gradient_change: Vector
    curvature: float  # their inner product


def _bfgs_step(
    gradient: Vector,
    secants: Sequence[_Secant],
    precondition: Callable[[Vector], Vector],
    scale: float,
) -> Vector:
    """Return -H⁻¹ gradient by the two-loop recursion of limited-memory BFGS.

    H⁻¹ starts as scale × precondition, and is updated by each secant from the oldest on.
    """
    step = -gradient
    coefficients = []
    for move, gradient_change, curvature in reversed(secants):
        coefficients.append(move @ step / curvature)
        step -= coefficients[-1] * gradient_change
    step = scale * precondition(step)
    for move, gradient_change, curvature in secants:
        step += (coefficients.pop() - gradient_change @ step / curvature) * move
    return step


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
    """Minimise by BFGS that remembers `memory` steps. With none, it is gradient descent.

    `precondition` multiplies by an approximate inverse of the Hessian. Set `rescale` if that has
    the right shape but not the right size, which each step will then estimate.
    """
    here = objective.at(start)
    scale = 1.0
    secants: deque[_Secant] = deque(maxlen=memory)
    while True:
        step = _bfgs_step(here.gradient, secants, precondition, scale)
        if history.record(here.value, float(here.gradient @ step)) <= tol:
            return Optimum(here.point + step, here, None, True)
        there = _line_search(objective, here, step) if max_steps > 0 else None
        if there is None:
            return Optimum(here.point, here, None, False)
        move, change = there.point - here.point, there.gradient - here.gradient
        curvature = float(move @ change)
        if curvature > 1e-150:
            secants.append(_Secant(move, change, curvature))
            if rescale:
                scale = curvature / max(float(change @ precondition(change)), 1e-300)
        here = there
        max_steps -= 1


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
    """Run `descend` with a diagonal preconditioner, so that no matrix is needed.

    `squares` is the weighted sum of squares of the column behind each coordinate. A logistic row's
    curvature p (1 - p) is at most 1/4, and under another link it is about `bending` times that.
    """
    curvature = objective.likelihood.family.link.bending / 4
    diagonal = np.maximum(curvature * squares + objective.precision, np.finfo(float).tiny)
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
