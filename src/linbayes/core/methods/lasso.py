"""The lasso and elastic net, their path, and cross-validation from one summary for each fold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from linbayes.core.common import checks
from linbayes.core.common.notices import Notice
from linbayes.core.fits.regression import PenaltyPath, RegressionFit
from linbayes.core.linalg.arrays import EPS, Indices, Matrix, Vector, column_norms, finite_array
from linbayes.core.methods.penalty import (
    PenalisedRegression,
    alpha_sentences,
    column_scales,
    repeats_in_wide_table,
)
from linbayes.core.solvers.l1 import SparseOptimum, minimise_l1
from linbayes.core.solvers.limits import AT_LIMIT, INFINITE_PENALTY, INTERIOR, NO_PENALTY
from linbayes.core.solvers.matrix_free import WideProblem, is_too_wide
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.fingerprints import Fingerprints, with_fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Groups, Moments, summarise_groups
from linbayes.errors import InputError

N_ALPHAS = 100
_PATH_DEPTH = 1e-3
_PER_DECADE = 33  # the spacing of those alphas, which a longer path keeps
_MOST_DECADES = 9  # past the alpha at which the smallest column starts to count
_FLAT = 1e-5  # a relative change in the error over a decade, below which the path has settled
_NO_INTERVALS = 'The lasso gives point estimates only. For intervals, use model="bayes-linear".'
_UNVERIFIED = Notice("convergence", "The lasso stopped before its optimality conditions held.")


@dataclass(frozen=True)
class _Squares:
    """RSS / (2N) + Σ ridge slope² / 2, for one response."""

    residual_sums: Callable[[Vector], tuple[float, Vector]]
    gram: Callable[[Indices], Matrix]
    norms: Vector
    weight: float
    ridge: Vector

    def value_and_gradient(self, point: Vector) -> tuple[float, Vector]:
        rss, products = self.residual_sums(point)
        value = (rss / self.weight + self.ridge @ point**2) / 2
        return float(value), products / self.weight + self.ridge * point

    def hessian_on(self, point: Vector, coordinates: Indices) -> Matrix:
        hessian = self.gram(coordinates) / self.weight
        hessian.flat[:: len(hessian) + 1] += self.ridge[coordinates]
        return hessian


def _squares(problem: Problem | WideProblem, response: int) -> Callable[[Vector], _Squares]:
    if isinstance(problem, WideProblem):
        sums = partial(problem.residual_sums, response=response)
        return partial(_Squares, sums, problem.gram, problem.norms, problem.responses.weight)
    root, target = problem.root, problem.targets[:, response]
    whole = root.T @ root if root.shape[1] <= min(len(root), 500) else None

    def residual_sums(slopes: Vector) -> tuple[float, Vector]:
        used = np.flatnonzero(slopes)
        few = 20 * len(used) < len(slopes)
        residual = (root[:, used] @ slopes[used] if few else root @ slopes) - target
        return float(residual @ residual), residual @ root

    def gram(columns: Indices) -> Matrix:
        if whole is not None:
            return whole.take(columns, axis=0).take(columns, axis=1)
        chosen = root[:, columns]
        return chosen.T @ chosen

    return partial(_Squares, residual_sums, gram, column_norms(root), problem.moments.weight)


@dataclass(frozen=True)
class _Penalty:
    """The penalty at an alpha of 1: Σ l1 |slope| + Σ l2 slope² / 2."""

    l1_ratio: float
    scales: Vector  # of the columns
    response_scale: float  # dividing by it gives both parts the same units, as in glmnet

    @property
    def l1(self) -> Vector:
        return self.l1_ratio * self.scales

    @property
    def l2(self) -> Vector:
        return (1 - self.l1_ratio) * self.scales**2 / self.response_scale


def _descend(
    problem: Problem | WideProblem,
    response: int,
    alphas: Vector,
    penalty: _Penalty,
    start: Vector | None = None,
) -> Iterator[SparseOptimum]:
    """The optimum at each alpha, each starting from the last."""
    loss_at, zeros = _squares(problem, response), np.zeros(len(penalty.scales))
    plain, l1, l2 = loss_at(zeros), penalty.l1, penalty.l2
    scale = plain.norms * math.sqrt(plain.residual_sums(zeros)[0]) / plain.weight
    slopes = zeros if start is None else start
    for alpha in alphas:
        optimum = minimise_l1(loss_at(alpha * l2), alpha * l1, slopes, scale)
        slopes = optimum.point
        yield optimum


def _slopes_along(
    problem: Problem, response: int, alphas: Vector, penalty: _Penalty, start: Vector | None = None
) -> Matrix:
    return np.array([each.point for each in _descend(problem, response, alphas, penalty, start)])


def _grid(problem: Problem, response: int, penalty: _Penalty) -> Vector:
    """From the alpha that zeroes every slope, down by three powers of ten."""
    gradient = problem.targets[:, response] @ problem.root / penalty.scales
    steepest = np.abs(gradient).max(initial=0.0)
    top = steepest / (problem.moments.weight * max(penalty.l1_ratio, 1e-3)) or 1.0
    return np.geomspace(top, top * _PATH_DEPTH, N_ALPHAS)


@dataclass(frozen=True)
class _CrossValidation:
    """The search for one response's alpha. Its path grows until the best is inside or a limit."""

    problem: Problem
    training: list[Problem]
    folds: list[Moments]
    response: int
    penalty: _Penalty

    def choose(self) -> tuple[float, PenaltyPath, int]:
        """Return the best alpha, the whole path, and whether that alpha is at a limit."""
        alphas = _grid(self.problem, self.response, self.penalty)
        decade = 10 ** (np.arange(1, _PER_DECADE + 1) / _PER_DECADE)
        errors, ends = self._errors(alphas, [None] * len(self.folds))
        all_count = self._where_all_columns_count(alphas[0])
        while alphas[-1] > all_count or (
            np.argmin(errors) == len(errors) - 1
            and not _is_flat(errors[-_PER_DECADE:])
            and alphas[-1] > all_count * 10.0**-_MOST_DECADES
        ):
            weaker = alphas[-1] / decade
            more, ends = self._errors(weaker, ends)
            alphas, errors = np.append(alphas, weaker), np.append(errors, more)
        # With next to no L1 part, the first alpha leaves slopes that a stronger one would shrink.
        while self.penalty.l1_ratio < 1e-3 and not np.argmin(errors):
            if _is_flat(errors[:_PER_DECADE]):
                break
            stronger = alphas[0] * decade[::-1]
            more, _ = self._errors(stronger, [None] * len(self.folds))
            alphas, errors = np.append(stronger, alphas), np.append(more, errors)
        best = int(np.argmin(errors))
        limit = INTERIOR
        if not best:
            limit = INFINITE_PENALTY
        elif errors[-1] - errors[best] <= EPS * errors[0]:  # an exact fit ends level, in rounding
            limit = NO_PENALTY
        slopes = _slopes_along(self.problem, self.response, alphas, self.penalty)
        return float(alphas[best]), PenaltyPath(alphas, slopes, errors), limit

    def _where_all_columns_count(self, top: float) -> float:
        """Find the alpha that a path must reach, since a column in small units enters late."""
        mean, sd = self.problem.column_moments
        sizes = (sd / self.penalty.scales)[column_scales(mean, sd) == sd]
        if not len(sizes):
            return top
        # An L2 part holds a small column back by the square of its size.
        power = 1 if self.penalty.l1_ratio == 1 else 2
        return float(top / 100 * (sizes.min() / sizes.max()) ** power)

    def _errors(
        self, alphas: Vector, starts: Sequence[Vector | None]
    ) -> tuple[Vector, list[Vector]]:
        """Return the mean squared error at each alpha, and each fold's slopes at the last."""
        layout, errors, ends = self.problem.layout, np.zeros(len(alphas)), []
        for rest, fold, start in zip(self.training, self.folds, starts, strict=True):
            slopes = _slopes_along(rest, self.response, alphas, self.penalty, start)
            contrast = np.zeros((len(fold.mean), len(alphas)))
            contrast[: layout.n_slopes] = slopes.T
            contrast[layout.n_slopes + self.response] = -1.0
            gap = rest.moments.gap_to(fold) if layout.intercept else fold.mean
            errors += column_norms(fold.factor @ contrast) ** 2
            errors += fold.weight * (gap @ contrast) ** 2
            ends.append(slopes[-1].copy())
        return errors / self.problem.moments.weight, ends


