"""The safe search for a curve's plain coefficients, from a start that may be far off.

It is Levenberg and Marquardt's method with a trust region, as Moré (1978) gives it. Each pass over
the rows yields a triangular factor of [Jacobian, residuals], so the condition number is never
squared. If that search fails or is slow, another solves exactly for the parameters that enter
linearly at every step, which is variable projection.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple, cast

import numpy as np
from scipy.linalg.lapack import dgeqrf, dgesvd

from linbayes.common.arrays import EPS, Mask, Matrix, Vector, column_norms, or_one
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurvePoint
from linbayes.core.methods.curves.rows import CurveRows, Working
from linbayes.core.summaries.blocks import Block

_MOST_STEPS = 600
_QUICK = 15  # steps, within which a search is not tried again in another way
# The squared length of a Gauss-Newton step, in standard errors. Once it is near, the loss is too
# flat to judge a step by, and the next step's length does that.
TIGHT, _NEAR = 1e-15, 1e-5
_LOSS_ROUNDING = 1e-12  # for each observation, in those units, which huge weights make the greater
_SINGULAR = 1e-10  # the least singular value of the Jacobian, with columns of length 1
_LEAST_RADIUS = 1e-9  # of the trust region, in units of the noise
_MOST_REJECTED = 3  # steps from a near point, after which rounding is what stops the search


class Penalty(NamedTuple):
    """A Gaussian prior, as further rows: minus its log is |target - rows @ coefficients|² / 2."""

    rows: Matrix
    target: Vector


class _Sums(NamedTuple):
    """What one pass over the rows finds at a point."""

    loss: float
    factor: Matrix  # upper triangular, of the weighted [Jacobian, working residuals]
    rounding: float  # the sum of squares that the rounding of η may leave in the residuals

    def merge(self, other: _Sums) -> _Sums:
        factor = _triangle(np.vstack([self.factor, other.factor]))
        return _Sums(self.loss + other.loss, factor, self.rounding + other.rounding)


def _triangle(matrix: Matrix) -> Matrix:
    """Return the square R of a QR factorisation. LAPACK's own call has the least overhead."""
    size = matrix.shape[1]
    upper = np.zeros((size, size))
    upper[: len(matrix)] = dgeqrf(matrix)[0][:size]
    upper[_below_diagonal(size)] = 0.0
    return upper


@cache
def _below_diagonal(size: int) -> Mask:
    return np.tri(size, k=-1, dtype=bool)


def _sums(working: Working, curve: Curve, point: CurvePoint, block: Block) -> _Sums:
    rows, size = cast(CurveBlock, block), curve.n_plain
    eta, slopes = curve.function.tangent(rows.theta(point), list(rows.inputs.T))
    with np.errstate(all="ignore"):
        loss, score, information = working.terms(rows, eta)
        roots = np.sqrt(information)
        matrix = np.empty((len(rows), size + 1), order="F")
        matrix[:, :size] = (rows.own_x[:, :size] - point.shift[:size]) * (
            slopes[curve.owners[:size]] * roots
        ).T
        matrix[:, size] = score / np.maximum(roots, 1e-100)
        total = float(loss.sum()) + 0.0 * float((matrix * matrix).sum())
        if not math.isfinite(total):
            return _Sums(math.inf, np.zeros((size + 1, size + 1)), 0.0)
        return _Sums(total, _triangle(matrix), float(information @ eta**2) * (4 * EPS) ** 2)


