"""The one route from a specification and some rows to a fitted model.

A fit opens its table, binds its formula, learns its design, encodes the rows and solves. Fits
differ only in where they start:

- `FirstFit` knows nothing but the specification. A comparison makes one for each formula.
- `Fold` keeps some of a whole model's design, and learns the rest from its own rows.
- `Update` keeps a model's design, and carries on from its fit.
- `PriorAlone` has no rows, and takes its levels from what the table declares.

Competing risks take this route once for each cause.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

from linbayes.formula.design import Design
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.binding import bind
from linbayes.model.fitting.first_fit import FirstFit, open_rows
from linbayes.model.fitting.margins import with_hole_sizes
from linbayes.model.fitting.no_rows import PriorAlone, has_no_rows
from linbayes.model.fitting.solving import Problem, SolvedDesign, solve
from linbayes.model.spec import Spec
from linbayes.model.state import State


class Start(Protocol):
    """What a fit knows before it sees its rows."""

    @property
    def design(self) -> Design:
        """The design before it has learned from these rows."""

    def learn(self, rows: UsableRows) -> Problem:
        """Learn from the rows whatever the design lacks, and say how far solving is to go."""

    def record(self, problem: Problem, solution: SolvedDesign, rows: UsableRows) -> State:
        """Put the solution together with what was known before, as a model."""


def fit_table(spec: Spec, table: Table) -> State:
    """Fit a specification to a whole table, or give its stated prior if the table is empty."""
    bound = bind(spec, table)
    if spec.states_a_prior and has_no_rows(table):
        return fit(spec, bound.rows(), PriorAlone.of(bound))
    rows, start = open_rows(bound)
    return fit(spec, rows, start)


def fit(spec: Spec, rows: UsableRows, start: Start) -> State:
    """Fit a specification to some usable rows."""
    if isinstance(start, FirstFit) and start.causes:
        from linbayes.model.fitting.causes import fit_causes

        return fit_causes(spec, start.design, rows, lambda name: fit(spec, rows, start.of(name)))
    imputer = None
    if spec.impute:
        from linbayes.model.imputation.imputer import Imputer

        weights_count_rows = rows.row_design.copies and not start.design.proportion
        imputer = Imputer.of(start.design, rows, counts=weights_count_rows)
        rows = imputer.rows  # the design learns from a first filling of the holes
    problem = start.learn(rows)
    solution = solve(spec, problem, rows, imputer)
    if problem.previous is None:
        solution = replace(solution, design=with_hole_sizes(solution.design, solution.fit))
    return start.record(problem, solution, rows)
