"""Binding a specification to a table: its formulas are parsed against the table's columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from linbayes.common.columns import Kind, resolve_name
from linbayes.common.labels import as_number
from linbayes.common.notices import Notice
from linbayes.common.row_design import RowDesign
from linbayes.errors import InputError, listing
from linbayes.formula.curves.parser import CurveFormula, missing_start, names_a_curve, parse_curve
from linbayes.formula.dates import check_dates, local_clocks, require_dates
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.nulls import Nullable, require_holes, require_no_text
from linbayes.formula.parser import Formula, parse
from linbayes.formula.plain_columns import plain_columns
from linbayes.formula.responses import censoring
from linbayes.formula.responses.censoring import Statuses
from linbayes.formula.uses import column_kinds, makes_several_columns, require_numbers
from linbayes.io.columns.infer import Schema
from linbayes.io.columns.overlooked_dates import require_no_overlooked_dates
from linbayes.io.header import UNNAMED
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows, label_kind
from linbayes.model.spec import Spec


@dataclass(frozen=True)
class BoundFormula:
    """A specification read against one table, whose own names its columns then have."""

    spec: Spec
    table: Table
    row_design: RowDesign
    formula: Formula
    text: str  # of that formula
    further: dict[str, Formula]  # the formulas of the noise and the zeros, by their option
    further_texts: dict[str, str]  # likewise, each from its "~" on
    not_in_dot: tuple[str, ...]  # the columns that "." doesn't stand for
    kinds: dict[str, Kind]  # how to read the formulas' columns and the weights
    needed: dict[str, Kind]  # those, and every other column that a usable row must have
    nullable: Nullable
    statuses: Statuses | None  # of `Surv`, unless its status is plainly 0 or 1
    notices: tuple[Notice, ...]
    proportion: bool = False  # the response is a share of trials
    parameters: dict[str, Formula] = field(default_factory=dict)  # a curve's formulas, by name

    @property
    def response(self) -> Node:
        """The first response, which is the only one but in a regression of several."""
        return self.formula.responses[0]

    @property
    def formulas(self) -> list[Formula]:
        return [self.formula, *self.parameters.values(), *self.further.values()]

    @cached_property
    def design(self) -> Design:
        """The design before it has learned any levels, ranges or classes."""
        visible = {name for formula in self.formulas for name in (*formula.named, *formula.swept)}
        design = Design(
            self.text,
            columns=tuple(name for name in self.table.schema.kinds if name in visible),
            not_in_dot=tuple(name for name in self.not_in_dot if name in visible),
            kinds=self.kinds,
            levels={},
            extents={},
            classes=(),
            centre_powers=False,
            further=self.further_texts,
            proportion=self.proportion,
            statuses=self.statuses,
        )
        if not isinstance(self.formula, CurveFormula):
            return design
        from linbayes.formula.curves.design import CurveDesign

        texts = _parameter_texts(self.spec)
        return CurveDesign.of(design, start=dict(self.spec.start), parameters=texts)

    def rows(self, optional: Sequence[str] = ()) -> UsableRows:
        """Return the table's usable rows, which may lack the `optional` predictors."""
        return UsableRows(
            self.table, self.needed, self.row_design, optional=optional, nullable=self.nullable
        )

    def with_notice(self, text: str) -> BoundFormula:
        return replace(self, notices=(*self.notices, Notice("data", text)))


def bind(spec: Spec, table: Table) -> BoundFormula:
    """Read a specification against a table's schema. This makes no pass over the rows."""
    with table.hinting():
        bound = _bind(spec, spec.formula, table)
        if bound.formula.intercept and not spec.fit_intercept:
            return _bind(spec, f"{spec.formula} - 1", table)
        return bound


