"""The elastic net's slopes along a path of alphas, and the choice of alpha by cross-validation.

The objective is RSS / 2N + alpha × penalty, as in scikit-learn, where N is the total weight. A
fold's fit and its held-out error both come from summaries, so the rows are read only once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import EPS, Indices, Matrix, Vector, column_norms
from linbayes.core.fits.regression import PenaltyPath
from linbayes.core.methods.penalty import ChosenAlpha, column_scales
from linbayes.core.solvers.l1 import SparseOptimum, minimise_l1
from linbayes.core.solvers.limits import INFINITE_PENALTY, INTERIOR, NO_PENALTY
from linbayes.core.solvers.matrix_free import WideProblem
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.moments import Moments

# The first path has scikit-learn's defaults: 100 alphas, of which the last is 1e-3 of the first.
_N_ALPHAS = 100
_PATH_DEPTH = 1e-3
_PER_DECADE = 33  # the spacing of those alphas, which a longer path keeps
_MOST_DECADES = 9  # past the alpha at which the smallest column starts to count
_FLAT = 1e-5  # a relative change in the error over a decade, below which the path has settled
_LEAST_L1_RATIO = 1e-3  # in placing the first alpha, since a ratio of 0 never zeroes a slope


@dataclass(frozen=True)
class ElasticNet:
    """The penalty at an alpha of 1, which is Σ l1 |slope| + Σ l2 slope² / 2."""

    l1_ratio: float
    scales: Vector  # of the columns
    response_scale: float  # dividing by it gives both parts the same units, as in glmnet

    @property
    def l1(self) -> Vector:
        return self.l1_ratio * self.scales

    @property
    def l2(self) -> Vector:
        return (1 - self.l1_ratio) * self.scales**2 / self.response_scale


@dataclass(frozen=True)
class _SquaredLoss:
    """The smooth part of one response's objective, RSS / 2N + Σ ridge × slope² / 2."""

    residual_sums: Callable[[Vector], tuple[float, Vector]]  # the RSS, and half its gradient
    gram: Callable[[Indices], Matrix]  # XᵀWX for some of the centred columns
    norms: Vector  # of the weighted, centred columns
    weight: float  # N
    ridge: Vector

    def value_and_gradient(self, point: Vector) -> tuple[float, Vector]:
        rss, products = self.residual_sums(point)
        value = (rss / self.weight + self.ridge @ point**2) / 2
        return float(value), products / self.weight + self.ridge * point

    def hessian_on(self, point: Vector, coordinates: Indices) -> Matrix:
        hessian = self.gram(coordinates) / self.weight
        hessian.flat[:: len(hessian) + 1] += self.ridge[coordinates]
        return hessian


def _squared_loss(problem: LeastSquaresProblem | WideProblem, response: int) -> _SquaredLoss:
    """Return the loss with no ridge, which works from a factor or else by passes over the rows."""
    no_ridge = np.zeros(len(problem.centre))
    if isinstance(problem, WideProblem):
        sums = partial(problem.residual_sums, response=response)
        return _SquaredLoss(sums, problem.gram, problem.norms, problem.responses.weight, no_ridge)
    root, target = problem.root, problem.targets[:, response]
    full_gram = root.T @ root if root.shape[1] <= min(len(root), 500) else None

    def residual_sums(slopes: Vector) -> tuple[float, Vector]:
        nonzero = np.flatnonzero(slopes)
        are_few = 20 * len(nonzero) < len(slopes)
        residual = (root[:, nonzero] @ slopes[nonzero] if are_few else root @ slopes) - target
        return float(residual @ residual), residual @ root

    def gram(columns: Indices) -> Matrix:
        if full_gram is not None:
            return full_gram.take(columns, axis=0).take(columns, axis=1)
        chosen = root[:, columns]
        return chosen.T @ chosen

    return _SquaredLoss(residual_sums, gram, column_norms(root), problem.moments.weight, no_ridge)


def optima_along(
    problem: LeastSquaresProblem | WideProblem,
    response: int,
    alphas: Vector,
    penalty: ElasticNet,
    start: Vector | None = None,
) -> Iterator[SparseOptimum]:
    """Yield the optimum at each alpha in turn, starting each search from the last optimum."""
    loss = _squared_loss(problem, response)
    zeros = np.zeros(len(penalty.scales))
    l1, l2 = penalty.l1, penalty.l2
    # This is each slope's gradient at zero if its column were perfectly correlated with y.
    gradient_scale = loss.norms * math.sqrt(loss.residual_sums(zeros)[0]) / loss.weight
    slopes = zeros if start is None else start
    for alpha in alphas:
        optimum = minimise_l1(replace(loss, ridge=alpha * l2), alpha * l1, slopes, gradient_scale)
        slopes = optimum.point
        yield optimum


def slopes_along(
    problem: LeastSquaresProblem,
    response: int,
    alphas: Vector,
    penalty: ElasticNet,
    start: Vector | None = None,
) -> Matrix:
    """Return the slopes at each alpha, with shape (alphas, slopes)."""
    optima = optima_along(problem, response, alphas, penalty, start)
    return np.array([optimum.point for optimum in optima])


