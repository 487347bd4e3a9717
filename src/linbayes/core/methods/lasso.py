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
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, column_norms, finite_array
from linbayes.core.methods.method import LinearMethod, penalty_sentence
from linbayes.core.solvers.l1 import SparseOptimum, minimise_l1
from linbayes.core.solvers.matrix_free import WideProblem, is_too_wide
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments, summarise_groups
from linbayes.errors import InputError

N_ALPHAS = 100
_PATH_DEPTH = 1e-3
_NO_INTERVALS = 'The lasso gives point estimates only. For intervals, use model="bayes-linear".'
_UNVERIFIED = Notice("convergence", "The lasso stopped before its optimality conditions held.")


@dataclass(frozen=True)
class _Squares:
    """RSS / (2N) + ridge |slopes|² / 2, for one response."""

    residual_sums: Callable[[Vector], tuple[float, Vector]]
    gram: Callable[[Indices], Matrix]
    norms: Vector
    weight: float
    ridge: float

    def value_and_gradient(self, point: Vector) -> tuple[float, Vector]:
        rss, products = self.residual_sums(point)
        value = (rss / self.weight + self.ridge * (point @ point)) / 2
        return float(value), products / self.weight + self.ridge * point

    def hessian_on(self, point: Vector, coordinates: Indices) -> Matrix:
        hessian = self.gram(coordinates) / self.weight
        hessian.flat[:: len(hessian) + 1] += self.ridge
        return hessian


def _squares(problem: Problem | WideProblem, response: int) -> Callable[[float], _Squares]:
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


def _descend(
    problem: Problem | WideProblem, response: int, alphas: Vector, l1_ratio: float
) -> Iterator[SparseOptimum]:
    """The optimum at each alpha, each starting from the last."""
    loss_at = _squares(problem, response)
    plain = loss_at(0.0)
    slopes = np.zeros(len(plain.norms))
    scale = plain.norms * math.sqrt(plain.residual_sums(slopes)[0]) / plain.weight
    for alpha in alphas:
        penalty = np.full(len(slopes), alpha * l1_ratio)
        optimum = minimise_l1(loss_at(alpha * (1 - l1_ratio)), penalty, slopes, scale)
        slopes = optimum.point
        yield optimum


def _grid(problem: Problem, response: int, l1_ratio: float) -> Vector:
    """From the alpha that zeroes every slope, down by three powers of ten."""
    steepest = np.abs(problem.targets[:, response] @ problem.root).max(initial=0.0)
    top = steepest / (problem.moments.weight * max(l1_ratio, 1e-3)) or 1.0
    return np.geomspace(top, top * _PATH_DEPTH, N_ALPHAS)


def lasso_path(
    problem: Problem, response: int, l1_ratio: float, alphas: Vector | None = None
) -> PenaltyPath:
    alphas = _grid(problem, response, l1_ratio) if alphas is None else alphas
    slopes = [optimum.point for optimum in _descend(problem, response, alphas, l1_ratio)]
    return PenaltyPath(alphas, np.array(slopes), None)


