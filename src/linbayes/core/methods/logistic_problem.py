"""Maximising the likelihood of some rows' classes, less a given penalty.

The objective is loss + (l1_ratio |β|₁ + (1 - l1_ratio) |β|² / 2) / C, where β holds the slopes.
This module chooses its coordinates and its solver, and turns the optimum into a fit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector, column_norms
from linbayes.common.notices import Notice, dependent_columns
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.history import History
from linbayes.core.fits.logistic import (
    gaussian_posterior,
    logistic_fit,
    too_wide,
    unordered_classes,
)
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.linalg.factor import damped_cholesky, invert, singular_decomposition
from linbayes.core.methods.logistic_statistics import likelihood_ratio_statistics, null_start
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.solvers.l1 import minimise_l1
from linbayes.core.solvers.likelihood import GlmLikelihood, needed_shift
from linbayes.core.solvers.logistic_path import LogisticPath, PenaltyChoice
from linbayes.core.solvers.newton import Optimum, newton, scaled_descent
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.problem import LeastSquaresProblem, undetermined
from linbayes.core.solvers.separation import reject_separation, typical_sizes
from linbayes.core.solvers.start import ClassTally, draw_sample, rough_start, sampled_start
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.class_folds import Folds
from linbayes.core.summaries.moments import MAX_COLUMNS, column_moments, summarise, without_response
from linbayes.errors import counted

_WIDEST_PENALISED_HESSIAN = 2000  # coefficients, past which BFGS is quicker than Newton's method
_ILL_CONDITIONED = 300.0  # a design's condition number, whose square the Hessian has
_SMALL_CELLS = 100_000  # of a design so small that rotating its rows costs nothing
_USUAL_STEPS = 14  # of Newton's; a fit that needs more is checked for separation
_MOST_NEWTON_STEPS = 200
_MOST_GRADIENT_STEPS = 10_000


@dataclass(frozen=True)
class _Setup:
    """The objective in the coordinates that a solver will use."""

    objective: Objective
    squares: Vector  # the weighted sum of squares of the column behind each coordinate
    design: LeastSquaresProblem | None = (
        None  # the columns' moments and span, where they were computed
    )


@dataclass(frozen=True)
class LogisticProblem:
    """Some rows, their family, a penalty and the solver's settings. An infinite C is no penalty."""

    source: Source
    tally: ClassTally
    family: Binomial | Softmax
    C: float
    l1_ratio: float
    solver: str
    tol: float
    max_iter: int | None

    @property
    def penalised(self) -> bool:
        return math.isfinite(self.C)

    def cross_validated(self, folds: Folds) -> PenaltyChoice:
        """Find the multiple of this penalty that has the least held-out log loss."""
        setup = self._centred_setup(*column_moments(self.source))
        gradient_scale = np.sqrt(setup.squares * self.tally.weights.min())
        path = LogisticPath(setup.objective, self.l1_ratio, setup.squares, gradient_scale, folds)
        return path.choose(self._start(setup))

    def fit(self) -> RegressionFit:
        """Solve by the method that suits the penalty and the width."""
        if self.l1_ratio:
            return self._fit_l1()
        source = self.source
        n_coefficients = self.family.n_predictors * (source.layout.n_slopes + 1)
        widest = MAX_COLUMNS
        if self.penalised and self.solver != "newton":
            widest = _WIDEST_PENALISED_HESSIAN
        if n_coefficients > widest:
            setup = self._centred_setup(*column_moments(source))
            optimum, history = self._descend(setup, memory=15)
            if not self.penalised:
                reject_separation(source, setup.objective.likelihood.shift)
            return self._result(setup, optimum, history, too_wide(n_coefficients))
        sample = draw_sample(source, self.tally) if self.solver == "auto" else None
        setup = self._well_conditioned_setup(sample)
        return self._result(setup, *self._by_newton(setup, sample))

    def _centred_setup(
        self,
        mean: Vector,
        sd: Vector,
        rotation: Matrix | None = None,
        *,
        only_far_columns: bool = False,
    ) -> _Setup:
        """Return the objective in centred columns, which may then be rotated.

        With `only_far_columns`, only the columns whose mean is over an sd from zero are centred.
        """
        layout = self.source.layout
        centre = mean if layout.intercept else np.zeros(len(mean))
        if (
            only_far_columns
        ):  # one wild value drags the mean far from the rows that the curvature rests on
            centre = np.where(np.abs(centre) > sd, centre, 0.0)
        shift = centre
        if rotation is None:
            shift = needed_shift(centre, sd, everything=not self.source.sparse)
        likelihood = GlmLikelihood(self.family, layout.names, centre, shift, rotation)
        n_predictors, width = likelihood.shape
        ridge = (1 - self.l1_ratio) / self.C * float(np.sum(self.family.coding[:, 0] ** 2))
        precision = np.tile(np.append(0.0, np.full(width - 1, ridge)), n_predictors)
        sizes = np.hypot(sd, mean - centre) if rotation is None else np.ones(width - 1)
        squares = np.tile(np.append(1.0, sizes**2), n_predictors) * self.tally.weights.sum()
        free = np.flatnonzero(np.tile(np.append(layout.intercept, sizes > 0), n_predictors))
        return _Setup(Objective(self.source, likelihood, free, precision[free]), squares[free])

    def _well_conditioned_setup(self, sample: Source | None) -> _Setup:
        """Return the objective in coordinates in which its Hessian is accurate.

        Rotating the rows keeps the Hessian's last digits, but doubles the time on large data. A
        sample of the rows can show that the plain columns will do.
        """
        source = self.source
        tolerated = _ILL_CONDITIONED
        if sample is not None:
            tolerated *= 10
        elif self.tally.rows.sum() * source.layout.n_slopes < _SMALL_CELLS and self.solver != "gd":
            tolerated /= 10  # gradient descent is left out, as a rotation changes its path

        def design_of(rows: Source) -> LeastSquaresProblem:
            return LeastSquaresProblem(summarise(rows.map(without_response)), source.layout)

        def is_plain(design: LeastSquaresProblem) -> bool:
            return design.span.directions is None and design.span.condition < tolerated

        design = design_of(sample or source)
        if sample is not None and not is_plain(design):
            design = design_of(source)
        mean, sd = design.moments.mean, design.moments.sd
        root = design.root
        if is_plain(design) or (self.penalised and (source.sparse or len(root) < len(sd))):
            return replace(
                self._centred_setup(mean, sd, only_far_columns=self.solver != "gd"), design=design
            )
        root_weight = math.sqrt(design.moments.weight)
        if self.penalised:  # only an orthogonal rotation leaves the penalty as it is
            rotation = singular_decomposition(root)[2]
        else:
            rotation = design.span.basis * root_weight
        rotated = self._centred_setup(mean, sd, rotation).objective
        n_predictors = self.family.n_predictors
        objective = rotated
        if source.sparse:  # rotating the rows would fill them in
            plain = self._centred_setup(mean, sd).objective.likelihood
            coordinates = for_each_predictor(_with_intercept(rotation), n_predictors)
            objective = Objective(
                source, plain, rotated.pull_back(coordinates.T).T, rotated.precision
            )
        squares = np.tile(np.append(root_weight, column_norms(root @ rotation)) ** 2, n_predictors)
        return _Setup(objective, rotated.pull_back(squares), design)

    def _start(self, setup: _Setup) -> Vector:
        return null_start(setup.objective, self.family, self.tally)

    def _descend(self, setup: _Setup, memory: int) -> tuple[Optimum, History]:
        """Minimise from gradients alone: by BFGS, unless gradient descent was asked for."""
        history = History()
        optimum = scaled_descent(
            setup.objective,
            self._start(setup),
            history,
            self.tol,
            self.max_iter or _MOST_GRADIENT_STEPS,
            squares=setup.squares,
            memory=0 if self.solver == "gd" else memory,
        )
        return optimum, history

    def _by_newton(self, setup: _Setup, sample: Source | None) -> tuple[Optimum, History]:
        """Finish by Newton's method from the best cheap start, and refuse separated classes."""
        objective = setup.objective
        steps = self.max_iter or _MOST_NEWTON_STEPS
        point = self._start(setup)
        tol = self.tol
        history = History()
        if self.solver == "gd":
            # Its own measure of progress is rough, so Newton's decrement judges its last point.
            descended, descent = self._descend(setup, memory=0)
            point = descended.point
            history = History(descent.objective[:-1], descent.decrement[:-1])
            steps = 0
            tol = max(tol, min(1e3 * tol, 1e-4))
        elif sample is not None:
            point, tol = sampled_start(
                objective, point, sample, setup.squares, self.tally, history, tol, steps
            )
        elif self.solver == "auto" and self.family.many_classes:
            point = rough_start(objective, point, history, tol, steps)
        steps -= len(history.objective)
        first_steps = steps if self.penalised else min(steps, _USUAL_STEPS)
        optimum = newton(objective, point, history, tol, first_steps)
        if self.penalised or _clearly_finite(optimum, setup, self.tally, history):
            return optimum, history
        reject_separation(objective.source, objective.likelihood.shift)
        if not optimum.converged and steps > first_steps:
            optimum = newton(objective, optimum.point, history, tol, steps - first_steps)
        return optimum, history

    def _fit_l1(self) -> RegressionFit:
        """Fit under a penalty that has an L1 part, which gives no covariance."""
        setup = self._centred_setup(*column_moments(self.source), only_far_columns=True)
        objective = setup.objective
        n_predictors, width = objective.likelihood.shape
        weights = self.tally.weights
        typical = np.append(1.0, typical_sizes(self.source, objective.likelihood.shift))
        typical_squares = objective.pull_back(np.tile(typical**2, n_predictors)) * weights.sum()
        is_slope = objective.coordinates % width > 0
        minimum = minimise_l1(
            objective,
            np.where(is_slope, self.l1_ratio / self.C, 0.0),
            self._start(setup),
            np.sqrt(np.minimum(setup.squares, 100 * typical_squares) * weights.min()),
            tol=self.tol / 10,
            max_iter=self.max_iter or _MOST_NEWTON_STEPS,
        )
        optimum = Optimum(minimum.point, objective.at(minimum.point), None, minimum.converged)
        why = 'An L1 penalty gives point estimates only. For intervals, use model="bayes-logistic".'
        return self._result(setup, optimum, History(minimum.objectives, minimum.violations), why)

    def _covariance_root(self, objective: Objective, optimum: Optimum) -> Matrix | None:
        """Return a root of the inverse of the expected information, as in R's `glm`.

        Under the logit link that is the Hessian, which Newton's method has factored already.
        """
        if (factor := optimum.factor) is None:
            return None
        if (family := self.family.at(None, "expected")) is not self.family:
            expected = replace(objective, likelihood=replace(objective.likelihood, family=family))
            factor = damped_cholesky(np.asarray(expected.at(optimum.point, hessian=True).hessian))
        return objective.push_forward(invert(factor))

    def _result(
        self, setup: _Setup, optimum: Optimum, history: History, no_intervals: str | None = None
    ) -> RegressionFit:
        """Return the fit at an optimum, in the columns as they were before any rotation."""
        layout = self.source.layout
        likelihood = setup.objective.likelihood
        centred = setup.objective.coefficients(optimum.point)
        root = self._covariance_root(setup.objective, optimum)
        if likelihood.rotation is not None:
            back = _with_intercept(likelihood.rotation)
            centred = centred @ back.T
            root = None if root is None else for_each_predictor(back, len(centred)) @ root
        if self.l1_ratio and len(centred) > 1:  # the classes' intercepts are made to sum to 0
            centred[:, 0] -= (centred[:, 0] - centred[:, 1:] @ likelihood.centre).mean()
        notices = history.notices(optimum.converged)
        design = setup.design
        unknown = np.zeros(0, np.intp)
        if not self.penalised and design and design.span.directions is not None:
            unknown = undetermined(design)
            notices.append(dependent_columns(np.array(layout.names)[design.span.dependent]))
        weight = float(self.tally.weights.sum())
        n_rows = int(self.tally.rows.sum())
        if not self.penalised and weight <= len(optimum.point) and weight < n_rows:
            root = None
            no_intervals = (
                f"Weights are counts, and these total {counted(weight, 'row')}: too few for "
                "inference. Scale them to add up to the number of observations."
            )
            notices.append(Notice("data", no_intervals, "small weights"))
        outcome = unordered_classes(
            self.family.coding,
            class_weights=self.tally.weights,
            predictive="plugin",
            history=history,
            converged=optimum.converged,
            undetermined=unknown,
        )
        stats = likelihood_ratio_statistics(
            self.source,
            self.family,
            self.tally,
            -optimum.evaluation.loss,
            # Counting parameters means nothing once a penalty holds them back.
            math.nan if self.penalised else len(optimum.point),
            intercept=design.spans_constant if design else layout.intercept,
        )
        return logistic_fit(
            layout,
            outcome,
            likelihood.centre,
            centred,
            gaussian_posterior(root),
            stats | {"n_iter": history.n_iter},
            link=self.family.link,
            method="penalised likelihood" if self.penalised else "maximum likelihood",
            null_space=design.null_space if design and len(unknown) else None,
            n_rows=n_rows,
            notices=tuple(notices),
            no_intervals=no_intervals,
            classical=True,
        )


