"""Setting columns of the rows to chosen values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from linbayes.common.columns import Categories, Chunk, Column, Kind, match_name
from linbayes.common.labels import as_number, find_label, label_of, sorted_labels
from linbayes.common.notices import Notice
from linbayes.errors import InputError, listing, quoted, suggestion
from linbayes.formula import evaluate
from linbayes.formula.calendar_variables import (
    CalendarVariable,
    calendar_variable,
    calendar_variables,
)
from linbayes.formula.dates import as_typed_days
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node, column_node
from linbayes.model.state import State

MOST_SETTINGS = 200


@dataclass(frozen=True)
class FocalVariable:
    """A predictor that a question sets or moves. Its values are held as text, called labels."""

    name: str
    kind: Kind
    levels: tuple[str, ...]  # those that the model knows, if it is a category or a grouping
    nodes: tuple[Node, ...]  # the factors that hold it
    calendar: CalendarVariable | None = field(default=None, compare=False)  # if it is no column

    @staticmethod
    def of(state: State, column: str) -> FocalVariable:
        """Return the predictor that `column` names, or refuse with the nearest name."""
        design = state.design
        if not isinstance(column, str) or len(match_name(column, design.predictors)) != 1:
            if part := calendar_variable(design, column):
                holding = tuple(node for node in design.factors if part.node in node.walk())
                return FocalVariable(part.name, part.kind, part.levels, holding, part)
            _require_not_left_out(state, column)
            known = [*design.predictors, *calendar_variables(design)]
            hint = suggestion(str(column), known) if known else ""
            raise InputError(f"{quoted(column)} is not a predictor of this model. {hint}".strip())
        (name,) = match_name(column, design.predictors)
        nodes = tuple(node for node in design.factors if name in node.columns())
        levels: tuple[str, ...] = ("False", "True") if design.kinds[name] == "boolean" else ()
        for node in (node for node in nodes[::-1] if not node.is_visits):
            inner = node.children if node.makes_category or node.is_grouping else (node,)
            if len(inner) == 1 and _has_own_labels(inner[0].bare, node):
                levels = design.levels.get(node.text, levels)
        if (margin := design.margins.get(column_node(name).text)) is not None:
            levels = levels or margin.labels
        if (visits := design.visits) is not None and name == visits.column:
            # A slope has no levels, and a baseline that the user chose stays the first.
            is_sorted = bool(levels) and list(levels) == sorted_labels(levels)
            levels = visits.levels if is_sorted or not visits.in_formula else levels
        return FocalVariable(name, design.kinds[name], levels, nodes)

    @property
    def is_category(self) -> bool:
        return bool(self.levels) or self.kind in ("text", "code")

    @property
    def _parts(self) -> list[Node]:
        return [part for node in self.nodes for part in node.walk()]

    def checked(self, at: object) -> list[str]:
        """Return the value or values of the option `at`, as labels."""
        values = [at] if isinstance(at, str) or not np.iterable(at) else list(at)
        if not 0 < len(values) <= MOST_SETTINGS:
            raise InputError(f"at takes from 1 to {MOST_SETTINGS} values.")
        return [self.label(value, "at") for value in values]

    def label(self, value: object, option: str) -> str:
        """Return a value as a label. An error names the `option` that gave it."""
        if self.levels:
            if (index := find_label(value, self.levels)) is None:
                raise InputError(
                    f"{self.name} has no level {quoted(value)}. It knows {listing(self.levels)}."
                )
            return self.levels[index]
        label = label_of(value)
        if (self.calendar or not self.is_category) and self.number(label) is None:
            what = 'a date, such as "2024-03-01"' if self.kind == "date" else "a number"
            raise InputError(f"{option} has {quoted(value)}, but {self.name} needs {what}.")
        return label

    def number(self, label: str) -> float | None:
        """Return the number that a label stands for, with dates in days, or None if it has none."""
        if self.levels and any(label == part.options.get("label") for part in self._parts):
            return math.nan  # the label that fill() gives to an empty cell
        if self.kind == "boolean":
            return 1.0 if label == "True" else 0.0
        is_local = any(part.is_calendar and self.name in part.columns() for part in self._parts)
        days = as_typed_days(label, local=is_local) if self.kind == "date" else None
        return as_number(label) if days is None else days

    def set_to(self, label: str, chunk: Chunk) -> Chunk:
        """Return the rows with this value in every one."""
        values: Column = Categories(np.zeros(len(chunk), np.intp), (label,))
        if self.calendar:
            return self.calendar.set_to(values, chunk)
        if self.kind not in ("text", "code"):
            values = np.full(len(chunk), self.number(label))
        return replace(chunk, columns={**chunk.columns, self.name: values})

    def jumps(self) -> list[Notice]:
        """Warn that a slope can't see a jump or a series. If that is all, it is an error."""
        abrupt = [part for part in self._parts if _is_abrupt(part) and self.name in part.columns()]
        if not any(self.name in node.columns_outside(_is_abrupt) for node in self.nodes):
            names = listing(node.text for node in dict.fromkeys(abrupt))
            terms = [f', or ask of "{part.text}"' for part in abrupt if part.is_calendar]
            raise InputError(
                f"{self.name} enters only through {names}, so it has no slope. "
                f"Give two values in at{''.join(terms[:1])}."
            )
        if not (abrupt := [part for part in abrupt if not part.is_null_flag]):
            return []
        names = listing(node.text for node in dict.fromkeys(abrupt))
        what = "the path of" if abrupt[0].is_series else "the jump at"
        text = f"The slope leaves out {what} {names}. For the whole, give two values in at."
        return [Notice("data", text)]


def _require_not_left_out(state: State, column: object) -> None:
    """Refuse a column that a search left out, whose effect is unknown and not 0."""
    if state.findings is not None and isinstance(column, str):
        for name in match_name(column, state.findings.left_out):
            raise InputError(
                f"The search left out {name} ({state.findings.left_out[name]}), so this model says "
                "nothing of its effect, which need not be 0. To estimate it, search again with "
                f"focus=[{quoted(name)}] (--focus)."
            )


def _is_abrupt(part: Node) -> bool:
    is_step = part.is_comparison or part.is_null_flag or part.gives_labels
    return is_step or part.is_series or part.is_calendar


def _has_own_labels(part: Node, factor: Node) -> bool:
    """Say whether a factor's levels are a column's own values, with any that fills its holes."""
    if part.is_fill and (part.fills_with_label or part is not factor):
        return part.children[0].bare.is_column
    return part.is_column


@dataclass(frozen=True)
class Setting:
    """A value for each of some focal variables."""

    values: tuple[tuple[FocalVariable, str], ...] = ()

    def applied(self, chunk: Chunk) -> Chunk:
        for variable, label in self.values:
            chunk = variable.set_to(label, chunk)
        return chunk

    def require_defined(self, design: Design, chunk: Chunk) -> None:
        """Refuse values at which a term is undefined, given rows that have been set to them.

        The fault is then in the question, and not in any row.
        """
        for variable, label in self.values:
            parts = (part for node in variable.nodes for part in design.factors[node].parts())
            for node in filter(None, (part.argument() for part in parts)):
                try:
                    evaluate.numbers(node, chunk, design.extents)
                except InputError as error:
                    raise InputError(
                        f"{node.name} is infinite or undefined once {variable.name} is set to "
                        f"{label}. Choose another value."
                    ) from error