@dataclass(frozen=True)
class LassoPenalty(LinearMethod):
    alpha: float | str
    l1_ratio: float
    cv: int

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        how = ", chosen by cross-validation" if self.alpha == "cv" else ""
        penalty = penalty_sentence(fit, f"{how}, l1_ratio = {self.l1_ratio:g}")
        return [penalty, *super().describe(fit, layout)]

    def path(self, fit: RegressionFit, layout: Layout) -> tuple[PenaltyPath, Vector]:
        return self.paths(fit, layout)[0], fit.require_moments("has no path").sd[: layout.n_slopes]

    def paths(self, fit: RegressionFit, layout: Layout, alphas: Any = None) -> list[PenaltyPath]:
        """For each response, from the summary that a fit keeps."""
        problem = Problem(fit.require_moments("has no path"), layout)
        if alphas is not None:
            alphas = np.sort(finite_array("alphas", alphas).ravel())[::-1]
            checks.number("Each alpha", float(alphas.min(initial=0.0)))
        return [
            (alphas is None and response.path) or lasso_path(problem, at, self.l1_ratio, alphas)
            for at, response in enumerate(fit.responses)
        ]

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
            chosen = [self._cross_validate(problem, training, folds, at) for at in responses]
            return self._finish(problem, chosen)
        if previous is None and is_too_wide(source):
            wide = WideProblem.of(source)
            optima = [self._solve(wide, response, self.alpha) for response in responses]
            stats = [self._statistics(self.alpha, optimum) for optimum in optima]
            notices = [] if all(optimum.converged for optimum in optima) else [_UNVERIFIED]
            return wide.result([o.point for o in optima], stats, notices, _NO_INTERVALS)
        problem = self.summarised(source, previous)
        return self._finish(problem, [(self.alpha, None)] * len(responses))

    def _solve(self, problem: Problem | WideProblem, response: int, alpha: float) -> SparseOptimum:
        return next(_descend(problem, response, np.array([alpha]), self.l1_ratio))

    def _statistics(self, alpha: float, optimum: SparseOptimum) -> dict[str, float]:
        return {
            "alpha": float(alpha),
            "l1_ratio": float(self.l1_ratio),
            "n_nonzero": int(np.count_nonzero(optimum.point)),
            "optimality_gap": optimum.violations[-1],
            "n_iter": len(optimum.violations),
        }

    def _finish(
        self, problem: Problem, chosen: Sequence[tuple[float, PenaltyPath | None]]
    ) -> RegressionFit:
        responses, notices = [], []
        for response, (alpha, path) in enumerate(chosen):
            optimum = self._solve(problem, response, alpha)
            stats = self._statistics(alpha, optimum)
            stats["r_squared"] = problem.r_squared(response, problem.rss(response, optimum.point))
            if path is not None and path.errors is not None:
                stats["cv_rmse"] = math.sqrt(path.errors.min())
            centred = problem.centred(response, optimum.point)
            responses.append(problem.response(centred, stats, path=path))
            notices += [] if optimum.converged else [_UNVERIFIED]
        why = "The lasso has no evidence."
        return problem.result(responses, notices, no_intervals=_NO_INTERVALS, no_evidence=why)

    def _folds(self, source: Source, fold_of: Indices | None) -> list[Moments]:
        def of_block(block: Block) -> Indices:
            numbers = block.first + np.arange(len(block))
            return numbers % self.cv if fold_of is None else fold_of[numbers]

        count = self.cv if fold_of is None else int(fold_of.max()) + 1
        groups = summarise_groups(source.numbered(), count, of_block, lambda block, _: block)
        folds = [fold for fold in groups if fold is not None]
        if len(folds) < (self.cv if fold_of is None else 2):
            raise InputError(
                f"cv={self.cv} needs at least {self.cv} rows, and n_samples={len(folds)}."
            )
        return folds

    def _cross_validate(
        self, problem: Problem, training: list[Problem], folds: list[Moments], response: int
    ) -> tuple[float, PenaltyPath]:
        path = lasso_path(problem, response, self.l1_ratio)
        n_slopes = problem.layout.n_slopes
        errors = np.zeros(N_ALPHAS)
        for rest, fold in zip(training, folds, strict=True):
            contrast = np.zeros((len(fold.mean), N_ALPHAS))
            contrast[n_slopes + response] = -1.0
            for at, optimum in enumerate(_descend(rest, response, path.alphas, self.l1_ratio)):
                contrast[:n_slopes, at] = optimum.point
            gap = rest.moments.gap_to(fold) if problem.layout.intercept else fold.mean
            errors += (
                column_norms(fold.factor @ contrast) ** 2 + fold.weight * (gap @ contrast) ** 2
            )
        errors /= problem.moments.weight
        return float(path.alphas[np.argmin(errors)]), PenaltyPath(path.alphas, path.slopes, errors)