def bind_together(specs: Sequence[Spec], table: Table) -> list[BoundFormula]:
    """Bind several specifications so that all use the same rows: those complete for each one."""
    apart = [bind(spec, table) for spec in specs]
    needed = {name: kind for bound in apart for name, kind in bound.needed.items()}
    nullable = Nullable.shared([(bound.nullable, bound.needed) for bound in apart])
    return [replace(bound, needed=needed | bound.needed, nullable=nullable) for bound in apart]


def _bind(spec: Spec, text: str, table: Table) -> BoundFormula:
    """Parse the formulas against the table's columns, and decide how each column is to be read."""
    schema = table.schema
    row_design, label_kinds = _bound_row_design(spec.row_design, table)
    not_in_dot = (*sorted(schema.empty | schema.row_labels), *row_design.columns)
    formula, parameters = _main_formula(spec, text, list(schema.kinds), not_in_dot)
    response = formula.responses[0]
    if formula.visits and spec.impute:
        raise InputError(
            f"impute can't go with {formula.visits.text}, which allows for missed visits by "
            "itself. For a baseline covariate that some subjects lack, write fill(x)."
        )
    further_texts = {name: _right_side(name, text) for name, text in spec.further_formulas.items()}
    further = {
        name: _further_formula(name, f"{response.text} {right}", schema, not_in_dot)
        for name, right in further_texts.items()
    }
    formulas = [formula, *parameters.values(), *further.values()]
    nodes = [node for part in formulas for node in (*part.responses, *part.factors())]
    predictors = [node for part in formulas for node in part.factors()]

    require_dates(nodes, schema.kinds)
    kinds = column_kinds(nodes, schema.kinds)
    plain = set(plain_columns(predictors))
    require_no_overlooked_dates(table, (name for name in plain if kinds[name] != "code"))
    require_no_text(nodes, schema.kinds, schema.digits_as_text)
    require_numbers(nodes, schema.kinds, schema.digits_as_text)
    statuses, status_kind = _listed_statuses(response, spec.censored, schema)
    kinds |= status_kind
    predictor_columns = {name for node in predictors for name in node.columns()}
    kinds |= censoring.bound_kinds(response, predictor_columns)
    if row_design.weights is not None:
        kinds[row_design.weights] = "number"
    for node in filter(makes_several_columns, formula.responses):
        raise InputError(f"{node.name} makes several columns, so it can't be a response.")
    nullable = censoring.nullable(nodes, statuses)
    require_holes(predictors, nullable)

    warnings = (warning for part in formulas for warning in _warnings(part, schema, kinds))
    return BoundFormula(
        spec=spec,
        table=table.by_local_clocks(local_clocks(nodes, kinds)),
        row_design=row_design,
        formula=formula,
        text=text,
        further=further,
        further_texts=further_texts,
        not_in_dot=not_in_dot,
        kinds=kinds,
        needed=label_kinds | kinds,
        nullable=nullable,
        statuses=statuses,
        notices=tuple(Notice("data", warning) for warning in warnings),
        parameters=parameters,
    )


def _main_formula(
    spec: Spec, text: str, columns: list[str], not_in_dot: Sequence[str]
) -> tuple[Formula, dict[str, Formula]]:
    """Parse the formula as terms or as a curve. A curve's parameters may have formulas too."""
    if spec.start or names_a_curve(text):
        from linbayes.model.fitting.curves import parameter_formulas, require_fittable

        curve = parse_curve(text, tuple(columns), tuple(spec.start))
        require_fittable(spec, curve)
        parse_terms = partial(parse, columns=columns, not_in_dot=(*not_in_dot, *curve.named))
        return curve, parameter_formulas(_parameter_texts(spec), curve, parse_terms)
    try:
        formula = parse(text, columns, not_in_dot)
    except InputError as error:
        if advice := missing_start(text, columns):
            error.args = (f"{error}\n{advice}",)
        raise
    if spec.parameters:
        raise InputError(
            "parameters gives formulas to the parameters of a curve, and this formula is none. "
            "Write a named curve, as in y ~ hill(dose), or give start."
        )
    return formula, {}


