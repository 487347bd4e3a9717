"""A model from a stated prior, where there are no rows to learn levels or classes from."""

from __future__ import annotations

import math
from dataclasses import dataclass, is_dataclass, replace
from itertools import pairwise

import polars as pl

from linbayes.common.labels import label_of
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.formula.evaluate import Extent, is_boolean, is_categorical
from linbayes.formula.expressions import Node
from linbayes.formula.tokens import tokenise
from linbayes.formula.uses import learned_parts
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.binding import BoundFormula
from linbayes.model.fitting.learning import automatic_method, named_method
from linbayes.model.fitting.levels import Ordering, baselines
from linbayes.model.fitting.solving import Problem, SolvedDesign
from linbayes.model.spec import Options
from linbayes.model.state import State


def blank_table(formula: str, options: Options) -> pl.DataFrame:
    """Return what `data=None` stands for: no rows, and numbers for each name in the formula."""
    if not is_dataclass(options.get("prior")):
        raise InputError("There is no data. Only a model with a stated prior can do without.")
    names = (
        token.value
        for token, following in pairwise(tokenise(formula))
        if token.kind in ("name", "quoted") and following.kind not in ("(", "=")
    )
    return pl.DataFrame(schema={name: pl.Float64 for name in names if name != "pi"})


def has_no_rows(table: Table) -> bool:
    head = table.head({})
    return head is not None and not len(head)


@dataclass(frozen=True)
class PriorAlone:
    """The start of a fit to no rows, whose design has the levels that the table declares."""

    bound: BoundFormula

    @staticmethod
    def of(bound: BoundFormula) -> PriorAlone:
        """Refuse the options and the terms that need rows."""
        spec = bound.spec
        if spec.loo or spec.impute or spec.check or spec.censored:
            raise InputError("loo, impute and check need rows, and the data has none.")
        for node in (*bound.design.factors, bound.response):
            for part in learned_parts(node):
                raise InputError(f"{part.name} is learned from rows, and the data has none.")
        return PriorAlone(bound)

    @property
    def design(self) -> Design:
        return self.bound.design

    def learn(self, rows: UsableRows) -> Problem:
        design = self._declared_design()
        method = named_method(self.bound) or automatic_method(self.bound, design)
        method.require_terms(design.layout)
        return Problem(design, method, has_rows=False)

    def record(self, problem: Problem, solution: SolvedDesign, rows: UsableRows) -> State:
        return State(self.bound.spec, solution.design, problem.method, solution.fit)

    def _declared_design(self) -> Design:
        """Return the design with the declared levels and classes, and extents that mean nothing."""
        spec, design, response = self.bound.spec, self.design, self.bound.response
        classifies = spec.classifies
        if classifies is None:
            classifies = is_categorical(response, design.kinds)
        factors = [node for term in design.factors.values() for node in term.labelled()]
        categorical = [*factors, response] if classifies and not design.has_trials else factors
        declared = {node: self._declared_levels(node) for node in categorical}
        firsts = baselines(spec.baseline, list(declared))
        # With endless rows, no number of levels is too many for them.
        ordering = Ordering(self.bound.table.schema, declared, math.inf, firsts)
        classes: tuple[str, ...] = ()
        if design.has_trials:
            classes = ordering.outcomes_of_trials(response, spec.event).labels
        elif classifies:
            classes = ordering.classes(response, spec.event).labels
        return replace(
            design,
            levels={node.text: ordering.levels(node, swept=False).labels for node in factors},
            extents={node.text: Extent(0.0, 1.0, 0.0, 1.0) for node in design.arguments()},
            classes=classes,
        )

    def _declared_levels(self, node: Node) -> set[str]:
        """Return a category's levels, as its column's type gives them."""
        kinds = self.bound.kinds
        if is_boolean(node, kinds):
            return {"False", "True"}
        if node == self.bound.response and not is_categorical(node, kinds):
            return {"0", "1"}
        if node.labelled_part.ordered_labels:
            return set(node.labelled_part.ordered_labels)
        if levels := self.bound.table.schema.orders.get(node.labelled_part.name, ()):
            return set(map(label_of, levels))
        raise InputError(
            f"With no rows, the levels of {node.name} are unknown. Declare them, with a polars "
            "Enum or a pandas Categorical."
        )
