"""`us(visit | id)` gives the rows of each subject an unstructured covariance, and no columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.columns import Categories, Chunk
from linbayes.core.summaries.visits import VisitRows, Visits
from linbayes.formula import evaluate
from linbayes.formula.terms.category import Category
from linbayes.formula.terms.group import EMPTY, Levels
from linbayes.formula.terms.term import Entries
from linbayes.formula.terms.visit_order import in_order_of_time, tell_their_order


class Visit(Category):
    """This is the visit, which is a category whatever its column holds."""

    arguments = ()

    def entries(self, chunk: Chunk) -> Entries:
        """Return each row's place among the visits, which is -1 if it is at none of them."""
        places = {level: at for at, level in enumerate(self.levels)}
        values = self.labels(chunk)
        codes = evaluate.label_places(values.labels, places)[values.codes]
        return Entries(np.ones((len(chunk), 1)), codes[:, None])

    def labels(self, chunk: Chunk) -> Categories:
        return evaluate.categories(self.node, chunk, self.learned.extents, self.learned.kinds)


@dataclass(frozen=True)
class VisitTerm:
    """The visits of a formula, and the subjects who make them."""

    visit: Visit
    subjects: Levels
    in_formula: bool  # whether another term reads the visit, and so says which values it may have
    responses: tuple[str, ...]  # the columns that are empty at a missed visit

    @property
    def column(self) -> str:
        """The name of the column of visits."""
        return self.visit.node.labelled_part.name

    @property
    def levels(self) -> tuple[str, ...]:
        return self.visit.levels

    @property
    def is_ordered(self) -> bool:
        """Whether the levels are plainly in order of time: by their names, or as a table had it."""
        return tell_their_order(self.levels) or list(self.levels) != in_order_of_time(self.levels)

    @property
    def subject_columns(self) -> list[str]:
        return self.subjects.node.columns()

    @property
    def layout(self) -> Visits:
        return Visits(self.visit.node.text, self.column, self.levels, self.subjects.node.name)

    def subjects_of(self, chunk: Chunk) -> Categories:
        """Return each row's subject, which is unknown where the table or the row lacks it."""
        codes, learned = np.full(len(chunk), -1), self.subjects.learned
        if not chunk.columns.keys() >= set(self.subject_columns):
            return Categories(codes, ())
        is_named = chunk.complete(self.subject_columns)
        for column in (chunk.columns[name] for name in self.subject_columns):
            if isinstance(column, Categories) and column.labels[-1:] == (EMPTY,):
                is_named &= column.codes != len(column.labels) - 1
        rows = chunk.filter(is_named)
        named = evaluate.categories(self.subjects.node, rows, learned.extents, learned.kinds)
        codes[is_named] = named.codes
        return Categories(codes, named.labels)

    def rows(self, chunk: Chunk, *, labelled: bool) -> VisitRows:
        """Return the rows' subjects and visits. Along a slope, a new row may lie between visits."""
        if self.in_formula and not labelled:
            return VisitRows(self.subjects_of(chunk), self.visit.entries(chunk).places[:, 0])
        visits = evaluate.level_numbers(self.column, self.visit.labels(chunk), self.levels, chunk)
        return VisitRows(self.subjects_of(chunk), visits)
