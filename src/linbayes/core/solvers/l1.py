"""A smooth convex loss plus an L1 penalty: Newton steps on a working set of coordinates.

Each step solves its quadratic model exactly by an active-set method. Unlike coordinate descent,
that doesn't slow down when columns are correlated or in mixed units, and zeros are exact.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from linbayes.core.linalg.arrays import EPS, Indices, Matrix, Vector, or_one
from linbayes.core.linalg.factor import damped_cholesky, solve_gram
from linbayes.core.summaries.moments import MAX_COLUMNS
from linbayes.errors import InputError


class SmoothLoss(Protocol):
    def value_and_gradient(self, point: Vector) -> tuple[float, Vector]: ...

    def hessian_on(self, point: Vector, coordinates: Indices) -> Matrix: ...


@dataclass(frozen=True)
class SparseOptimum:
    point: Vector
    converged: bool
    objectives: list[float]
    violations: list[float]  # of the optimality conditions, without units


def minimise_l1(
    loss: SmoothLoss,
    penalty: Vector,
    start: Vector,
    gradient_scale: Vector,
    *,
    tol: float = 1e-11,
    max_iter: int = 200,
) -> SparseOptimum:
    """Minimise loss + Σ penalty |point|. `gradient_scale` is the natural size of each slope."""
    scale = or_one(gradient_scale)
    point, same_support = start, False
    value, gradient = loss.value_and_gradient(point)
    objective = value + penalty @ np.abs(point)
    objectives: list[float] = []
    violations: list[float] = []
    while True:
        violation = _violations(point, gradient, penalty) / scale
        worst = float(violation.max(initial=0.0))
        objectives.append(float(objective))
        violations.append(worst)
        at_rounding = same_support and violations[-2] / 2 < worst < 1e-8
        if worst <= tol or at_rounding or len(objectives) > max_iter:
            return SparseOptimum(point, worst <= tol or at_rounding, objectives, violations)
        working = _working_set(point, penalty, violation)
        step = np.zeros_like(point)
        step[working] = (
            _solve_quadratic(
                loss.hessian_on(point, working), gradient[working], point[working], penalty[working]
            )
            - point[working]
        )
        promised = gradient @ step + penalty @ (np.abs(point + step) - np.abs(point))
        for length in 0.5 ** np.arange(40):
            trial = point + length * step
            value, trial_gradient = loss.value_and_gradient(trial)
            reached = value + penalty @ np.abs(trial)
            if reached <= objective + 1e-4 * length * promised + 100 * EPS * abs(objectives[0]):
                break
        same_support = np.array_equal(trial != 0, point != 0)
        point, gradient, objective = trial, trial_gradient, reached


def _violations(point: Vector, gradient: Vector, penalty: Vector) -> Vector:
    at_zero = np.maximum(np.abs(gradient) - penalty, 0.0)
    return np.where(point == 0, at_zero, np.abs(gradient + penalty * np.sign(point)))


def _working_set(point: Vector, penalty: Vector, violation: Vector) -> Indices:
    active = (point != 0) | (penalty == 0)
    n_active = int(active.sum())
    if n_active > MAX_COLUMNS:
        raise InputError(
            f"More than {MAX_COLUMNS:,} coefficients would be non-zero, which is the limit for "
            "an L1 penalty. Make the penalty stronger, or use L2."
        )
    waiting = np.flatnonzero(~active & (violation > 0))
    room = max(100, n_active // 2)
    if len(waiting) > room:
        waiting = waiting[np.argpartition(-violation[waiting], room)[:room]]
    active[waiting] = True
    return np.flatnonzero(active)


def _solve_quadratic(hessian: Matrix, gradient: Vector, start: Vector, penalty: Vector) -> Vector:
    """Minimise gradient·d + d·hessian·d / 2 + Σ penalty |start + d|, and return start + d."""
    point, slope = start.copy(), gradient.copy()
    scale = or_one(np.sqrt(hessian.diagonal()))
    signs = np.sign(point)
    may_admit, batch = True, len(point)
    for iteration in range(100 + 20 * len(point)):
        if may_admit:
            excess = np.where(signs == 0, np.abs(slope) - penalty * (1 + 1e-12), 0.0) / scale
            entering = np.flatnonzero((excess > 0) & (penalty > 0))
            if iteration and not len(entering):
                break
            entering = entering[np.argsort(-excess[entering])[:batch]]
            signs[entering] = -np.sign(slope[entering])
        free = np.flatnonzero((signs != 0) | (penalty == 0))
        curvature = hessian.take(free, axis=0).take(free, axis=1)
        free_gradient = slope[free] + penalty[free] * signs[free]
        newton = -solve_gram(damped_cholesky(curvature), free_gradient)
        bound = np.where(penalty[free] > 0, signs[free], 0.0)
        backwards = (point[free] == 0) & (bound * newton < 0)
        if backwards.any():
            signs[free[backwards]] = 0.0
            may_admit, batch = False, max(1, min(batch, int((point[free] == 0).sum())) * 3 // 4)
            continue
        moved, may_admit = _advance(point[free], newton, bound, free_gradient, curvature)
        if may_admit and iteration and np.array_equal(moved, point[free]):
            break
        change = np.zeros_like(point)
        change[free] = moved - point[free]
        slope += hessian @ change
        point[free] = moved
        signs = np.sign(point)
    return point


def _advance(
    point: Vector, newton: Vector, bound: Vector, free_gradient: Vector, curvature: Matrix
) -> tuple[Vector, bool]:
    """Go along the step without changing any sign. Also say whether it was taken whole."""
    crossing = bound * (point + newton) < 0
    if not crossing.any():
        return point + newton, True
    reach = np.full(len(point), np.inf)
    reach[crossing] = -point[crossing] / newton[crossing]
    # Stopping at the first zero always helps; stopping later zeroes many at once, if it helps.
    stops = np.sort(reach[crossing])
    lengths = np.append(stops[np.unique(np.geomspace(1, len(stops), 6).astype(int)) - 1], 1.0)
    steps = np.where(reach <= lengths[:, None], -point, lengths[:, None] * newton)
    gains = steps @ free_gradient + 0.5 * ((steps @ curvature) * steps).sum(axis=1)
    return point + steps[np.argmin(gains)], False
