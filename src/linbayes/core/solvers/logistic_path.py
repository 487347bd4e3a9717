"""Cross-validation of a logistic model's penalty, along a path with warm starts.

The strength of a penalty is 1 / C. Every fold is trained with the same C, as in scikit-learn.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from linbayes.common.arrays import Mask, Vector
from linbayes.core.fits.history import History
from linbayes.core.linalg.factor import damped_cholesky, solve_gram
from linbayes.core.solvers.l1 import minimise_l1
from linbayes.core.solvers.limits import INFINITE_PENALTY, INTERIOR, NO_PENALTY
from linbayes.core.solvers.newton import descend, scaled_descent
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Source

_TOLERANCE = 1e-4  # of a fold's fit, whose held-out loss is then right to about five digits
_WIDEST_HESSIAN = 700  # coefficients; past this, more gradient steps cost less than a Hessian
_MOST_STEPS = 500  # of a fold's fit
_FLAT = 1e-5  # a change in the held-out loss that is negligible, as a share of that with no slopes
_RISEN = 1.002  # a held-out loss of this many times the least shows that the minimum is past
_ROUNDING = 1e-28  # of the largest column's squares: what a constant column may be left with
_MOST_DECADES = 12  # past the strength at which the smallest column starts to count


@dataclass(frozen=True)
class PenaltyTrial:
    """One penalty, with each fold's coefficients and the mean log loss of the held-out rows."""

    strength: float
    points: Sequence[Vector]
    loss: float


@dataclass(frozen=True)
class PenaltyChoice:
    """The penalty of least held-out loss, and whether it lies at a limit of its range."""

    best: PenaltyTrial
    limit: int = INTERIOR


@dataclass(frozen=True)
class LogisticPath:
    """The search for the strength s in loss + s (l1_ratio |β|₁ + (1 - l1_ratio) |β|² / 2)."""

    objective: Objective  # of all the rows, with the L2 part of a penalty of strength 1
    l1_ratio: float
    squares: Vector  # the weighted sum of squares of the column behind each coordinate
    gradient_scale: Vector  # the natural size of each entry of the gradient, for `minimise_l1`
    folds: Sequence[tuple[Source, Source]]  # the training rows and the held-out rows

    @property
    def _is_slope(self) -> Mask:
        """Mark the coordinates that are penalised, which are all but the intercepts."""
        return self.objective.coordinates % self.objective.likelihood.shape[1] > 0

    @cached_property
    def _held_out_weight(self) -> float:
        return sum(rows.total(lambda block: (block.total_weight,))[0] for _, rows in self.folds)

    def choose(self, start: Vector) -> PenaltyChoice:
        """Weaken the penalty until the held-out loss rises or settles. `start` has no slopes."""
        if not self._is_slope.any():
            return PenaltyChoice(self._trial(1.0, [start] * len(self.folds)))
        strongest, all_columns_count = self._strength_range(start)
        per_decade = 4 if self.l1_ratio else 2
        step = 10 ** (1 / per_decade)
        trials = [self._trial(strongest, [start] * len(self.folds))]
        negligible = _FLAT * trials[0].loss
        best = 0
        while True:
            trials.append(self._trial(trials[-1].strength / step, trials[-1].points))
            last = len(trials) - 1
            if trials[last].loss < trials[best].loss:
                best = last
            # Only the best and the latest coefficients are needed again.
            trials = [
                trial if number in (best, last) else replace(trial, points=())
                for number, trial in enumerate(trials)
            ]
            # A column in small units enters late, so the loss may yet fall before that strength.
            if trials[last].strength > all_columns_count or last < per_decade:
                continue
            decade = [trial.loss for trial in trials[-1 - per_decade :]]
            is_rising = decade[-1] > max(decade[-2], _RISEN * trials[best].loss)
            if is_rising and last - best >= per_decade:
                break
            n_decades = math.log10(all_columns_count / trials[last].strength)
            has_settled = n_decades > 2 and np.ptp(decade) < negligible
            if has_settled or n_decades > _MOST_DECADES:
                if best > 0 and decade[-1] < trials[best].loss + negligible / 10:
                    return PenaltyChoice(trials[last], NO_PENALTY)
                break
        if best == 0:
            return PenaltyChoice(trials[0], INFINITE_PENALTY)
        return PenaltyChoice(self._refined(trials[best - 1], trials[best], trials[best + 1]))

    def _strength_range(self, start: Vector) -> tuple[float, float]:
        """Find a strength that leaves no slopes, and one that lets the smallest column count."""
        squares = self.squares[self._is_slope]
        squares = squares[squares > _ROUNDING * squares.max()]
        # This is 1,000 times the Hessian's trace, which under the logit is at most Σ squares / 4.
        strongest = 250 * self.objective.likelihood.family.link.bending * squares.sum()
        all_columns_count = squares.min() / 10
        if self.l1_ratio:
            steepest = np.abs(self.objective.at(start).gradient[self._is_slope]).max()
            # A gradient that is only noise has a size of about sqrt(squares) / 2.
            noise = math.sqrt(squares.min()) / 2
            l2_ratio = 1 - self.l1_ratio
            all_columns_count = min(
                all_columns_count / max(l2_ratio, 1e-300), noise / self.l1_ratio / 2
            )
            # Every slope is zero once the L1 part passes the steepest gradient.
            zeroing = max(steepest, noise) / self.l1_ratio
            strongest = min(strongest / max(l2_ratio, 1e-100), 1.001 * zeroing)
        return float(strongest), float(all_columns_count)

    def _refined(
        self, stronger: PenaltyTrial, best: PenaltyTrial, weaker: PenaltyTrial
    ) -> PenaltyTrial:
        """Try the vertex of the parabola through three losses, in the log of the strength."""
        curvature = stronger.loss - 2 * best.loss + weaker.loss
        if not curvature > 0:
            return best
        steps = (weaker.loss - stronger.loss) / (2 * curvature)
        vertex = self._trial(
            best.strength * (stronger.strength / best.strength) ** steps, best.points
        )
        return vertex if vertex.loss < best.loss else best

    def _trial(self, strength: float, starts: Sequence[Vector]) -> PenaltyTrial:
        """Fit each fold from its own start at this strength, and score its held-out rows."""
        penalised = replace(self.objective, precision=strength * self.objective.precision)
        objectives = [replace(penalised, source=training) for training, _ in self.folds]
        solve = self._solver(objectives[0], starts[0], strength)
        points = list(map(solve, objectives, starts))
        loss = sum(
            replace(penalised, source=held_out).at(point).loss
            for (_, held_out), point in zip(self.folds, points, strict=True)
        )
        return PenaltyTrial(strength, points, loss / self._held_out_weight)

    def _solver(
        self, first: Objective, near: Vector, strength: float
    ) -> Callable[[Objective, Vector], Vector]:
        """Return a function that minimises a fold's objective from a starting point.

        The folds are alike, so under an L2 penalty the first one's Hessian at `near` preconditions
        them all.
        """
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