def default_alphas(problem: LeastSquaresProblem, response: int, penalty: ElasticNet) -> Vector:
    """Return alphas that fall by three powers of ten, from the least that zeroes every slope."""
    products = problem.targets[:, response] @ problem.root / penalty.scales
    steepest = np.abs(products).max(initial=0.0)
    strongest = steepest / (problem.moments.weight * max(penalty.l1_ratio, _LEAST_L1_RATIO))
    if strongest == 0:  # every alpha then gives slopes of zero
        strongest = 1.0
    return np.geomspace(strongest, strongest * _PATH_DEPTH, _N_ALPHAS)


@dataclass(frozen=True)
class CrossValidation:
    """The search for one response's alpha, along a path that grows until it holds the best."""

    problem: LeastSquaresProblem  # of all the rows
    training: list[LeastSquaresProblem]  # of the rows outside each fold
    folds: list[Moments]
    response: int
    penalty: ElasticNet

    def choose(self) -> ChosenAlpha:
        """Return the alpha of least held-out mean squared error."""
        alphas, errors = self._with_stronger_alphas(*self._weakening_path())
        best = int(np.argmin(errors))
        limit = INTERIOR
        if best == 0:
            limit = INFINITE_PENALTY
        elif errors[-1] - errors[best] <= EPS * errors[0]:  # an exact fit ends level, in rounding
            limit = NO_PENALTY
        slopes = slopes_along(self.problem, self.response, alphas, self.penalty)
        return ChosenAlpha(float(alphas[best]), PenaltyPath(alphas, slopes, errors), limit)

    def _weakening_path(self) -> tuple[Vector, Vector]:
        """Return falling alphas and their errors, going on while a weaker one may be better."""
        alphas = default_alphas(self.problem, self.response, self.penalty)
        errors, last_slopes = self._errors(alphas, [None] * len(self.folds))
        all_columns_count = self._where_all_columns_count(alphas[0])
        weakest = all_columns_count * 10.0**-_MOST_DECADES
        while alphas[-1] > all_columns_count or (_is_falling(errors) and alphas[-1] > weakest):
            weaker = alphas[-1] / _one_decade()
            new_errors, last_slopes = self._errors(weaker, last_slopes)
            alphas, errors = np.append(alphas, weaker), np.append(errors, new_errors)
        return alphas, errors

    def _with_stronger_alphas(self, alphas: Vector, errors: Vector) -> tuple[Vector, Vector]:
        """Extend the path upwards while its first alpha is the best, and has not settled.

        Only a penalty with next to no L1 part needs this. Any other has no slopes left there.
        """
        if self.penalty.l1_ratio >= _LEAST_L1_RATIO:
            return alphas, errors
        while np.argmin(errors) == 0 and not _is_flat(errors[:_PER_DECADE]):
            stronger = alphas[0] * _one_decade()[::-1]
            new_errors, _ = self._errors(stronger, [None] * len(self.folds))
            alphas, errors = np.append(stronger, alphas), np.append(new_errors, errors)
        return alphas, errors

    def _where_all_columns_count(self, strongest: float) -> float:
        """Find the alpha that a path must reach, since a column in small units enters late."""
        mean, sd = self.problem.column_moments
        is_varying = column_scales(mean, sd) == sd
        sizes = (sd / self.penalty.scales)[is_varying]
        if not len(sizes):
            return strongest
        # An L2 part holds a small column back by the square of its size.
        power = 1 if self.penalty.l1_ratio == 1 else 2
        return float(strongest / 100 * (sizes.min() / sizes.max()) ** power)

    def _errors(
        self, alphas: Vector, starts: Sequence[Vector | None]
    ) -> tuple[Vector, list[Vector]]:
        """Return the held-out mean squared error at each alpha, and each fold's last slopes.

        A fold's squared errors are the scatter of its residuals, plus its weight times the square
        of their mean.
        """
        layout = self.problem.layout
        errors = np.zeros(len(alphas))
        last_slopes = []
        for training, fold, start in zip(self.training, self.folds, starts, strict=True):
            slopes = slopes_along(training, self.response, alphas, self.penalty, start)
            # [x, y] @ to_error is x @ slopes - y, with a column for each alpha.
            to_error = np.zeros((len(fold.mean), len(alphas)))
            to_error[: layout.n_slopes] = slopes.T
            to_error[layout.n_slopes + self.response] = -1.0
            fold_mean = training.moments.gap_to(fold) if layout.intercept else fold.mean
            errors += column_norms(fold.factor @ to_error) ** 2
            errors += fold.weight * (fold_mean @ to_error) ** 2
            last_slopes.append(slopes[-1].copy())
        return errors / self.problem.moments.weight, last_slopes


def _one_decade() -> Vector:
    """Return the rising factors, up to 10, by which a path is extended."""
    return 10 ** (np.arange(1, _PER_DECADE + 1) / _PER_DECADE)


def _is_flat(errors: Vector) -> bool:
    return bool(np.ptp(errors) <= _FLAT * errors.min())


def _is_falling(errors: Vector) -> bool:
    """Say whether the last error is the least, and the last decade's have not settled."""
    return int(np.argmin(errors)) == len(errors) - 1 and not _is_flat(errors[-_PER_DECADE:])
