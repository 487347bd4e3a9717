"""Logistic regression by maximum likelihood, plain or with an L2, L1 or elastic-net penalty."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import chdtrc, xlogy

from linbayes.core.common.notices import Notice, dependent_columns
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import Softmax, class_family
from linbayes.core.fits.classes import gaussian_root
from linbayes.core.fits.history import History
from linbayes.core.fits.logistic import (
    gaussian_posterior,
    logistic_fit,
    raw_coefficients,
    too_wide,
    unordered_classes,
)
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, column_norms, is_sparse
from linbayes.core.linalg.factor import invert, singular_decomposition
from linbayes.core.methods.classes import classes_fit, classes_model, needs_stacking
from linbayes.core.methods.laplace import estimated_scale_sentences, with_errors
from linbayes.core.methods.method import (
    ClassMethod,
    require_two_classes,
)
from linbayes.core.methods.penalty import (
    choice_sentences,
    column_scales,
    is_standardized,
    penalty_name,
    repeats_in_wide_table,
)
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.solvers.l1 import minimise_l1
from linbayes.core.solvers.likelihood import Likelihood, needed_shift
from linbayes.core.solvers.limits import AT_LIMIT
from linbayes.core.solvers.logistic_path import Choice, LogisticPath
from linbayes.core.solvers.newton import Optimum, newton, scaled_descent
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.problem import Problem, undetermined
from linbayes.core.solvers.separation import reject_separation, typical_sizes
from linbayes.core.solvers.start import Tally, draw_sample, mean_offset, rough_start, sampled_start
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.class_folds import Folds, class_folds, given_folds
from linbayes.core.summaries.fingerprints import fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import MAX_COLUMNS, column_moments, summarise, without_response
from linbayes.errors import InputError, counted, quoted

_WIDEST_PENALISED_HESSIAN = 2000
_ILL_CONDITIONED = 300.0
_SMALL_CELLS = 100_000
_FOLDS = 5
_USUAL_STEPS = 14  # Newton steps; a fit that needs more is checked for separation


def odds_sentence(layout: Layout, *, own_scores: bool = False) -> str:
    first, second, *_ = map(quoted, layout.outcomes)
    if len(layout.outcomes) == 2:
        return f"The event is {second}: coefficients are log odds of {second} against {first}."
    if own_scores:
        return "Coefficients are each class's own score."
    offset = " The offset is added to each." if layout.offset else ""
    return f"Coefficients are log odds of each class against {first}.{offset}"


@dataclass(frozen=True)
class _Setup:
    objective: Objective
    squares: Vector  # of the column behind each coordinate
    design: Problem | None = None


@dataclass(frozen=True)
class Logistic(ClassMethod[RegressionFit]):
    C: float | str
    cv: int | None
    standardize: bool | None
    l1_ratio: float
    solver: str
    tol: float
    max_iter: int | None

    with_scales = ("bayes-logistic",)

    def takes_scales(self) -> bool:
        return not self.penalised

    def require_terms(self, layout: Layout) -> None:
        if self.penalised and needs_stacking(layout):
            raise InputError(
                "With a penalty, logistic takes no groups or smooths, nor an offset with more than "
                "two classes. Drop C, or use bayes-logistic."
            )
        super().require_terms(layout)

    @property
    def sandwiched(self) -> bool:
        return super().sandwiched and not self.penalised

    def __post_init__(self) -> None:
        if self.l1_ratio and not self.penalised:
            raise InputError(
                "l1_ratio divides a penalty between L1 and L2, so it needs a finite C."
            )
        if self.standardize and not self.penalised:
            raise InputError('standardize is about a penalty, so it needs a finite C, or C="cv".')
        if self.cv is not None and self.C != "cv":
            raise InputError('Unless C is "cv", the logistic model has no option "cv".')
        if self.penalised and self.asks_for_sandwich:
            raise InputError("Robust and clustered errors are for a fit with no penalty. Drop C.")
        if self.l1_ratio and self.solver == "gd":
            raise InputError('An L1 penalty has no gradient at zero. Use solver="auto".')

    @property
    def penalised(self) -> bool:
        return math.inf != self.C

    @property
    def standardized(self) -> bool:
        return is_standardized(self.standardize, self.C)

    def centres_powers(self, layout: Layout) -> bool:
        return not self.penalised

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        if fit.scales is not None:
            scales = estimated_scale_sentences(fit, layout)
            return [odds_sentence(layout), *scales]
        stats = fit.responses[0].stats
        name = {0.0: "L2", 1.0: "L1"}.get(
            self.l1_ratio, f"elastic net, l1_ratio = {self.l1_ratio:g}"
        )
        penalty, choice = "none (maximum likelihood)", []
        if self.penalised:
            key = penalty_name("C", self.standardized)
            penalty = f"{name}, {key} = {stats.get(key, self.C):g}"
        if self.C == "cv":
            penalty += ", chosen by cross-validated log loss"
            ratio = {"l1_ratio": self.l1_ratio} if self.l1_ratio else {}
            choice = choice_sentences(stats, "C", self.standardized, "", **ratio)
        ending = "Converged" if fit.classes.converged else "Did not converge"
        steps = counted(stats["n_iter"], "iteration")
        return [
            odds_sentence(layout, own_scores=fit.n_predictors == len(layout.outcomes)),
            f"Penalty: {penalty}. {ending} in {steps}.",
            *choice,
        ]

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        size = (len(layout.outcomes) - 1) * (layout.n_slopes + 1)
        dense = size <= MAX_COLUMNS and (not self.penalised or self.solver == "newton")
        return size**2 if dense else 0

    def fit(
        self,
        source: Source,
        previous: RegressionFit | None = None,
        *,
        fold_of: Indices | None = None,
    ) -> Any:
        """Fit the rows. For C="cv", `fold_of` gives each row's fold, in place of dealing them."""
        if previous is not None:
            raise InputError(
                "A logistic fit keeps no summary of its rows, so it can't be updated. Refit on "
                'all the rows, or use model="bayes-logistic".'
            )
        source = source.kept()
        tally = Tally.of(source)
        require_two_classes(source, tally)
        if needs_stacking(source.layout):
            model = classes_model(source, None, "laplace", flat=True)
            maximum = model.maximum(errors=self.errors)
            fit = with_errors(model.estimated(self.name, maximum), self.errors)
            return classes_fit(fit, model.stacking, tally.weights, "quadrature")
        if not self.standardized:
            return self._fit_columns(source, tally, fold_of)
        scales = column_scales(*column_moments(source))
        standardized = source.map(partial(_divided, scales)).kept()
        fit = self._fit_columns(standardized, tally, fold_of)
        return _in_original_units(fit, source.layout, scales)

    def _fit_columns(self, source: Source, tally: Tally, fold_of: Indices | None) -> RegressionFit:
        """Fit with the penalty on the columns as they are here, and report that penalty."""
        key = penalty_name("C", self.standardized)
        if self.C != "cv":
            fit = self._fit_given(source, tally)
            return fit.with_statistics([{key: float(self.C)}]) if self.standardized else fit
        if fold_of is None:
            repeated = repeats_in_wide_table(fingerprints(source), source.layout, precisions=False)
            folds = class_folds(source, self.cv or _FOLDS, repeated)
        else:
            folds = given_folds(source, fold_of)
        choice = replace(self, C=1.0, cv=None)._cross_validate(source, tally, folds)
        chosen = 1 / choice.best.strength
        stats = {
            key: chosen,
            "cv_log_loss": choice.best.loss,
            AT_LIMIT: choice.limit,
        }
        return replace(self, C=chosen, cv=None)._fit_given(source, tally).with_statistics([stats])

    def _cross_validate(self, source: Source, tally: Tally, folds: Folds) -> Choice:
        """Search the multiples of this method's penalty."""
        setup = self._plain_setup(source, tally, *column_moments(source))
        scale = np.sqrt(setup.squares * tally.weights.min())
        path = LogisticPath(setup.objective, self.l1_ratio, setup.squares, scale, folds)
        return path.choose(self._start(setup.objective, tally))

    def _fit_given(self, source: Source, tally: Tally) -> RegressionFit:
        history = History()
        size = (len(tally.rows) - 1) * (source.layout.n_slopes + 1)
        widest = MAX_COLUMNS
        if self.penalised and self.solver != "newton":
            widest = _WIDEST_PENALISED_HESSIAN
        if self.l1_ratio:
            return self._fit_l1(source, tally)
        if size > widest:
            setup = self._plain_setup(source, tally, *column_moments(source))
            optimum = self._descend(setup, tally, history, memory=15)
            if not self.penalised:
                reject_separation(source, setup.objective.likelihood.shift)
            return self._result(setup, tally, optimum, history, too_wide(size))
        sample = draw_sample(source, tally) if self.solver == "auto" else None
        setup = self._factored_setup(source, sample, tally)
        return self._result(setup, tally, self._solve(setup, sample, tally, history), history)

    def _family(self, tally: Tally) -> Binomial | Softmax:
        # An L1 penalty changes under a rotation of the classes, so each class keeps its own.
        own = self.l1_ratio and len(tally.rows) > 2
        return Softmax(np.eye(len(tally.rows))) if own else class_family(len(tally.rows))

    def _plain_setup(
        self,
        source: Source,
        tally: Tally,
        mean: Vector,
        sd: Vector,
        rotation: Matrix | None = None,
        *,
        exact: bool = False,
    ) -> _Setup:
        layout, family = source.layout, self._family(tally)
        centre = mean if layout.intercept else np.zeros(len(mean))
        if exact:  # one wild value drags the mean far from the rows that the curvature rests on
            centre = np.where(np.abs(centre) > sd, centre, 0.0)
        shift = centre
        if rotation is None:
            shift = needed_shift(centre, sd, everything=not source.sparse)
        likelihood = Likelihood(family, layout.names, centre, shift, rotation)
        n_predictors, size = likelihood.shape
        ridge = (1 - self.l1_ratio) / float(self.C) * float(np.sum(family.coding[:, 0] ** 2))
        precision = np.tile(np.append(0.0, np.full(size - 1, ridge)), n_predictors)
        spread = np.hypot(sd, mean - centre) if rotation is None else np.ones(size - 1)
        squares = np.tile(np.append(1.0, spread**2), n_predictors) * tally.weights.sum()
        free = np.flatnonzero(np.tile(np.append(layout.intercept, spread > 0), n_predictors))
        return _Setup(Objective(source, likelihood, free, precision[free]), squares[free])

    def _factored_setup(self, source: Source, sample: Source | None, tally: Tally) -> _Setup:
        """Coordinates in which the Hessian is accurate. A sample can show that any will do."""

        # Rotating rows keeps the Hessian's last digits, but doubles the time on large data.
        tolerated = _ILL_CONDITIONED
        if sample is not None:
            tolerated *= 10
        elif tally.rows.sum() * source.layout.n_slopes < _SMALL_CELLS and self.solver != "gd":
            tolerated /= 10  # gradient descent is left out, as a rotation changes its path

        def design_of(rows: Source) -> Problem:
            return Problem(summarise(rows.map(without_response)), source.layout)

        def is_plain(design: Problem) -> bool:
            return design.span.directions is None and design.span.condition < tolerated

        design = design_of(sample or source)
        if sample is not None and not is_plain(design):
            design = design_of(source)
        mean, sd, root = design.moments.mean, design.moments.sd, design.root
        if is_plain(design) or (self.penalised and (source.sparse or len(root) < len(sd))):
            return replace(
                self._plain_setup(source, tally, mean, sd, exact=self.solver != "gd"), design=design
            )
        size = math.sqrt(design.moments.weight)
        rotation = singular_decomposition(root)[2] if self.penalised else design.span.basis * size
        setup = self._plain_setup(source, tally, mean, sd, rotation)
        objective, n_predictors = setup.objective, len(tally.rows) - 1
        if source.sparse:  # rotating the rows would fill them in
            plain = self._plain_setup(source, tally, mean, sd).objective.likelihood
            coordinates = for_each_predictor(_with_intercept(rotation), n_predictors)
            objective = Objective(
                source, plain, objective.pull_back(coordinates.T).T, objective.precision
            )
        squares = np.tile(np.append(size, column_norms(root @ rotation)) ** 2, n_predictors)
        return _Setup(objective, setup.objective.pull_back(squares), design)

    def _start(self, objective: Objective, tally: Tally) -> Vector:
        """The best fit with no slopes."""
        coefficients, coding = np.zeros(objective.likelihood.shape), self._family(tally).coding
        log_weights = np.log(tally.weights)
        if len(coding) == 2:
            coefficients[0, 0] = log_weights[1] - log_weights[0] - mean_offset(objective.source)
        else:
            coefficients[:, 0] = (
                (log_weights - log_weights.mean()) @ coding / column_norms(coding) ** 2
            )
        return objective.pull_back(coefficients.ravel())

    def _descend(self, setup: _Setup, tally: Tally, history: History, memory: int) -> Optimum:
        return scaled_descent(
            setup.objective,
            self._start(setup.objective, tally),
            history,
            self.tol,
            self.max_iter or 10_000,
            squares=setup.squares,
            memory=0 if self.solver == "gd" else memory,
        )

    def _solve(
        self, setup: _Setup, sample: Source | None, tally: Tally, history: History
    ) -> Optimum:
        objective, steps = setup.objective, self.max_iter or 200
        point, tol = self._start(objective, tally), self.tol
        if self.solver == "gd":
            # Its own measure of progress is rough, so the true decrement has the last word.
            point, steps = self._descend(setup, tally, history, memory=0).point, 0
            history.objective.pop(), history.decrement.pop()
            tol = max(tol, min(1e3 * tol, 1e-4))
        elif sample is not None:
            point, tol = sampled_start(
                objective, point, sample, setup.squares, tally, history, tol, steps
            )
        elif self.solver == "auto" and objective.likelihood.family.many_classes:
            point = rough_start(objective, point, history, tol, steps)
        steps -= len(history.objective)
        first = steps if self.penalised else min(steps, _USUAL_STEPS)
        optimum = newton(objective, point, history, tol, first)
        if self.penalised or _clearly_finite(optimum, setup, tally, history):
            return optimum
        reject_separation(objective.source, objective.likelihood.shift)
        if optimum.converged or steps <= first:
            return optimum
        return newton(objective, optimum.point, history, tol, steps - first)

    def _fit_l1(self, source: Source, tally: Tally) -> RegressionFit:
        setup = self._plain_setup(source, tally, *column_moments(source), exact=True)
        objective, likelihood = setup.objective, setup.objective.likelihood
        typical = np.append(1.0, typical_sizes(source, likelihood.shift))
        squares = (
            objective.pull_back(np.tile(typical**2, likelihood.shape[0])) * tally.weights.sum()
        )
        is_slope = objective.coordinates % objective.likelihood.shape[1] > 0
        found = minimise_l1(
            objective,
            np.where(is_slope, self.l1_ratio / float(self.C), 0.0),
            self._start(objective, tally),
            np.sqrt(np.minimum(setup.squares, 100 * squares) * tally.weights.min()),
            tol=self.tol / 10,
            max_iter=self.max_iter or 200,
        )
        optimum = Optimum(found.point, objective.at(found.point), None, found.converged)
        why = 'An L1 penalty gives point estimates only. For intervals, use model="bayes-logistic".'
        return self._result(setup, tally, optimum, History(found.objectives, found.violations), why)

    def _result(
        self,
        setup: _Setup,
        tally: Tally,
        optimum: Optimum,
        history: History,
        no_intervals: str | None = None,
    ) -> RegressionFit:
        objective, likelihood = setup.objective, setup.objective.likelihood
        centred = objective.coefficients(optimum.point)
        root = None if optimum.factor is None else objective.push_forward(invert(optimum.factor))
        if likelihood.rotation is not None:
            back = _with_intercept(likelihood.rotation)
            centred = centred @ back.T
            root = None if root is None else for_each_predictor(back, len(centred)) @ root
        if self.l1_ratio and len(centred) > 1:  # the classes' intercepts are made to sum to 0
            centred[:, 0] -= (centred[:, 0] - centred[:, 1:] @ likelihood.centre).mean()
        notices = history.notices(optimum.converged)
        layout, unknown = objective.source.layout, np.zeros(0, np.intp)
        if not self.penalised and setup.design and setup.design.span.directions is not None:
            unknown = undetermined(setup.design)
            notices.append(dependent_columns(np.array(layout.names)[setup.design.span.dependent]))
        constant = setup.design.spans_constant if setup.design else layout.intercept
        weight, n_rows = float(tally.weights.sum()), int(tally.rows.sum())
        if not self.penalised and weight <= len(optimum.point) and weight < n_rows:
            root = None
            no_intervals = (
                f"Weights are counts, and these total {counted(weight, 'row')}: too few for "
                "inference. Scale them to add up to the number of observations."
            )
            notices.append(Notice("data", no_intervals))
        outcome = unordered_classes(
            self._family(tally).coding,
            class_weights=tally.weights,
            predictive="plugin",
            history=history,
            converged=optimum.converged,
            undetermined=unknown,
        )
        stats = self._statistics(objective.source, optimum, tally, constant)
        return logistic_fit(
            layout,
            outcome,
            likelihood.centre,
            centred,
            gaussian_posterior(root),
            stats | {"n_iter": history.n_iter},
            method="penalised likelihood" if self.penalised else "maximum likelihood",
            null_space=setup.design.null_space if setup.design and len(unknown) else None,
            n_rows=n_rows,
            notices=tuple(notices),
            no_intervals=no_intervals,
            classical=True,
        )

    def _statistics(
        self, source: Source, optimum: Optimum, tally: Tally, intercept: bool
    ) -> dict[str, float]:
        weight, n_classes = float(tally.weights.sum()), len(tally.weights)
        log_likelihood = -optimum.found.loss
        shares = tally.weights / weight if intercept else np.full(n_classes, 1 / n_classes)
        null = float(xlogy(tally.weights, shares).sum())
        if source.layout.offset:
            nothing = Likelihood(Binomial(), (), np.zeros(0), np.zeros(0))
            bare = Objective(
                source.map(_without_columns),
                nothing,
                np.arange(intercept),
                np.zeros(int(intercept)),
            )
            start = self._start(replace(bare, source=source), tally)
            null = -newton(bare, start, History(), 1e-9, 200).found.loss
        # Counting parameters means nothing once a penalty holds them back.
        size = math.nan if self.penalised else len(optimum.point)
        dof = size - (n_classes - 1) if intercept else size
        statistic = max(2 * (log_likelihood - null), 0.0) if dof > 0 else math.nan
        return {
            "log_likelihood": log_likelihood,
            "null_log_likelihood": null,
            "pseudo_r_squared": 1 - log_likelihood / null,
            "lr_statistic": statistic,
            "lr_df": dof,
            "lr_p_value": float(chdtrc(dof, statistic)),
            "aic": 2 * size - 2 * log_likelihood,
            "bic": math.log(weight) * size - 2 * log_likelihood,
        }