@dataclass(frozen=True)
class Trial:
    """The least-squares problem whose solution is the Gauss-Newton step from a point."""

    search: Search
    point: CurvePoint
    sums: _Sums

    @cached_property
    def dispersion(self) -> float:
        """The dispersion that the residuals show, unless it is known."""
        rows = self.search.rows
        if rows.known_dispersion is not None:
            return rows.known_dispersion
        residuals = self.sums.factor[:, -1]
        return max(float(residuals @ residuals), self.sums.rounding, 1e-300) / rows.n

    def _misses(self) -> Vector:
        penalty = self.search.penalty
        assert penalty is not None
        return penalty.target - penalty.rows @ self.point.coefficients[: penalty.rows.shape[1]]

    def value(self, dispersion: float) -> float:
        """Return the loss, with the prior's part at this dispersion."""
        if self.search.penalty is None:
            return self.sums.loss
        return self.sums.loss + dispersion * float(self._misses() @ self._misses()) / 2

    @cached_property
    def factor(self) -> Matrix:
        """The factor of [Jacobian, residuals], with the prior's rows."""
        if self.search.penalty is None:
            return self.sums.factor
        of_prior = np.column_stack([self.search.penalty.rows, self._misses()])
        return _triangle(np.vstack([self.sums.factor, math.sqrt(self.dispersion) * of_prior]))

    @cached_property
    def lengths(self) -> Vector:
        """The length of each column of the Jacobian."""
        return column_norms(self.factor[:, :-1])

    @cached_property
    def _singular(self) -> tuple[Matrix, Vector, Matrix]:
        left, values, right, _ = dgesvd(self.factor[:-1, :-1] / or_one(self.lengths))
        return left, values, right

    @cached_property
    def distance(self) -> float:
        """The squared length of the Gauss-Newton step in standard errors, beyond rounding."""
        left, values, _ = self._singular
        along = (self.factor[:-1, -1] @ left)[values > _SINGULAR * values[0]]
        return max(float(along @ along) - self.sums.rounding, 0.0) / self.dispersion

    @cached_property
    def confounded(self) -> Mask:
        """Mark the coefficients that can move together without any change in the curve."""
        _, values, right = self._singular
        return np.asarray((np.abs(right[values <= _SINGULAR * values[0]]) > 1e-3).any(axis=0))

    @property
    def root(self) -> Matrix:
        """A root of the coefficients' covariance, where none is confounded."""
        _, values, right = self._singular
        return right.T / values / self.lengths[:, None] * math.sqrt(self.dispersion)

    def newton_step(self) -> Vector:
        """Return the Gauss-Newton step, which is the shortest one if there are several."""
        left, values, right = self._singular
        kept = values > _SINGULAR * values[0]
        along = (self.factor[:-1, -1] @ left)[kept] / values[kept]
        return along @ right[kept] / or_one(self.lengths)

    def moved(self, step: Vector) -> CurvePoint:
        coefficients = self.point.coefficients.copy()
        coefficients[: len(step)] += step
        return replace(self.point, coefficients=coefficients)


@dataclass(frozen=True)
class Result:
    """Where a search began and ended."""

    first: Trial
    last: Trial
    has_converged: bool
    n_steps: int

    @property
    def is_sound(self) -> bool:
        return self.has_converged and not self.last.confounded.any()


