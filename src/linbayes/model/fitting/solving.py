"""Encoding the rows as blocks, and running a method on them until its design is fine enough."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from linbayes.common.notices import Notice
from linbayes.core.fits.fit import Fit
from linbayes.core.inference.check import CHECK_DRAWS, PosteriorCheck
from linbayes.core.methods.method import Method, checkable
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError
from linbayes.formula.curves.parser import CurveFormula
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import Census, TrialCounts, UsableRows, no_trials
from linbayes.model.fitting.events import with_finer_baseline
from linbayes.model.fitting.growth import can_grow, fit_growing
from linbayes.model.fitting.residual_noise import learned_noise, with_noise
from linbayes.model.fitting.shapes import Shapes, require_shapes_hold
from linbayes.model.fitting.small_weights import blaming_small_weights, with_small_weights_said
from linbayes.model.imputation.missing_values import Imputation
from linbayes.model.imputation.shapes import mostly_empty
from linbayes.model.spec import Spec

if TYPE_CHECKING:
    from linbayes.model.imputation.imputer import Imputer


@dataclass(frozen=True)
class Problem:
    """A learned design with its method, and how far solving is to go."""

    design: Design
    method: Method[Any]
    notices: tuple[Notice, ...] = ()  # from learning the design
    previous: Fit | None = None  # the fit to earlier rows, which an update carries on from
    has_rows: bool = True  # without any, the posterior is the prior
    is_first_fit: bool = False  # its smooths may grow, and its weights are all that there are
    refines_baseline: bool = False  # a baseline hazard may be cut into more pieces
    # A fit that only predicts held-out rows needs no census, average row or robust errors.
    only_predicts: bool = False


@dataclass(frozen=True)
class SolvedDesign:
    """A fit, the design that it ended with, and what its passes saw of the rows."""

    design: Design
    fit: Fit
    average: Average | None = None
    imputation: Imputation | None = None
    notices: tuple[Notice, ...] = ()  # besides the fit's own
    census: Census | None = None
    check: PosteriorCheck | None = None
    unshaped: Fit | None = None  # the fit before any smooth was given its shape


def solve(spec: Spec, problem: Problem, rows: UsableRows, imputer: Imputer | None) -> SolvedDesign:
    """Fit the rows or, with an imputer, pool the fits to many completed tables."""
    design, method = problem.design, problem.method
    require_shapes_hold(design, method, spec)
    if isinstance(design.formula, CurveFormula) and not problem.has_rows:
        raise InputError("A curve needs rows, from which its default priors take their units.")
    if not problem.has_rows:
        from linbayes.core.methods.prior_alone import prior_alone

        return SolvedDesign(design, prior_alone(method, design.layout))
    if imputer and imputer.n_filled and (spec.loo or spec.check):
        raise InputError("loo and check need complete rows. With impute, use validate.")
    trials = TrialCounts() if problem.only_predicts else rows.trials(design)
    solver = _Solver(spec, problem, trials)
    row_design = rows.row_design
    counts_rows = problem.is_first_fit and row_design.copies and row_design.weights is not None
    with blaming_small_weights(design, rows) if counts_rows else nullcontext():
        solution = solver.pooled(rows, imputer) if imputer else solver.complete(rows)
    if problem.only_predicts:
        return solution
    fit = with_small_weights_said(solution.design, solution.fit) if counts_rows else solution.fit
    of_holes = mostly_empty(imputer.n_filled, imputer.n_rows) if imputer else ()
    return replace(
        solution,
        fit=fit,
        notices=(*of_holes, *no_trials(trials.n_empty), *solution.notices),
        census=rows.census(),
        check=solver.checked(fit, solution.design, rows) if spec.check else None,
    )


@dataclass(frozen=True)
class _Solver:
    """The runs of one method that a problem takes, each with some design and some rows."""

    spec: Spec
    problem: Problem
    trials: TrialCounts

    def complete(self, rows: UsableRows) -> SolvedDesign:
        """Fit rows that have no holes, and again wherever the fit calls for a finer design."""
        design, run = self.problem.design, partial(self._run, rows=rows)
        if isinstance(design.formula, CurveFormula):
            return self._curve(design, rows)
        notices: list[Notice] = []
        if self.problem.is_first_fit:
            design, (fit, average), notices = fit_growing(design, self.problem.method, rows, run)
        else:
            fit, average = run(design)
        if (finer := self._with_finer_baseline(design, rows, fit)) is not None:
            design = finer
            fit, average = run(design)
        shapes, flat = self._flattened(design, rows, self._finished(fit, design, rows))
        return SolvedDesign(
            design, shapes.imposed(flat), average, notices=tuple(notices), unshaped=fit
        )

    def _curve(self, design: Design, rows: UsableRows) -> SolvedDesign:
        """Fit a curve, whose design then touches it at the estimates."""
        from linbayes.formula.curves.design import CurveDesign
        from linbayes.model.fitting.curves import fitted_curve

        assert isinstance(design, CurveDesign)
        rows.keep()
        design, fit, tangent = fitted_curve(design, self.problem.method, rows)
        average = None if self.problem.only_predicts else rows.average_of(tangent)
        return SolvedDesign(design, self._finished(fit, design, rows), average)

    def pooled(self, rows: UsableRows, imputer: Imputer) -> SolvedDesign:
        """Size the smooths on the first filling of the holes, and then pool many fillings."""
        from linbayes.core.latent.drafts import Drafts, is_draft
        from linbayes.model.imputation.imputer import FOR_A_DRAFT_FOLD, FOR_A_FOLD, MOST_COLUMNS

        design, method = self.problem.design, self.problem.method
        notices: list[Notice] = []
        if self.problem.is_first_fit and can_grow(design):
            run = partial(self._run, rows=rows)
            with Drafts().drafting():
                design, _, notices = fit_growing(design, method, rows, run, MOST_COLUMNS)

        def pool(design: Design) -> SolvedDesign:
            shapes = Shapes.of(design)
            if shapes.curves:
                first = self._finished(self._run(design, rows)[0], design, rows)
                shapes = self._flattened(design, rows, first)[0]

            def fit_completed(completed: UsableRows) -> tuple[Fit, Average | None]:
                fit, average = self._run(design, completed, shapes.layout)
                return self._finished(fit, design, completed), average

            if self.problem.only_predicts:
                count = FOR_A_DRAFT_FOLD if is_draft() else FOR_A_FOLD
                imputed = imputer.fitted(design, method, fit_completed, count)
            else:
                imputed = imputer.fitted(design, method, fit_completed)
            return SolvedDesign(
                design,
                shapes.imposed(imputed.fit),
                imputed.average,
                imputed.imputation,
                tuple(notices),
            )

        solution = pool(design)
        finer = self._with_finer_baseline(design, rows, solution.fit)
        return solution if finer is None else pool(finer)

    def checked(self, fit: Fit, design: Design, rows: UsableRows) -> PosteriorCheck:
        """Test the fit's posterior by importance sampling."""
        method = self.problem.method
        source = rows.source(design, method.response_family).kept()
        check = checkable(method).check(fit, source, CHECK_DRAWS, 0)
        return replace(check, log_evidence=check.log_evidence + self.trials.log_orderings)

    def _flattened(self, design: Design, rows: UsableRows, fit: Fit) -> tuple[Shapes, Fit]:
        """Fit again with each monotone smooth tied flat where the rows plainly contradict it."""

        def refit(layout: Layout) -> Fit:
            return self._finished(self._run(design, rows, layout)[0], design, rows)

        return Shapes.of(design).flattened(fit, refit)

    def _run(
        self, design: Design, rows: UsableRows, layout: Layout | None = None
    ) -> tuple[Fit, Average | None]:
        """Encode the rows and run the method once. Return its fit, and the average row.

        A `layout` stands in for the design's, where the prior is to differ.
        """
        spec, problem, method = self.spec, self.problem, self.problem.method
        keeps_blocks = spec.loo or spec.check or (problem.is_first_fit and method.rereads())

        def run(source: Source) -> Fit:
            source = source if layout is None else replace(source, layout=layout)
            blocks = source.kept() if keeps_blocks else source
            fit: Fit = method.run(blocks, problem.previous, loo=spec.loo)
            return fit

        if problem.only_predicts:
            return run(rows.source(design, method.response_family)), None
        return rows.with_average(design, method.response_family, run)

    def _with_finer_baseline(self, design: Design, rows: UsableRows, fit: Fit) -> Design | None:
        if not self.problem.refines_baseline:
            return None
        return with_finer_baseline(design, self.problem.method, rows, fit)

    def _finished(self, fit: Fit, design: Design, rows: UsableRows) -> Fit:
        """Give a fit the errors that its row design calls for, and count trials by their rows."""
        method = self.problem.method
        noise = learned_noise(fit, self.problem.previous, method, design, rows)
        if self.problem.only_predicts:
            return with_noise(fit, noise)
        if rows.row_design.sampled or method.sandwiched:
            from linbayes.model.fitting.robust import under_design

            fit = under_design(fit, method, design, rows)
        if not design.has_trials:
            return with_noise(fit, noise)
        return fit.with_trials(self.trials.n_split, self.trials.log_orderings)