def _divided(scales: Vector, block: Block) -> Block:
    x = block.read()
    if is_sparse(x):
        x = type(x)((x.data / scales[x.indices], x.indices, x.indptr), shape=x.shape)
    else:
        x = x / scales
    return replace(block, x=x, rows=None)


def _in_original_units(fit: RegressionFit, layout: Layout, scales: Vector) -> RegressionFit:
    """Convert a fit to columns that were divided by these scales."""
    (response,) = fit.responses
    divisors = np.tile(np.append(1.0, scales), fit.n_predictors)
    centre = fit.centre * divisors[1:]
    centred = response.centred / divisors
    root = None if response.posterior is None else gaussian_root(fit) / divisors[:, None]
    response = replace(
        response,
        centred=centred,
        coefficients=raw_coefficients(layout, centre, centred),
        posterior=gaussian_posterior(root),
    )
    return replace(fit, centre=centre, responses=(response,))


def _without_columns(block: Block) -> Block:
    return replace(block, x=np.zeros((len(block), 0)), rows=None)


def _with_intercept(rotation: Matrix) -> Matrix:
    padded = np.pad(rotation, ((1, 0), (1, 0)))
    padded[0, 0] = 1.0
    return padded


def _clearly_finite(optimum: Optimum, setup: _Setup, tally: Tally, history: History) -> bool:
    """Under separation, some row's η has a variance of at least 1 / (g·H⁻¹g)."""
    if not optimum.converged or optimum.factor is None or setup.design is None:
        return False
    likelihood, weight = setup.objective.likelihood, tally.weights.sum()
    rows = (
        setup.design.root
        if likelihood.rotation is None
        else setup.design.root @ likelihood.rotation
    )
    root = setup.objective.push_forward(invert(optimum.factor)).reshape(*likelihood.shape, -1)
    # Summed over the rows. Separation leaves at least 1e13, even where rounding hides the rest.
    variance = float(weight * np.sum(root[:, 0] ** 2) + np.sum((rows @ root[:, 1:]) ** 2))
    gain = history.decrement[-1] ** 2 * optimum.found.value
    return variance < 1e8 and variance * gain < 1e-3 * weight / tally.rows.sum()
