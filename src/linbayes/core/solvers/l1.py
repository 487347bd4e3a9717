"""The minimum of a smooth convex loss plus an L1 penalty, by the proximal Newton method.

Each step minimises a quadratic model of the loss, plus the penalty itself, over a working set of
coordinates. An active-set method does that exactly. Unlike coordinate descent, it doesn't slow
down when columns are correlated or in mixed units, and its zeros are exact.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from linbayes.common.arrays import EPS, Indices, Matrix, Vector, or_one
from linbayes.core.linalg.factor import damped_cholesky, solve_gram
from linbayes.core.summaries.moments import MAX_COLUMNS
from linbayes.errors import InputError

_ARMIJO = 1e-4  # the share of its promised fall that a step must achieve; the customary value
_STALLED = 1e-8  # a violation below this that has stopped halving is put down to rounding


class SmoothLoss(Protocol):
    """A convex function with two derivatives."""

    def value_and_gradient(self, point: Vector) -> tuple[float, Vector]: ...

    def hessian_on(self, point: Vector, coordinates: Indices) -> Matrix:
        """Return the rows and columns of the Hessian that belong to these coordinates."""


@dataclass(frozen=True)
class SparseOptimum:
    """Where `minimise_l1` ended, and its progress at each iteration."""

    point: Vector
    converged: bool
    objectives: list[float]
    violations: list[float]  # the worst one of the optimality conditions, without units


def minimise_l1(
    loss: SmoothLoss,
    penalty: Vector,
    start: Vector,
    gradient_scale: Vector,
    *,
    tol: float = 1e-11,
    max_iter: int = 200,
) -> SparseOptimum:
    """Minimise loss(point) + Σ penalty |point|.

    It stops when no optimality condition is violated by more than tol × `gradient_scale`, which
    is the natural size of each entry of the gradient.
    """
    scale = or_one(gradient_scale)
    point = start
    value, gradient = loss.value_and_gradient(point)
    objective = value + penalty @ np.abs(point)
    rounding = 100 * EPS * abs(float(objective))
    has_same_zeros = False
    objectives: list[float] = []
    violations: list[float] = []
    while True:
        violation = _violations(point, gradient, penalty) / scale
        worst = float(violation.max(initial=0.0))
        objectives.append(float(objective))
        violations.append(worst)
        has_stalled = has_same_zeros and violations[-2] / 2 < worst < _STALLED
        converged = worst <= tol or has_stalled
        if converged or len(objectives) > max_iter:
            return SparseOptimum(point, converged, objectives, violations)

        working = _working_set(point, penalty, violation)
        hessian = loss.hessian_on(point, working)
        target = _solve_quadratic(hessian, gradient[working], point[working], penalty[working])
        step = np.zeros_like(point)
        step[working] = target - point[working]

        # The step is halved until it meets Armijo's condition.
        promised = gradient @ step + penalty @ (np.abs(point + step) - np.abs(point))
        for length in 0.5 ** np.arange(40):
            trial = point + length * step
            value, trial_gradient = loss.value_and_gradient(trial)
            trial_objective = value + penalty @ np.abs(trial)
            if trial_objective <= objective + _ARMIJO * length * promised + rounding:
                break
        has_same_zeros = np.array_equal(trial != 0, point != 0)
        point, gradient, objective = trial, trial_gradient, trial_objective


def _violations(point: Vector, gradient: Vector, penalty: Vector) -> Vector:
    """Return how far each coordinate is from its optimality (KKT) condition.

    That is |gradient| ≤ penalty at a zero, and gradient = -penalty × sign(point) elsewhere.
    """
    at_zero = np.maximum(np.abs(gradient) - penalty, 0.0)
    return np.where(point == 0, at_zero, np.abs(gradient + penalty * np.sign(point)))


def _working_set(point: Vector, penalty: Vector, violation: Vector) -> Indices:
    """Choose the coordinates that may move: the active ones, and the worst of the other zeros."""
    is_working = (point != 0) | (penalty == 0)
    n_active = int(is_working.sum())
    if n_active > MAX_COLUMNS:
        raise InputError(
            f"More than {MAX_COLUMNS:,} coefficients would be non-zero, which is the limit for "
            "an L1 penalty. Make the penalty stronger, or use L2."
        )
    violators = np.flatnonzero(~is_working & (violation > 0))
    room = max(100, n_active // 2)
    if len(violators) > room:
        violators = violators[np.argpartition(-violation[violators], room)[:room]]
    is_working[violators] = True
    return np.flatnonzero(is_working)


def _solve_quadratic(hessian: Matrix, gradient: Vector, start: Vector, penalty: Vector) -> Vector:
    """Minimise gradientᵀd + dᵀ hessian d / 2 + Σ penalty |start + d|, and return start + d.

    With every sign fixed the penalty is linear, so one Newton step finds the minimum. A coordinate
    that reaches zero on the way leaves the active set. After a whole step, the zeros that violate
    their conditions enter it, with the sign that leads downhill.
    """
    point = start.copy()
    model_gradient = gradient.copy()  # of the quadratic, at `point`
    scale = or_one(np.sqrt(hessian.diagonal()))
    signs = np.sign(point)
    may_admit = True
    most_admitted = len(point)
    for iteration in range(100 + 20 * len(point)):
        if may_admit:
            excess = np.abs(model_gradient) - penalty * (1 + 1e-12)
            excess = np.where(signs == 0, excess, 0.0) / scale
            entering = np.flatnonzero((excess > 0) & (penalty > 0))
            if iteration and not len(entering):
                break
            entering = entering[np.argsort(-excess[entering])[:most_admitted]]
            signs[entering] = -np.sign(model_gradient[entering])
        active = np.flatnonzero((signs != 0) | (penalty == 0))
        active_hessian = hessian.take(active, axis=0).take(active, axis=1)
        active_gradient = model_gradient[active] + penalty[active] * signs[active]
        step = -solve_gram(damped_cholesky(active_hessian), active_gradient)
        required_signs = np.where(penalty[active] > 0, signs[active], 0.0)
        is_new = point[active] == 0
        goes_backwards = is_new & (required_signs * step < 0)
        if goes_backwards.any():  # too many entered together, so drop these and admit fewer
            signs[active[goes_backwards]] = 0.0
            may_admit = False
            most_admitted = max(1, min(most_admitted, int(is_new.sum())) * 3 // 4)
            continue
        moved, may_admit = _advance(
            point[active], step, required_signs, active_gradient, active_hessian
        )
        if may_admit and iteration and np.array_equal(moved, point[active]):
            break
        change = np.zeros_like(point)
        change[active] = moved - point[active]
        model_gradient += hessian @ change
        point[active] = moved
        signs = np.sign(point)
    return point


def _advance(
    point: Vector, step: Vector, required_signs: Vector, gradient: Vector, hessian: Matrix
) -> tuple[Vector, bool]:
    """Move along a step, holding at zero any coordinate that would take the wrong sign.

    Return the new point, and whether the whole step was taken. A required sign of 0 allows either.
    """
    crosses = required_signs * (point + step) < 0
    if not crosses.any():
        return point + step, True
    length_to_zero = np.full(len(point), np.inf)
    length_to_zero[crosses] = -point[crosses] / step[crosses]
    # Stopping at the first zero always helps. Stopping later zeroes many at once, and may help
    # more, so the quadratic is compared at a few lengths.
    stops = np.sort(length_to_zero[crosses])
    lengths = np.append(stops[np.unique(np.geomspace(1, len(stops), 6).astype(int)) - 1], 1.0)
    moves = np.where(length_to_zero <= lengths[:, None], -point, lengths[:, None] * step)
    changes = moves @ gradient + 0.5 * ((moves @ hessian) * moves).sum(axis=1)
    return point + moves[np.argmin(changes)], False