def _with_intercept(rotation: Matrix) -> Matrix:
    """Extend a rotation of the slopes to [value at the centre, slopes]."""
    padded = np.pad(rotation, ((1, 0), (1, 0)))
    padded[0, 0] = 1.0
    return padded


def _clearly_finite(optimum: Optimum, setup: _Setup, tally: ClassTally, history: History) -> bool:
    """Say whether the optimum rules out separation, so that no linear program need look for it.

    Under separation and the logit link, some row's η has a variance of at least 1 / (gᵀH⁻¹g). A
    link with lighter tails weakens that bound, but its variances are as vast.
    """
    if not optimum.converged or optimum.factor is None or setup.design is None:
        return False
    likelihood = setup.objective.likelihood
    weight = tally.weights.sum()
    rows = setup.design.root
    if likelihood.rotation is not None:
        rows = rows @ likelihood.rotation
    root = setup.objective.push_forward(invert(optimum.factor)).reshape(*likelihood.shape, -1)
    # Summed over the rows. Separation leaves at least 1e13, even where rounding hides the rest.
    variance = float(weight * np.sum(root[:, 0] ** 2) + np.sum((rows @ root[:, 1:]) ** 2))
    gain = history.decrement[-1] ** 2 * optimum.evaluation.value
    return variance < 1e8 and variance * gain < 1e-3 * weight / tally.rows.sum()
