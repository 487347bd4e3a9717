"""Cross-validation of a logistic model's penalty, along a path with warm starts.

The strength of a penalty is 1 / C. Every fold is trained with the same C, as in scikit-learn.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from linbayes.core.fits.history import History
from linbayes.core.linalg.arrays import Mask, Vector
from linbayes.core.linalg.factor import damped_cholesky, solve_gram
from linbayes.core.solvers.l1 import minimise_l1
from linbayes.core.solvers.limits import INFINITE_PENALTY, INTERIOR, NO_PENALTY
from linbayes.core.solvers.newton import descend, scaled_descent
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Source

_TOLERANCE = 1e-4  # of a fold's fit, whose held-out loss is then right to about five digits
_WIDEST_HESSIAN = 700  # coefficients; past this, more gradient steps cost less than a Hessian
_MOST_STEPS = 500
_FLAT = 1e-5  # a change in the held-out loss, as a share of the loss with no slopes
_RISEN = 1.002  # over the least held-out loss, where the path has passed its minimum
_ROUNDING = 1e-28  # of the largest column's squares: what a constant column may be left with
_MOST_DECADES = 12  # past the strength at which the smallest column starts to count


@dataclass(frozen=True)
class Trial:
    """One penalty, with each fold's coefficients and the mean log loss of the held-out rows."""

    strength: float
    points: Sequence[Vector]
    loss: float


@dataclass(frozen=True)
class Choice:
    best: Trial
    limit: int = INTERIOR


@dataclass(frozen=True)
class LogisticPath:
    objective: Objective  # of all the rows, with the L2 part of a penalty of strength 1
    l1_ratio: float
    squares: Vector  # of the column behind each coordinate
    gradient_scale: Vector
    folds: Sequence[tuple[Source, Source]]  # the training rows and the held-out rows

    @property
    def _is_slope(self) -> Mask:
        return self.objective.coordinates % self.objective.likelihood.shape[1] > 0

    @cached_property
    def _held_weight(self) -> float:
        return sum(rows.total(lambda block: (block.total_weight,))[0] for _, rows in self.folds)

    def choose(self, start: Vector) -> Choice:
        """Weaken the penalty until the held-out loss rises or settles. `start` has no slopes."""
        if not self._is_slope.any():
            return Choice(self._trial(1.0, [start] * len(self.folds)))
        strongest, all_count = self._range(start)
        per_decade = 4 if self.l1_ratio else 2
        step = 10 ** (1 / per_decade)
        trials = [self._trial(strongest, [start] * len(self.folds))]
        best, flat = 0, _FLAT * trials[0].loss
        while True:
            trials.append(self._trial(trials[-1].strength / step, trials[-1].points))
            last = len(trials) - 1
            if trials[last].loss < trials[best].loss:
                best = last
            # Only the best and the latest coefficients are needed again.
            trials = [
                t if at in (best, last) else replace(t, points=()) for at, t in enumerate(trials)
            ]
            if trials[last].strength > all_count or last < per_decade:
                continue
            decade = [trial.loss for trial in trials[-1 - per_decade :]]
            is_rising = decade[-1] > max(decade[-2], _RISEN * trials[best].loss)
            if is_rising and last - best >= per_decade:
                break
            depth = math.log10(all_count / trials[last].strength)
            if (depth > 2 and np.ptp(decade) < flat) or depth > _MOST_DECADES:
                if best and decade[-1] < trials[best].loss + flat / 10:
                    return Choice(trials[last], NO_PENALTY)
                break
        if not best:
            return Choice(trials[0], INFINITE_PENALTY)
        return Choice(self._refined(*trials[best - 1 : best + 2]))

    def _range(self, start: Vector) -> tuple[float, float]:
        """Find a strength that leaves no slopes, and one that lets the smallest column count."""
        squares = self.squares[self._is_slope]
        squares = squares[squares > _ROUNDING * squares.max()]
        # The Hessian's largest eigenvalue is at most its trace, of which this is 1,000 times.
        strongest, all_count = 250 * squares.sum(), squares.min() / 10
        if self.l1_ratio:
            steepest = np.abs(self.objective.at(start).gradient[self._is_slope]).max()
            # A gradient that is only noise has a size of about sqrt(squares) / 2.
            noise = math.sqrt(squares.min()) / 2
            all_count = min(all_count / max(1 - self.l1_ratio, 1e-300), noise / self.l1_ratio / 2)
            zeroing = max(steepest, noise) / self.l1_ratio
            strongest = min(strongest / max(1 - self.l1_ratio, 1e-100), 1.001 * zeroing)
        return float(strongest), float(all_count)

    def _refined(self, stronger: Trial, best: Trial, weaker: Trial) -> Trial:
        """Try the vertex of the parabola through three losses, in the log of the strength."""
        bend = stronger.loss - 2 * best.loss + weaker.loss
        if not bend > 0:
            return best
        steps = (weaker.loss - stronger.loss) / (2 * bend)
        vertex = self._trial(
            best.strength * (stronger.strength / best.strength) ** steps, best.points
        )
        return vertex if vertex.loss < best.loss else best

    def _trial(self, strength: float, starts: Sequence[Vector]) -> Trial:
        penalised = replace(self.objective, precision=strength * self.objective.precision)
        objectives = [replace(penalised, source=training) for training, _ in self.folds]
        solve = self._solver(objectives[0], starts[0], strength)
        points = list(map(solve, objectives, starts))
        loss = sum(
            replace(penalised, source=held_out).at(point).loss
            for (_, held_out), point in zip(self.folds, points, strict=True)
        )
        return Trial(strength, points, loss / self._held_weight)

    def _solver(
        self, first: Objective, near: Vector, strength: float
    ) -> Callable[[Objective, Vector], Vector]:
        """Make the solver for every fold. They are alike, so the first's Hessian steers all."""
        if self.l1_ratio:
            penalty = np.where(self._is_slope, strength * self.l1_ratio, 0.0)
            return lambda objective, start: (
                minimise_l1(
                    objective, penalty, start, self.gradient_scale, tol=_TOLERANCE / 10
                ).point
            )
        if len(near) > _WIDEST_HESSIAN:
            method = partial(scaled_descent, squares=self.squares)
        else:
            hessian = first.at(near, hessian=True).hessian
            assert hessian is not None
            precondition = partial(solve_gram, damped_cholesky(hessian))
            method = partial(descend, precondition=precondition, rescale=False)
        return lambda objective, start: (
            method(objective, start, History(), _TOLERANCE, _MOST_STEPS, memory=15).point
        )