@dataclass(frozen=True)
class Search:
    """The search for the best plain coefficients, with every group and smooth held at 0."""

    rows: CurveRows
    penalty: Penalty | None = None
    tolerance: float = TIGHT
    most_steps: int = _MOST_STEPS

    def trial(self, point: CurvePoint) -> Trial:
        work = partial(_sums, self.rows.working, self.rows.curve, point)
        return Trial(self, point, self.rows.source.fold(work, _Sums.merge))

    def best(self, starts: Sequence[CurvePoint]) -> Result | None:
        """Return the best end of the searches from some points, or None if none is finite."""
        curve = self.rows.curve
        is_linear = np.array([at in curve.function.linear for at in curve.owners[: curve.n_plain]])
        results = []
        for first in (trial for trial in map(self.trial, starts) if trial.sums.loss < math.inf):
            results.append(self._climbed(first, np.zeros(len(is_linear), bool)))
            is_doubtful = not results[-1].is_sound or results[-1].n_steps > _QUICK
            if (
                is_doubtful
                and is_linear.any()
                and not is_linear.all()
                and self.rows.link == "identity"
            ):
                results.append(self._climbed(first, is_linear))
        if not results:
            return None
        best = results[0]
        for other in results[1:]:
            dispersion = best.last.dispersion
            gain = (best.last.value(dispersion) - other.last.value(dispersion)) / dispersion
            if gain > 1e-3 or (gain > -1e-3 and other.is_sound and not best.is_sound):
                best = other
        if best.n_steps == _MOST_STEPS and not best.has_converged:
            # In a long valley, the scales from the start hold the steps back. These are new.
            again = self._climbed(best.last, is_linear & (self.rows.link == "identity"))
            best = replace(again, first=best.first)
        return best

    def _projected(self, trial: Trial, is_linear: Mask) -> Trial:
        """Move the linear coefficients to their best, given the others."""
        if not is_linear.any() or trial.sums.loss == math.inf:
            return trial
        step, lengths = np.zeros(len(is_linear)), or_one(trial.lengths[is_linear])
        columns = trial.factor[:, :-1][:, is_linear] / lengths
        step[is_linear] = np.linalg.lstsq(columns, trial.factor[:, -1], _SINGULAR)[0] / lengths
        return self.trial(trial.moved(step))

    def _climbed(self, first: Trial, is_linear: Mask) -> Result:
        """Search from one point. The linear coefficients are projected out, if any are marked."""
        here = self._projected(first, is_linear)
        here = first if here.sums.loss == math.inf else here
        scale, n_rejected = here.lengths, 0
        radius = 10 * float(np.linalg.norm(here.factor[:, -1]))
        near = max(_NEAR, _LOSS_ROUNDING * self.rows.n)
        for n_steps in range(self.most_steps):
            if here.distance <= self.tolerance or n_rejected >= _MOST_REJECTED:
                return Result(first, here, True, n_steps)
            is_near, dispersion = here.distance < near, here.dispersion
            if radius < _LEAST_RADIUS * math.sqrt(dispersion) and not is_near:
                at_corner = self.rows.curve.function.has_corners and here.distance < 1.0
                return Result(first, here, at_corner, n_steps)
            scale = np.maximum(scale, here.lengths)
            step = here.newton_step() / 2**n_rejected
            if not is_near and np.linalg.norm((scale * step)[~is_linear]) > radius:
                step = _damped_step(here.factor, or_one(scale), is_linear, radius)
            there = self._projected(self.trial(here.moved(step)), is_linear)
            if is_near:
                has_helped = there.sums.loss < math.inf and there.distance < here.distance
                here, n_rejected = (there, 0) if has_helped else (here, n_rejected + 1)
                continue
            change = here.factor[:, :-1] @ step
            promised = float(change @ (here.factor[:, -1] - change / 2))
            share = (here.value(dispersion) - there.value(dispersion)) / max(promised, 1e-300)
            length = float(np.linalg.norm((scale * step)[~is_linear]))
            if share < 0.25:
                radius = length * (0.5 if share > 0 else 0.25)
            elif share > 0.75:
                radius = max(radius, 2 * length)
            here = there if share > 1e-4 else here
        return Result(first, here, here.distance < near, self.most_steps)


def _damped_step(factor: Matrix, scale: Vector, is_free: Mask, radius: float) -> Vector:
    """Return the best step whose scaled length is about `radius`. Free coordinates don't count."""
    order = np.argsort(~is_free, kind="stable")
    upper = _triangle(np.column_stack([(factor[:, :-1] / scale)[:, order], factor[:, -1]]))
    n_free = int(is_free.sum())
    left, values, right = np.linalg.svd(upper[n_free:-1, n_free:-1])
    gradient = values * (upper[n_free:-1, -1] @ left)
    damping = max((_SINGULAR * values[0]) ** 2, 1e-200)
    for _ in range(30):  # Newton's method on 1 / length, which is nearly linear in the damping
        along = gradient / (values**2 + damping)
        if (length := float(np.linalg.norm(along))) <= 1.05 * radius:
            break
        damping += (length / radius - 1) / float(
            (along / length) ** 2 @ (1 / (values**2 + damping))
        )
    damped = along @ right
    rest = upper[:n_free, -1] - upper[:n_free, n_free:-1] @ damped
    free = np.linalg.lstsq(upper[:n_free, :n_free], rest, _SINGULAR)[0] if n_free else rest
    return np.append(free, damped)[np.argsort(order)] / scale
