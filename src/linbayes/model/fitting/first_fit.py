"""The start of a fit that knows only its specification, and the opening of its rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from linbayes.common.notices import Notice
from linbayes.common.row_design import unknown_weight_type
from linbayes.core.methods.method import Method
from linbayes.formula.design import Design
from linbayes.formula.responses.censoring import causes
from linbayes.model.data.batches import Batches
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.aliasing import too_few_for_slopes
from linbayes.model.fitting.binding import BoundFormula
from linbayes.model.fitting.counts import counts_below_zero
from linbayes.model.fitting.finding_traits import SharedTraits, with_traits_shared
from linbayes.model.fitting.learning import learn, named_method
from linbayes.model.fitting.responses import with_proportion_found
from linbayes.model.fitting.retransformation import with_retransformation
from linbayes.model.fitting.series import series_notices
from linbayes.model.fitting.solving import Problem, SolvedDesign
from linbayes.model.fitting.statuses import with_statuses_learned
from linbayes.model.fitting.survival_tables.refusal import require_sound_survival
from linbayes.model.imputation.missing_values import fillable_names
from linbayes.model.state import State
from linbayes.model.subjects.spans import joined, with_subjects_counted


def open_rows(bound: BoundFormula) -> tuple[UsableRows, FirstFit]:
    """Return the rows to fit, and the start of a first fit to them.

    Each group's traits are filled in, and each subject's spans are joined.
    """
    spec, row_design = bound.spec, bound.row_design
    method = named_method(bound)  # so that a bad option is refused before any row is read
    rows = UsableRows(
        bound.table,
        bound.needed,
        row_design,
        measure=True,
        watched=_possible_count(bound),
        optional=fillable_names(bound.design, row_design.columns) if spec.impute else [],
        nullable=bound.nullable,
    )
    bound = with_proportion_found(bound, rows)
    if row_design.weights and spec.has_untyped_weights and not bound.proportion:
        raise unknown_weight_type(row_design.weights)
    traits = SharedTraits({}, {})
    if spec.impute:
        rows, traits = with_traits_shared(bound.design, rows)
        bound = replace(bound, table=rows.table)
    require_sound_survival(bound, rows)
    bound = with_statuses_learned(bound, rows, takes_causes=method is None or method.has_baseline)
    rows = joined(bound.design, rows)
    if row_design.sets_errors or spec.options.get("errors") == "robust":
        rows.keep()  # for the second pass that such errors take
    return rows, FirstFit(bound, method, traits)


def _possible_count(bound: BoundFormula) -> str | None:
    """Return the column that is a regression's one response, which may turn out to be a count."""
    is_one_number = len(bound.formula.responses) == 1 and not bound.spec.classifies
    name = bound.response.name
    return name if is_one_number and bound.kinds.get(name) == "number" else None


@dataclass(frozen=True)
class FirstFit:
    """The start of a fit that learns everything from its rows."""

    bound: BoundFormula
    method: Method[Any] | None  # None if the response is to choose it
    traits: SharedTraits

    @property
    def design(self) -> Design:
        return self.bound.design

    @property
    def causes(self) -> tuple[str, ...]:
        """The causes that compete, unless this is already the fit of one."""
        statuses = self.bound.statuses
        return () if statuses and statuses.cause else causes(self.bound.response, statuses)

    def of(self, cause: str) -> FirstFit:
        """Return the start of the fit of one cause's hazard."""
        assert self.bound.statuses is not None
        statuses = replace(self.bound.statuses, cause=cause)
        return replace(self, bound=replace(self.bound, statuses=statuses))

    def learn(self, rows: UsableRows) -> Problem:
        design, method, notices = learn(self.bound, rows, self.method)
        return Problem(design, method, notices, is_first_fit=True, refines_baseline=True)

    def record(self, problem: Problem, solution: SolvedDesign, rows: UsableRows) -> State:
        """Return the model, with what it must remember of its rows and of how they were read."""
        design, census, imputation = solution.design, solution.census, solution.imputation
        assert census is not None
        if imputation is not None:
            imputation = replace(
                imputation, traits=self.traits.labels, n_shared=self.traits.n_filled
            )
        measured = (name for name in design.measured if name in census.extents)
        state = State(
            spec=self.bound.spec,
            design=design,
            method=problem.method,
            fit=with_subjects_counted(solution.fit, rows),
            n_dropped=census.n_dropped,
            notices=self._notices(problem, solution),
            check=solution.check,
            missing=dict(census.missing),
            training_ranges={name: census.extents[name].training_range() for name in measured},
            average=solution.average,
            parsing=self.bound.table.parsing(design.kinds),
            imputation=imputation,
            batches=Batches().added(census.trace),
        )
        return with_retransformation(state, rows, census)

    def _notices(self, problem: Problem, solution: SolvedDesign) -> tuple[Notice, ...]:
        """Gather the warnings of every step, apart from those that the fit itself holds."""
        design, method, fit = solution.design, problem.method, solution.fit
        assert solution.census is not None
        learns_dispersion = (
            method.response_family.dispersion_parameter is not None and not method.known_sigma
        )
        return (
            *self.bound.table.notices,
            *dict.fromkeys([*self.bound.notices, *problem.notices]),
            *solution.notices,
            *series_notices(design, fit),
            *(too_few_for_slopes(design, fit.n) if learns_dispersion else ()),
            *counts_below_zero(design, method.response_family, fit, solution.census),
        )
