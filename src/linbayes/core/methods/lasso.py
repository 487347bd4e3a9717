"""The lasso and the elastic net, which minimise RSS / 2N + alpha (r |β|₁ + (1 - r) |β|² / 2).

N is the total weight and r is `l1_ratio`, as in scikit-learn. A standardised penalty applies to
each slope times its column's sd, and its L2 part is divided by the response's sd, as in glmnet.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common import checks
from linbayes.common.arrays import Indices, Vector, finite_array
from linbayes.common.notices import Notice
from linbayes.core.fits.regression import PenaltyPath, RegressionFit
from linbayes.core.methods.lasso_path import (
    CrossValidation,
    ElasticNet,
    default_alphas,
    optima_along,
    slopes_along,
)
from linbayes.core.methods.penalty import (
    ChosenAlpha,
    PenalisedRegression,
    alpha_sentences,
    column_scales,
    repeats_in_wide_table,
)
from linbayes.core.solvers.l1 import SparseOptimum
from linbayes.core.solvers.limits import AT_LIMIT, INTERIOR
from linbayes.core.solvers.matrix_free import WideProblem, is_too_wide
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.fingerprints import Fingerprints, with_fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Groups, Moments, summarise_groups
from linbayes.errors import InputError

_NO_INTERVALS = 'The lasso gives point estimates only. For intervals, use model="bayes-linear".'
_UNVERIFIED = Notice("convergence", "The lasso stopped before its optimality conditions held.")


@dataclass(frozen=True)
class LassoPenalty(PenalisedRegression):
    """The lasso model, whose alpha is a number or else "cv", to choose it by cross-validation."""

    l1_ratio: float
    cv: int  # the number of folds

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        stats = [response.stats for response in fit.responses]
        how = "cross-validation" if self.alpha == "cv" else ""
        penalty = alpha_sentences(
            stats, layout, self.standardized, chosen_by=how, l1_ratio=self.l1_ratio
        )
        return [*penalty, *super().describe(fit, layout)]

    def path(self, fit: RegressionFit, layout: Layout) -> tuple[PenaltyPath, Vector]:
        """Return the first response's slopes along its path, and each column's sd."""
        return self.paths(fit, layout)[0], fit.require_moments("has no path").sd[: layout.n_slopes]

    def paths(
        self, fit: RegressionFit, layout: Layout, alphas: ArrayLike | None = None
    ) -> list[PenaltyPath]:
        """Return each response's slopes at falling alphas, from the summary that a fit keeps.

        Without `alphas`, a cross-validated fit gives the path that it searched.
        """
        problem = LeastSquaresProblem(fit.require_moments("has no path"), layout)
        if alphas is None:
            return [
                self._path(problem, response, None) if result.path is None else result.path
                for response, result in enumerate(fit.responses)
            ]
        falling = np.sort(finite_array("alphas", alphas).ravel())[::-1]
        checks.number("Each alpha", float(falling.min(initial=0.0)))
        return [self._path(problem, response, falling) for response in range(len(fit.responses))]

    def _path(
        self, problem: LeastSquaresProblem, response: int, alphas: Vector | None
    ) -> PenaltyPath:
        penalty = self._penalty(problem, response)
        alphas = default_alphas(problem, response, penalty) if alphas is None else alphas
        return PenaltyPath(alphas, slopes_along(problem, response, alphas, penalty), None)

    def _penalty(self, problem: LeastSquaresProblem | WideProblem, response: int) -> ElasticNet:
        """Return one response's penalty at an alpha of 1, standardised if that was asked for."""
        if not self.standardized:
            return ElasticNet(self.l1_ratio, np.ones(len(problem.centre)), 1.0)
        moments = problem.responses if isinstance(problem, WideProblem) else problem.moments
        response_sd = math.sqrt(problem.total_squares(response) / moments.weight)
        scales = column_scales(*problem.column_moments)
        return ElasticNet(self.l1_ratio, scales, response_sd if response_sd > 0 else 1.0)

    def has_leave_one_out(self) -> bool:
        return False

    def fit(
        self,
        source: Source,
        previous: RegressionFit | None = None,
        *,
        fold_of: Indices | None = None,
    ) -> RegressionFit:
        """Fit each response. `fold_of` gives each row's fold, in place of its number modulo cv."""
        if isinstance(self.alpha, str):
            if previous is not None:
                raise InputError('alpha="cv" needs all the rows at once. Refit, or fix alpha.')
            return self._fit_by_cross_validation(source, fold_of)
        if previous is None and is_too_wide(source):
            return self._fit_by_passes(source, self.alpha)
        given = [ChosenAlpha(self.alpha, None, INTERIOR)] * len(source.layout.outcomes)
        return self._fit_at(self.summarised(source, previous), given)

    def _fit_by_cross_validation(self, source: Source, fold_of: Indices | None) -> RegressionFit:
        """Choose an alpha for each response, and fit all the rows at it."""
        folds = self._folds(source, fold_of)
        problem = LeastSquaresProblem(reduce(Moments.merge, folds), source.layout, self.precisions)
        training = [
            LeastSquaresProblem(
                reduce(Moments.merge, folds[:held_out] + folds[held_out + 1 :]), source.layout
            )
            for held_out in range(len(folds))
        ]
        searches = (
            CrossValidation(problem, training, folds, response, self._penalty(problem, response))
            for response in range(len(source.layout.outcomes))
        )
        return self._fit_at(problem, [search.choose() for search in searches])

    def _fit_by_passes(self, source: Source, alpha: float) -> RegressionFit:
        """Fit a sparse design that is too wide to factorise."""
        wide = WideProblem.of(source)
        responses = range(len(source.layout.outcomes))
        optima = [self._solve(wide, response, alpha) for response in responses]
        stats = [self._statistics(alpha, optimum) for optimum in optima]
        notices = [] if all(optimum.converged for optimum in optima) else [_UNVERIFIED]
        return wide.result([optimum.point for optimum in optima], stats, notices, _NO_INTERVALS)

    def _solve(
        self, problem: LeastSquaresProblem | WideProblem, response: int, alpha: float
    ) -> SparseOptimum:
        penalty = self._penalty(problem, response)
        return next(optima_along(problem, response, np.array([alpha]), penalty))

    def _statistics(self, alpha: float, optimum: SparseOptimum) -> dict[str, float]:
        """Return the statistics that describe the penalty and the solver's work."""
        return {
            self.alpha_name: float(alpha),
            "l1_ratio": float(self.l1_ratio),
            "n_nonzero": int(np.count_nonzero(optimum.point)),
            "optimality_gap": optimum.violations[-1],
            "n_iter": len(optimum.violations),
        }

    def _fit_at(
        self, problem: LeastSquaresProblem, choices: Sequence[ChosenAlpha]
    ) -> RegressionFit:
        """Fit each response at its own alpha, from the summary of all the rows."""
        responses, notices = [], []
        for response, (alpha, path, limit) in enumerate(choices):
            optimum = self._solve(problem, response, alpha)
            stats = self._statistics(alpha, optimum)
            stats["r_squared"] = problem.r_squared(response, problem.rss(response, optimum.point))
            if path is not None and path.errors is not None:
                stats["cv_rmse"] = math.sqrt(path.errors.min())
                stats[AT_LIMIT] = limit
            centred = problem.centred(response, optimum.point)
            responses.append(problem.response(centred, stats, path=path))
            if not optimum.converged:
                notices.append(_UNVERIFIED)
        why = "The lasso has no evidence."
        return problem.result(responses, notices, no_intervals=_NO_INTERVALS, no_evidence=why)

    def _folds(self, source: Source, fold_of: Indices | None) -> list[Moments]:
        """Summarise each fold that has rows. In a wide table, a row's copies share its fold."""
        n_folds = self.cv if fold_of is None else int(fold_of.max()) + 1

        def summarise_folds(fold_of_rows: Callable[[Block], Indices], rows: Source) -> Groups:
            return summarise_groups(rows.numbered(), n_folds, fold_of_rows, lambda block, _: block)

        by_number = partial(_folds_by_number, n_folds, fold_of)
        groups, distinct = with_fingerprints(source, partial(summarise_folds, by_number))
        # A count stays in one fold as it is, so only copies in rows of their own matter here.
        repeated = repeats_in_wide_table(distinct, source.layout, precisions=True)
        if repeated is not None and fold_of is None and len(repeated) >= n_folds:
            with_copies = partial(_folds_of_copies, n_folds, source.layout, repeated)
            groups = summarise_folds(with_copies, source)
        folds = [fold for fold in groups if fold is not None]
        if len(folds) < (self.cv if fold_of is None else 2):
            raise InputError(
                f"cv={self.cv} needs at least {self.cv} rows, and n_samples={len(folds)}."
            )
        return folds


def _folds_by_number(n_folds: int, fold_of: Indices | None, block: Block) -> Indices:
    """Return each row's fold, by dealing the rows in turn or else by looking in `fold_of`."""
    numbers = block.first + np.arange(len(block))
    return numbers % n_folds if fold_of is None else fold_of[numbers]


def _folds_of_copies(n_folds: int, layout: Layout, repeated: Fingerprints, block: Block) -> Indices:
    """Return each row's fold, by dealing the distinct rows in turn, each with all its copies."""
    ranks = np.argsort(np.argsort(repeated.first_rows))
    return ranks[repeated.places(layout, block)] % n_folds
