"""Reading a search's formula: which terms stay as written, and which columns are candidates."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from linbayes.common.columns import resolve_name
from linbayes.errors import InputError
from linbayes.formula.curves.parser import CurveFormula
from linbayes.formula.expressions import Node, column_node
from linbayes.formula.parser import Formula
from linbayes.io.tables import Table
from linbayes.model.fitting.binding import BoundFormula, bind
from linbayes.model.spec import Search, Spec

_CALENDAR = ("month", "weekday", "hour")  # a date's own curve holds its year


@dataclass(frozen=True)
class Candidates:
    """A search, read against one table."""

    search: Search  # with the table's own names for its columns
    response: str
    written: tuple[str, ...]  # the terms that stay as they are
    columns: tuple[str, ...]  # that the search may use
    bound: BoundFormula  # a formula with those terms, and a flexible one of every input

    @staticmethod
    def of(spec: Spec, table: Table, as_labels: Container[str] = ()) -> Candidates:
        """Take each bare column as a candidate, unless another term already holds it.

        Those in `as_labels` are taken as categories, whatever they seemed to hold.
        """
        assert spec.search is not None
        asked = bind(replace(spec, formula=spec.search.formula), table)
        formula = asked.formula
        _require_searchable(asked)
        bare = [term[0] for term in formula.terms if len(term) == 1 and term[0].is_column]
        others = [term for term in formula.terms if len(term) > 1 or not term[0].is_column]
        held = {name for term in others for factor in term for name in factor.columns()}
        columns = tuple(node.name for node in bare if node.name not in held)
        written = tuple(_written(formula, columns))
        inputs = (text for name in columns for text in _inputs(name, table, name in as_labels))
        terms = [*written, *(f"flex({text}, k=1)" for text in inputs)]
        response = asked.response.text
        bound = bind(replace(spec, formula=formula_of(response, terms)), table)
        search = replace(
            spec.search,
            focus=tuple(_among(columns, spec.search.focus, "focus", table)),
            shapes=dict(
                zip(
                    _among(columns, spec.search.shapes, "shapes", table),
                    spec.search.shapes.values(),
                    strict=True,
                )
            ),
        )
        return Candidates(search, response, written, columns, bound)

    def expanded(self, columns: Iterable[str]) -> str:
        """Write the formula that asks for the same search among only these columns."""
        return formula_of(self.response, [*self.written, *(column_node(n).text for n in columns)])

    def unreadable(self) -> list[str]:
        """List the candidates that seemed to be numbers, and have cells that are not."""
        names = []
        for name in (name for name in self.columns if self.bound.kinds[name] == "number"):
            try:
                self.bound.table.chunks({name: "number"}).fold(len, max)
            except InputError:
                names.append(name)
        return [name for name in names if name not in (*self.search.focus, *self.search.shapes)]

    @property
    def terms(self) -> list[Node]:
        """The flexible term of each input: a candidate column, or a part of a date."""
        factors = (node for node in self.bound.formula.factors() if node.is_flexible)
        return [node for node in factors if node.text not in self.written]


def formula_of(response: str, terms: Iterable[str]) -> str:
    return f"{response} ~ {' + '.join(terms) or 1}"


def _require_searchable(bound: BoundFormula) -> None:
    if bound.response.is_censored or len(bound.formula.responses) > 1:
        raise InputError(
            "search takes one response that is a number or a class. For a censored one, or for "
            "several, write flex(x) for each column and use fit."
        )
    if visits := bound.formula.visits:
        raise InputError(
            f"search takes no {visits.text}. Search with (1 | {visits.value.name}) in its place, "
            "or name the terms and use fit."
        )
    if isinstance(bound.formula, CurveFormula):
        raise InputError("search takes no curve. Use fit, or compare to choose among curves.")
    if not bound.formula.intercept:
        raise InputError("A searched model always has an intercept. Leave out the - 1.")
    if bound.spec.loo:
        raise InputError("loo would not allow for the search. Use validate, which repeats it.")
    if bound.spec.impute:
        raise InputError("search takes empty cells as information, so it has no use for impute.")


def _written(formula: Formula, candidates: Iterable[str]) -> Iterator[str]:
    """Yield the text of every term but the candidates."""
    bare = {(column_node(name),) for name in candidates}
    yield from (":".join(node.text for node in term) for term in formula.terms if term not in bare)
    yield from (node.text for node in (*formula.offsets, *formula.strata))
    for effect in formula.varying:
        yield effect.grouping.text if effect.grouping.is_series else effect.text


def with_label_for_holes(text: str) -> str:
    """Write a column as labels, of which its empty cells are one."""
    return f"fill({text}, '(empty)')"


def _inputs(name: str, table: Table, as_labels: bool) -> list[str]:
    text, schema = column_node(name).text, table.schema
    if as_labels:
        return [with_label_for_holes(text)]
    is_dated = schema.kinds[name] == "date" and name not in schema.durations
    return [text, *(f"{part}({text})" for part in _CALENDAR if is_dated)]


def _among(columns: Iterable[str], names: Iterable[str], option: str, table: Table) -> list[str]:
    """Return the table's names for those in an option, each of which must be a candidate."""
    resolved = [resolve_name(name, table.schema.kinds, f" for {option}") for name in names]
    for name in resolved:
        if name not in columns or resolved.count(name) > 1:
            raise InputError(
                f"{option} names {name}, which must then be named once, and stand on the right of "
                'the formula as a bare column or within ".", and in no other term.'
            )
    return resolved