def _parameter_texts(spec: Spec) -> dict[str, str]:
    return {key: _right_side(f"parameter {key}", text) for key, text in spec.parameters.items()}


def _bound_row_design(given: RowDesign, table: Table) -> tuple[RowDesign, dict[str, Kind]]:
    """Return the row design in the table's own names, and how to read its columns of labels."""
    weights = given.weights
    if weights is not None:
        if not isinstance(weights, str):
            raise InputError("weights must be the name of a column.")
        role = " for se" if given.weight_type == "se" else " for the weights"
        weights = resolve_name(weights, table.schema.kinds, role)
    options = given.options
    kinds = {}
    for option, name in given.label_columns.items():
        options[option], kind = label_kind(table, name, {}, option)
        kinds[options[option]] = kind
    return replace(RowDesign.of(given.weights, options), weights=weights), kinds


def _right_side(option: str, text: str) -> str:
    """Return a further formula from its "~" on, whether or not it was written with one."""
    left, tilde, right = text.replace("～", "~").partition("~")
    if tilde and left.strip():
        raise InputError(
            f'The formula of the {option} has nothing before its "~", as in "~ x + g".'
        )
    return f"~ {(right if tilde else left).strip()}"


def _further_formula(option: str, text: str, schema: Schema, not_in_dot: Sequence[str]) -> Formula:
    formula = parse(text, list(schema.kinds), not_in_dot)
    if formula.visits:
        raise InputError(
            f"{formula.visits.text} goes in the first formula, and not in the {option}."
        )
    if formula.offsets or formula.strata or not formula.intercept:
        raise InputError(
            f"The formula of the {option} keeps its intercept, and takes no offset or strata."
        )
    return formula


def _listed_statuses(
    response: Node, censored: tuple[str, ...] | None, schema: Schema
) -> tuple[Statuses | None, dict[str, Kind]]:
    """Return the statuses that `censored` lists, and how to read a column that is the status.

    A status with value labels goes by its codes, unless `censored` lists its labels.
    """
    coded: dict[str, Kind] = dict.fromkeys(schema.value_labels, "number")
    statuses = censoring.listed_statuses(response, schema.kinds | coded, censored)
    if statuses is None or not response.children[-1].bare.is_column:
        return statuses, {}
    name = statuses.column
    by_code = name in coded and None not in map(as_number, statuses.censored)
    return statuses, {name: "number" if by_code else schema.kinds[name]}


def _warnings(formula: Formula, schema: Schema, kinds: Mapping[str, Kind]) -> Iterator[str]:
    """Yield a warning for each column that a formula may take in a way that was not meant."""
    unnamed_and_empty = schema.empty - set(formula.named)
    empty = sorted(name for name in unnamed_and_empty if not name.startswith(UNNAMED))
    if formula.swept and empty:
        yield f'"." leaves out {listing(empty)}, where the first rows have no values.'
    if identifiers := [name for name in formula.swept if name in schema.row_numbers]:
        yield (
            f'"." takes in {listing(identifiers)}, which looks like an identifier. '
            "Subtract it from the formula if it is."
        )
    outer = (factor for factor in formula.nests if factor.is_column)
    if divided := [factor.text for factor in outer if schema.kinds[factor.value] == "number"]:
        yield (
            f"{divided[0]} is a number, and {divided[0]}/x means {divided[0]} + {divided[0]}:x, as "
            f"in R. For a ratio write I({divided[0]} / x), and for levels C({divided[0]})/x."
        )
    bare = (factor.value for factor in formula.factors() if factor.is_column)
    if as_text := [name for name in bare if name in schema.digits_as_text]:
        yield (
            f"The digits in {listing(as_text)} are stored as text, so they are taken as levels. "
            "Use I() for a number, or C() to say so."
        )
    yield from check_dates([*formula.responses, *formula.factors()], kinds)
