"""A calendar term as a variable of its own, which a question can set while the date stays."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Categories, Chunk, Column, Kind
from linbayes.formula import evaluate
from linbayes.formula.calendar_parts import PARTS
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.terms.holiday import ORDINARY, Holiday


@dataclass(frozen=True)
class CalendarVariable:
    """This is the year, month, weekday, hour or holiday of a date, as a category."""

    design: Design
    node: Node

    @property
    def name(self) -> str:
        return self.node.text

    @property
    def kind(self) -> Kind:
        return "code" if self.node.op in ("year", "hour") else "text"

    @property
    def _holiday(self) -> Holiday | None:
        term = self.design.factors.get(self.node)
        return term if isinstance(term, Holiday) else None

    @property
    def _all_labels(self) -> tuple[str, ...]:
        return (ORDINARY, *term.columns.names) if (term := self._holiday) else self.node.labels

    @property
    def levels(self) -> tuple[str, ...]:
        """The labels that the model has an answer for. A year that is a number has no list."""
        for factor in self.design.factors:
            if factor.labelled_part == self.node and factor.text in self.design.levels:
                return self.design.levels[factor.text]
        return self._all_labels

    def _numbers(self, chunk: Chunk) -> Vector:
        if term := self._holiday:
            return term.kinds_of_day(chunk).astype(np.float64)
        return evaluate.numbers(self.node, chunk, self.design.extents)

    def labels(self, chunk: Chunk) -> Categories:
        """Return each row's label. A day that several columns of holidays mark has the first's."""
        if term := self._holiday:
            return Categories(term.kinds_of_day(chunk), self._all_labels)
        return evaluate.categories(self.node, chunk, self.design.extents, self.design.kinds)

    def number(self, label: str) -> float:
        """Return the value that a label stands for."""
        if not (labels := self._all_labels):
            return float(label)
        return labels.index(label) + (0 if self._holiday else PARTS[self.node.op].first)

    def set_to(self, labels: Column, chunk: Chunk) -> Chunk:
        """Return the rows with these labels, wherever the formula has this term."""
        values = Categories.of(labels, boolean=False)
        return self._standing_in(
            np.array(list(map(self.number, values.labels)))[values.codes], chunk
        )

    def held(self, chunk: Chunk) -> Chunk:
        """Return the rows with their own labels, which then stay if the date is changed."""
        return self._standing_in(self._numbers(chunk), chunk)

    def _standing_in(self, values: Vector, chunk: Chunk) -> Chunk:
        return replace(chunk, columns={**chunk.columns, evaluate.shifted_name(self.node): values})


def calendar_variables(design: Design) -> dict[str, CalendarVariable]:
    """Return each calendar term that the formulas have anywhere on their right sides, by name."""
    parts = (part for node in design.factors for part in node.walk() if part.is_calendar)
    return {part.text: CalendarVariable(design, part) for part in parts}


def calendar_variable(design: Design, name: object) -> CalendarVariable | None:
    """Find a calendar term by its text, however that is spaced or quoted, or by its function."""

    def plain(text: str) -> str:
        return re.sub(r"""[\s"'`]""", "", text).casefold()

    matches = [
        variable
        for variable in calendar_variables(design).values()
        if plain(str(name)) in (plain(variable.name), variable.node.op)
    ]
    return matches[0] if len(matches) == 1 else None