def _is_flat(errors: Vector) -> bool:
    return bool(np.ptp(errors) <= _FLAT * errors.min())


@dataclass(frozen=True)
class LassoPenalty(PenalisedRegression):
    l1_ratio: float
    cv: int

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        stats = [response.stats for response in fit.responses]
        how = "cross-validation" if self.alpha == "cv" else ""
        penalty = alpha_sentences(
            stats, layout, self.standardized, chosen_by=how, l1_ratio=self.l1_ratio
        )
        return [*penalty, *super().describe(fit, layout)]

    def path(self, fit: RegressionFit, layout: Layout) -> tuple[PenaltyPath, Vector]:
        return self.paths(fit, layout)[0], fit.require_moments("has no path").sd[: layout.n_slopes]

    def paths(self, fit: RegressionFit, layout: Layout, alphas: Any = None) -> list[PenaltyPath]:
        """For each response, from the summary that a fit keeps."""
        problem = Problem(fit.require_moments("has no path"), layout)
        if alphas is not None:
            alphas = np.sort(finite_array("alphas", alphas).ravel())[::-1]
            checks.number("Each alpha", float(alphas.min(initial=0.0)))
        return [
            (alphas is None and response.path) or self._path(problem, at, alphas)
            for at, response in enumerate(fit.responses)
        ]

    def _path(self, problem: Problem, response: int, alphas: Vector | None) -> PenaltyPath:
        penalty = self._penalty(problem, response)
        alphas = _grid(problem, response, penalty) if alphas is None else alphas
        return PenaltyPath(alphas, _slopes_along(problem, response, alphas, penalty), None)

    def _penalty(self, problem: Problem | WideProblem, response: int) -> _Penalty:
        if not self.standardized:
            return _Penalty(self.l1_ratio, np.ones(len(problem.centre)), 1.0)
        moments = problem.responses if isinstance(problem, WideProblem) else problem.moments
        response_scale = math.sqrt(problem.total_squares(response) / moments.weight)
        scales = column_scales(*problem.column_moments)
        return _Penalty(self.l1_ratio, scales, response_scale or 1.0)

    def has_leave_one_out(self) -> bool:
        return False

    def fit(
        self,
        source: Source,
        previous: RegressionFit | None = None,
        *,
        fold_of: Indices | None = None,
    ) -> RegressionFit:
        """`fold_of` gives each row's fold, in place of its number mod cv."""
        responses = range(len(source.layout.outcomes))
        if isinstance(self.alpha, str):
            if previous is not None:
                raise InputError('alpha="cv" needs all the rows at once. Refit, or fix alpha.')
            folds = self._folds(source, fold_of)
            problem = Problem(reduce(Moments.merge, folds), source.layout, self.precisions)
            others = (folds[:at] + folds[at + 1 :] for at in range(len(folds)))
            training = [Problem(reduce(Moments.merge, rest), source.layout) for rest in others]
            searches = (
                _CrossValidation(problem, training, folds, at, self._penalty(problem, at))
                for at in responses
            )
            return self._finish(problem, [search.choose() for search in searches])
        if previous is None and is_too_wide(source):
            wide = WideProblem.of(source)
            optima = [self._solve(wide, response, self.alpha) for response in responses]
            stats = [self._statistics(self.alpha, optimum) for optimum in optima]
            notices = [] if all(optimum.converged for optimum in optima) else [_UNVERIFIED]
            return wide.result([o.point for o in optima], stats, notices, _NO_INTERVALS)
        problem = self.summarised(source, previous)
        return self._finish(problem, [(self.alpha, None, INTERIOR)] * len(responses))

    def _solve(self, problem: Problem | WideProblem, response: int, alpha: float) -> SparseOptimum:
        penalty = self._penalty(problem, response)
        return next(_descend(problem, response, np.array([alpha]), penalty))

    def _statistics(self, alpha: float, optimum: SparseOptimum) -> dict[str, float]:
        return {
            self.alpha_name: float(alpha),
            "l1_ratio": float(self.l1_ratio),
            "n_nonzero": int(np.count_nonzero(optimum.point)),
            "optimality_gap": optimum.violations[-1],
            "n_iter": len(optimum.violations),
        }

    def _finish(
        self, problem: Problem, chosen: Sequence[tuple[float, PenaltyPath | None, int]]
    ) -> RegressionFit:
        responses, notices = [], []
        for response, (alpha, path, limit) in enumerate(chosen):
            optimum = self._solve(problem, response, alpha)
            stats = self._statistics(alpha, optimum)
            stats["r_squared"] = problem.r_squared(response, problem.rss(response, optimum.point))
            if path is not None and path.errors is not None:
                stats["cv_rmse"] = math.sqrt(path.errors.min())
                stats[AT_LIMIT] = limit
            centred = problem.centred(response, optimum.point)
            responses.append(problem.response(centred, stats, path=path))
            notices += [] if optimum.converged else [_UNVERIFIED]
        why = "The lasso has no evidence."
        return problem.result(responses, notices, no_intervals=_NO_INTERVALS, no_evidence=why)

    def _folds(self, source: Source, fold_of: Indices | None) -> list[Moments]:
        count = self.cv if fold_of is None else int(fold_of.max()) + 1

        def summarise_folds(fold_of_rows: Callable[[Block], Indices], rows: Source) -> Groups:
            return summarise_groups(rows.numbered(), count, fold_of_rows, lambda block, _: block)

        in_turn = partial(summarise_folds, partial(_folds_in_turn, count, fold_of))
        groups, distinct = with_fingerprints(source, in_turn)
        # A count stays in one fold as it is, so only copies in rows of their own matter here.
        repeated = repeats_in_wide_table(distinct, source.layout, precisions=True)
        if repeated is not None and fold_of is None and len(repeated) >= count:
            groups = summarise_folds(
                partial(_folds_of_copies, count, source.layout, repeated), source
            )
        folds = [fold for fold in groups if fold is not None]
        if len(folds) < (self.cv if fold_of is None else 2):
            raise InputError(
                f"cv={self.cv} needs at least {self.cv} rows, and n_samples={len(folds)}."
            )
        return folds


def _folds_in_turn(count: int, fold_of: Indices | None, block: Block) -> Indices:
    numbers = block.first + np.arange(len(block))
    return numbers % count if fold_of is None else fold_of[numbers]


def _folds_of_copies(count: int, layout: Layout, repeated: Fingerprints, block: Block) -> Indices:
    """Deal the distinct rows in turn, each with all its copies."""
    turns = np.argsort(np.argsort(repeated.first_rows))
    return turns[repeated.places(layout, block)] % count
