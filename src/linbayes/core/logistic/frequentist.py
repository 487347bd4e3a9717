"""Logistic regression by maximum likelihood, plain or with an L2, L1 or elastic-net penalty."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc, xlogy

from linbayes.core import checks
from linbayes.core.arrays import Indices, Matrix, Vector, column_norms, row_squares
from linbayes.core.blocks import Source
from linbayes.core.factor import invert, singular_decomposition
from linbayes.core.l1 import minimise_l1
from linbayes.core.linear.problem import Problem
from linbayes.core.logistic.fit import LogisticFit, convergence_notices, too_wide
from linbayes.core.logistic.likelihood import Likelihood, needed_shift
from linbayes.core.logistic.objective import Objective
from linbayes.core.logistic.scores import class_coding, for_each_score
from linbayes.core.logistic.separation import reject_separation, typical_sizes
from linbayes.core.logistic.solvers import History, Optimum, newton, scaled_descent
from linbayes.core.logistic.start import Tally, draw_sample, sampled_start
from linbayes.core.moments import MAX_COLUMNS, column_moments, summarise, without_response
from linbayes.core.notices import Notice, dependent_columns
from linbayes.core.span import OUTSIDE
from linbayes.errors import InputError, counted, quoted

_WIDEST_PENALISED_HESSIAN = 2000
_ILL_CONDITIONED = 300.0
_USUAL_STEPS = 14  # Newton steps; a fit that needs more is checked for separation


def require_two_classes(source: Source, tally: Tally) -> None:
    present = np.flatnonzero(tally.weights)
    if len(present) < 2:
        raise InputError(
            f"The response has only one class, {quoted(source.layout.outcomes[present[0]])}, "
            "among the rows used. A classifier needs at least two."
        )


@dataclass(frozen=True)
class _Setup:
    objective: Objective
    squares: Vector  # of the column behind each coordinate
    design: Problem | None = None


@dataclass(frozen=True)
class Logistic:
    C: float = math.inf
    l1_ratio: float = 0.0
    solver: str = "auto"
    tol: float = 1e-9
    max_iter: int | None = None

    def __post_init__(self) -> None:
        checks.number("C", self.C, strict=True, infinite=True)
        checks.number("l1_ratio", self.l1_ratio, high=1.0)
        checks.choice("solver", self.solver, ("auto", "newton", "gd"))
        checks.number("tol", self.tol, high=1.0)
        if self.max_iter is not None:
            checks.whole_number("max_iter", self.max_iter)
        if self.l1_ratio and not self.penalised:
            raise InputError(
                "l1_ratio divides a penalty between L1 and L2, so it needs a finite C."
            )
        if self.l1_ratio and self.solver == "gd":
            raise InputError('An L1 penalty has no gradient at zero. Use solver="auto".')

    @property
    def penalised(self) -> bool:
        return math.isfinite(self.C)

    def fit(self, source: Source, previous: LogisticFit | None = None) -> LogisticFit:
        if previous is not None:
            raise InputError(
                "A logistic fit keeps no summary of its rows, so it can't be updated. Refit on "
                'all the rows, or use model="bayes-logistic".'
            )
        source = source.kept()
        tally, history = Tally.of(source), History()
        require_two_classes(source, tally)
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
        layout, n_classes = source.layout, len(tally.rows)
        # An L1 penalty on class scores changes under rotation, so each class keeps its own.
        coding = np.eye(n_classes) if self.l1_ratio and n_classes > 2 else class_coding(n_classes)
        centre = mean * layout.intercept
        if exact:  # one wild value drags the mean far from the rows that the curvature rests on
            centre = np.where(np.abs(centre) > sd, centre, 0.0)
        shift = centre
        if rotation is None:
            shift = needed_shift(centre, sd, everything=not source.sparse)
        likelihood = Likelihood(source, coding, centre, shift, rotation)
        n_scores, size = likelihood.shape
        ridge = (1 - self.l1_ratio) / self.C * float(coding[:, 0] @ coding[:, 0])
        precision = np.tile(np.append(0.0, np.full(size - 1, ridge)), n_scores)
        spread = np.hypot(sd, mean - centre) if rotation is None else np.ones(size - 1)
        squares = np.tile(np.append(1.0, spread**2), n_scores) * tally.weights.sum()
        free = np.flatnonzero(np.tile(np.append(layout.intercept, spread > 0), n_scores))
        return _Setup(Objective(likelihood, free, precision[free]), squares[free])

    def _factored_setup(self, source: Source, sample: Source | None, tally: Tally) -> _Setup:
        """Coordinates in which the Hessian is accurate. A sample can show that any will do."""

        # Rotating rows keeps the Hessian's last digits, but doubles the time on large data.
        tolerated = _ILL_CONDITIONED * (1 if sample is None else 10)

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
        objective, n_scores = setup.objective, len(tally.rows) - 1
        if source.sparse:  # rotating the rows would fill them in
            plain = self._plain_setup(source, tally, mean, sd).objective.likelihood
            chart = for_each_score(_with_intercept(rotation), n_scores)
            objective = Objective(plain, objective.pull(chart.T).T, objective.precision)
        squares = np.tile(np.append(size, column_norms(root @ rotation)) ** 2, n_scores)
        return _Setup(objective, setup.objective.pull(squares), design)

    def _start(self, objective: Objective, tally: Tally) -> Vector:
        """The best fit with no slopes."""
        coefficients, coding = np.zeros(objective.likelihood.shape), objective.likelihood.coding
        log_weights = np.log(tally.weights)
        if len(coding) == 2:
            coefficients[0, 0] = log_weights[1] - log_weights[0]
        else:
            coefficients[:, 0] = (
                (log_weights - log_weights.mean()) @ coding / column_norms(coding) ** 2
            )
        return objective.pull(coefficients.ravel())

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
            steps -= len(history.objective)
        first = steps if self.penalised else min(steps, _USUAL_STEPS)
        optimum = newton(objective, point, history, tol, first)
        if self.penalised or _clearly_finite(optimum, setup, tally, history):
            return optimum
        reject_separation(objective.likelihood.source, objective.likelihood.shift)
        if optimum.converged or steps <= first:
            return optimum
        return newton(objective, optimum.point, history, tol, steps - first)

    def _fit_l1(self, source: Source, tally: Tally) -> LogisticFit:
        setup = self._plain_setup(source, tally, *column_moments(source), exact=True)
        objective, likelihood = setup.objective, setup.objective.likelihood
        typical = np.append(1.0, typical_sizes(source, likelihood.shift))
        squares = objective.pull(np.tile(typical**2, likelihood.shape[0])) * tally.weights.sum()
        is_slope = objective.chart % objective.likelihood.shape[1] > 0
        found = minimise_l1(
            objective,
            np.where(is_slope, self.l1_ratio / self.C, 0.0),
            self._start(objective, tally),
            np.sqrt(np.minimum(setup.squares, 100 * squares) * tally.weights.min()),
            tol=self.tol / 10,
            max_iter=self.max_iter or 200,
        )
        optimum = Optimum(found.point, objective.at(found.point), None, found.converged)
        why = 'An L1 penalty gives point estimates only. For intervals, use model="bayes-logistic".'
        fit = self._result(setup, tally, optimum, History(found.objectives, found.violations), why)
        if len(fit.centred) > 1:
            fit.centred[:, 0] -= (fit.centred[:, 0] - fit.centred[:, 1:] @ fit.centre).mean()
        return fit

    def _result(
        self,
        setup: _Setup,
        tally: Tally,
        optimum: Optimum,
        history: History,
        no_intervals: str | None = None,
    ) -> LogisticFit:
        objective, likelihood = setup.objective, setup.objective.likelihood
        centred = objective.coefficients(optimum.point)
        root = None if optimum.factor is None else objective.push(invert(optimum.factor))
        if likelihood.rotation is not None:
            back = _with_intercept(likelihood.rotation)
            centred = centred @ back.T
            root = None if root is None else for_each_score(back, len(centred)) @ root
        notices = convergence_notices(history, optimum.converged)
        layout, unknown = likelihood.source.layout, np.zeros(0, np.intp)
        if not self.penalised and setup.design and setup.design.span.directions is not None:
            unknown = _undetermined(setup.design)
            notices.append(dependent_columns(np.array(layout.names)[setup.design.span.dependent]))
        constant = setup.design.spans_constant if setup.design else layout.intercept
        weight, n_rows = float(tally.weights.sum()), int(tally.rows.sum())
        if not self.penalised and weight <= len(optimum.point) and weight < n_rows:
            no_intervals, root = (
                (
                    f"Weights are counts, and these total {counted(weight, 'row')}: too few for "
                    "inference. Scale them to add up to the number of observations."
                ),
                None,
            )
            notices.append(Notice("data", no_intervals))
        return LogisticFit(
            likelihood.centre,
            likelihood.coding,
            centred,
            root,
            unknown,
            "plugin",
            n_rows,
            tally.weights,
            self._statistics(optimum, tally, constant) | {"n_iter": len(history.objective) - 1},
            history,
            optimum.converged,
            "penalised likelihood" if self.penalised else "maximum likelihood",
            tuple(notices),
            no_intervals,
        )

    def _statistics(self, optimum: Optimum, tally: Tally, intercept: bool) -> dict[str, float]:
        weight, n_classes = float(tally.weights.sum()), len(tally.weights)
        log_likelihood = -optimum.found.loss
        shares = tally.weights / weight if intercept else np.full(n_classes, 1 / n_classes)
        null = float(xlogy(tally.weights, shares).sum())
        # Counting parameters means nothing once a penalty holds them back.
        size = math.nan if self.penalised else len(optimum.point)
        dof = size - intercept * (n_classes - 1)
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


def _with_intercept(rotation: Matrix) -> Matrix:
    padded = np.pad(rotation, ((1, 0), (1, 0)))
    padded[0, 0] = 1.0
    return padded


def _clearly_finite(optimum: Optimum, setup: _Setup, tally: Tally, history: History) -> bool:
    """Under separation, some row's score has a variance of at least 1 / (g·H⁻¹g)."""
    if not optimum.converged or optimum.factor is None or setup.design is None:
        return False
    likelihood, weight = setup.objective.likelihood, tally.weights.sum()
    rows = (
        setup.design.root
        if likelihood.rotation is None
        else setup.design.root @ likelihood.rotation
    )
    root = setup.objective.push(invert(optimum.factor)).reshape(*likelihood.shape, -1)
    # Summed over the rows. Separation leaves at least 1e13, even where rounding hides the rest.
    variance = float(weight * np.sum(root[:, 0] ** 2) + np.sum((rows @ root[:, 1:]) ** 2))
    gain = history.decrement[-1] ** 2 * optimum.found.value
    return variance < 1e8 and variance * gain < 1e-3 * weight / tally.rows.sum()


def _undetermined(design: Problem) -> Indices:
    """The places of the raw coefficients that change along a direction the rows don't span."""
    span = design.span
    assert span.directions is not None
    positions, rows = design.layout.mixed_rows(design.centre)
    scaled = rows[:, 1:] * (math.sqrt(design.moments.weight) / span.scale)
    whole = row_squares(scaled)
    loose = np.append(False, span.dependent)
    loose[positions] = whole - row_squares(scaled @ span.directions) > OUTSIDE * (
        whole + rows[:, 0] ** 2
    )
    return np.flatnonzero(loose)
