"""From a formula and a table to a frozen design: the kinds of columns, levels and classes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.columns import Kind, resolve_name
from linbayes.core.common.labels import as_number, find_label, label_of
from linbayes.core.common.notices import Notice
from linbayes.core.common.row_design import RowDesign
from linbayes.core.summaries.blocks import add_each
from linbayes.errors import InputError, counted, listing
from linbayes.formula import censoring, evaluate, trials
from linbayes.formula.dates import as_days, check_dates
from linbayes.formula.design import Design
from linbayes.formula.expressions import CENSORED, LABELLERS, SERIES, Node
from linbayes.formula.knots import Counts
from linbayes.formula.nulls import require_no_text
from linbayes.formula.parser import Formula, parse
from linbayes.formula.plain_columns import plain_columns
from linbayes.formula.survey import Survey, Wanted, survey
from linbayes.formula.terms.kinds import TERMS
from linbayes.formula.terms.term import Term, standardised
from linbayes.model.fitting.aliasing import told_apart
from linbayes.model.fitting.levels import Ordering, baselines
from linbayes.model.fitting.series import lone_times, with_timelines
from linbayes.model.rows import UsableRows, label_kind, usable
from linbayes.sources.header import UNNAMED
from linbayes.sources.kinds import Schema
from linbayes.sources.overlooked_dates import require_no_overlooked_dates
from linbayes.sources.tables import Table


@dataclass
class Plan:
    """A formula read against a table, before any pass over the rows."""

    text: str
    table: Table
    row_design: RowDesign
    further: dict[str, str] = field(default_factory=dict)  # formulas, by their option
    censored: Any = None  # as the option was given
    notices: list[Notice] = field(default_factory=list)
    n_rows: int | None = None  # once a survey has counted them

    def __post_init__(self) -> None:
        with self.table.hinting():
            self._read()

    @property
    def weights(self) -> str | None:
        return self.row_design.weights

    def _bind_row_design(self) -> dict[str, Kind]:
        """Give the row design the table's own names, and return how to read its labels."""
        given, kinds = self.row_design, {}
        names: dict[str, Any] = {}
        if given.weights is not None:
            if not isinstance(given.weights, str):
                raise InputError("weights must be the name of a column.")
            role = " for se" if given.weight_type == "se" else " for the weights"
            names["weights"] = resolve_name(given.weights, self.table.schema.kinds, role)
        for option, name in given.label_columns.items():
            names[option], kind = label_kind(self.table, name, {}, option)
            kinds[names[option]] = kind
        self.row_design = replace(given, **names)
        return kinds

    def _read(self) -> None:
        schema, labels = self.table.schema, self._bind_row_design()
        self.not_in_dot = (*sorted(schema.empty | schema.row_labels), *self.row_design.columns)
        self.formula = parse(self.text, list(schema.kinds), self.not_in_dot)
        self.formulas = [self.formula, *map(self._further, self.further)]
        nodes = [node for each in self.formulas for node in (*each.responses, *each.factors())]
        self.kinds = column_kinds(nodes, schema.kinds)
        predictors = [node for each in self.formulas for node in each.factors()]
        plain = set(plain_columns(predictors))
        require_no_overlooked_dates(self.table, (n for n in plain if self.kinds[n] != "code"))
        _require_numbers(nodes, schema)
        # A status with value labels goes by its codes, unless censored lists its labels.
        coded: dict[str, Kind] = dict.fromkeys(schema.value_labels, "number")
        self.statuses = censoring.listed_statuses(nodes[0], schema.kinds | coded, self.censored)
        if self.statuses is not None and nodes[0].children[-1].bare.op == "column":
            status = self.statuses.column
            by_code = status in coded and None not in map(as_number, self.statuses.censored)
            self.kinds[status] = "number" if by_code else schema.kinds[status]
        self.nullable = censoring.nullable(nodes, self.statuses)
        needed = {
            name for each in self.formulas for node in each.factors() for name in node.columns()
        }
        self.kinds |= censoring.bound_kinds(self.formula.responses[0], needed)
        if self.weights is not None:
            self.kinds[self.weights] = "number"
        self.needed = labels | self.kinds  # what a row must have
        for response in self.formula.responses:
            if TERMS.get(response.op, Term).basis:
                raise InputError(
                    f"{response.name} makes several columns, so it can't be a response."
                )
        for formula in self.formulas:
            warnings = [
                *_column_warnings(formula, schema),
                *check_dates([*formula.responses, *formula.factors()], self.kinds),
            ]
            self.notices += (Notice("data", text) for text in warnings)

    def _further(self, name: str) -> Formula:
        left, tilde, right = self.further[name].replace("～", "~").partition("~")
        if tilde and left.strip():
            raise InputError(
                f'The formula of the {name} has nothing before its "~", as in "~ x + g".'
            )
        self.further[name] = f"~ {(right if tilde else left).strip()}"
        text = f"{self.formula.responses[0].text} {self.further[name]}"
        found = parse(text, list(self.table.schema.kinds), self.not_in_dot)
        if found.offsets or found.strata or not found.intercept:
            raise InputError(
                f"The formula of the {name} keeps its intercept, and takes no offset or strata."
            )
        return found

    def is_proportion(self, rows: UsableRows) -> bool:
        """Whether a classifier's response is a share of trials, and not a numbered class."""
        response = self.formula.responses[0]
        if evaluate.is_categorical(response, self.kinds) or standardised(response):
            return False
        rows.keep()
        signs = rows.parts.fold(partial(trials.proportion_signs, response, self.weights), add_each)
        n_rows, within, outside, broken = signs or (0, 0, 0, 0)
        if not within or (outside and (broken or 3 * outside > n_rows or self.weights is None)):
            return False
        if self.weights is None:
            text = (
                f"{response.name} looks like a proportion, and each of its values is taken as a "
                "class. For a proportion, give its number of trials as weights."
            )
        else:
            text = (
                f"{response.name} is taken as a proportion of {self.weights} trials, but that is "
                f"no whole number of successes in {counted(broken, 'row')}."
            )
        if broken or self.weights is None:
            self.notices.append(Notice("data", text))
        return self.weights is not None

    def _classifies(self, asked: bool | None) -> bool | None:
        """Whether the response is a class. None if only all of the rows can tell."""
        responses = self.formula.responses
        if responses[0].op in CENSORED:
            if asked:
                raise InputError(
                    f"A classifier takes no {responses[0].op}(). Leave the model to auto."
                )
            return False
        labelled = [node for node in responses if evaluate.is_categorical(node, self.kinds)]
        if asked is None and (labelled or len(responses) > 1 or self._has_third_value()):
            asked = bool(labelled)
        if asked and len(responses) > 1:
            raise InputError("A classifier takes one response. Several need to be numbers.")
        if responses[0].op == "cbind" and not asked:
            raise InputError(
                "cbind(successes, failures) is for logistic and bayes-logistic. For two responses "
                "of a regression, write y1 + y2 ~ ..."
            )
        words = [node for node in labelled if not evaluate.is_boolean(node, self.kinds)]
        if words and not asked:
            raise InputError(
                f"{words[0].name} holds categories, and regression needs numbers. "
                "Use a classifier, such as bayes-logistic."
            )
        return asked

    def _has_third_value(self) -> bool:
        """In the first rows, which spares most regressions a pass."""
        response = self.formula.responses[0]
        head = None if standardised(response) else self.table.head(self.kinds)
        rows = None if head is None else usable(self.row_design, self.nullable, head)
        return rows is not None and len(np.unique(evaluate.numbers(response, rows, {}))) > 2

    def _survey(
        self, rows: UsableRows, counts: Counts, wanted: Wanted
    ) -> tuple[Survey, dict[str, evaluate.Extent]]:
        if not wanted:
            return Survey(0, {}, {}, set()), {}
        rows.keep()
        found, extents = survey(rows.parts, self.kinds, counts, wanted)
        if found is None:
            raise rows.none_left()
        self.n_rows = found.n_rows
        return found, extents

    def _numbers_as_by(self) -> dict[Node, Node]:
        """The columns of numbers that split a smooth, each with that smooth."""
        smooths = (node for each in self.formulas for node in each.factors() if node.op == "s")
        return {
            by: smooth
            for smooth in smooths
            for by in smooth.children[1:]
            if self.table.schema.kinds[by.value] == "number"
        }

    def blank(self) -> Design:
        """A design that has learned nothing yet."""
        visible = {name for each in self.formulas for name in (*each.named, *each.swept)}
        columns = tuple(name for name in self.table.schema.kinds if name in visible)
        hidden = tuple(name for name in self.not_in_dot if name in visible)
        design = Design(self.text, columns, hidden, self.kinds, {}, {}, (), False, self.further)
        return replace(design, statuses=self.statuses)

    def settle(
        self,
        rows: UsableRows,
        classify: bool | None,
        *,
        baseline: Mapping[str, Any],
        event: Any,
        proportions: bool,
        ordinal: bool = False,
        order: Any = None,
    ) -> Design:
        """Survey the rows if need be. With `classify` None, the response decides."""
        formula, kinds, schema = self.formula, self.kinds, self.table.schema
        response, classify = formula.responses[0], self._classifies(classify)
        if ordinal and response.op == "cbind":
            raise InputError(
                "An ordinal model takes one class a row. For counts of each, give weights."
            )
        blank = replace(self.blank(), proportion=proportions and self.is_proportion(rows))
        wanted = blank.wanted()
        factors = wanted.labelled
        unknown = [factor for factor in factors if not evaluate.is_boolean(factor, kinds)]
        undecided = response if classify is None else None
        labelled = [*unknown, response] if classify and not blank.has_trials else unknown
        wanted = replace(
            wanted, labelled=labelled, undecided=undecided, splitting=self._numbers_as_by()
        )
        found, extents = self._survey(rows, rows.row_counts(blank), wanted)
        two_whole = len(found.few_values) == 2 and all(v.is_integer() for v in found.few_values)
        if undecided and (two_whole or found.few_values <= {0.0, 1.0}):
            classify, found.levels[response] = True, set(map(label_of, found.few_values))
        if event is not None and not classify:
            raise InputError("event names a class, and this model is a regression.")

        ordering = Ordering(
            schema, found, baselines(baseline, [*factors, response] if classify else factors)
        )
        levels = {f.text: ordering.levels(f, swept=f.name in formula.swept) for f in factors}
        if ordinal:
            classes = ordering.in_order(response, order, event)
        elif blank.has_trials:
            classes = trial_classes(response, event, response in ordering.firsts)
        else:
            classes = ordering.classes(response, event) if classify else ()
        self.notices += (Notice("data", text) for text in ordering.warnings)
        design = replace(blank, levels=levels, extents=extents, classes=classes, relative=ordinal)
        design = with_timelines(design, rows)
        self.notices += lone_times(design)
        design, aliased = told_apart(design, rows.parts)
        self.notices += aliased
        return design


def trial_classes(response: Node, event: Any, has_baseline: bool) -> tuple[str, ...]:
    """The classes of trials: failure, then success."""
    classes = (
        tuple(node.name for node in response.children[::-1])
        if response.op == "cbind"
        else ("0", "1")
    )
    if has_baseline or (event is not None and find_label(event, classes) != 1):
        raise InputError(
            "With trials, the event is the proportion itself or the first column of cbind(). For "
            "the other outcome, change the response."
        )
    return classes


def _require_numbers(nodes: list[Node], schema: Schema) -> None:
    """Where a term's own remedy says more than the message of any text that is no number."""
    require_no_text(nodes, schema.kinds, schema.digits_as_text)
    for node in (node for node in nodes if node.op in (SERIES, "te", "s:")):
        first, *others = node.children
        for each in {SERIES: [first], "te": node.children, "s:": others}[node.op]:
            if each.name in schema.digits_as_text or not evaluate.is_categorical(
                each.bare, schema.kinds
            ):
                continue
            if node.op == SERIES:
                raise InputError(
                    f"{node.text} needs numbers or dates as its times, and {each.name} holds "
                    "labels. If those are dates, give date_format (--date-format)."
                )
            x = others[0] if each is first else first
            raise InputError(
                f"{node.text} needs numbers, and {each.name} is a category. For a curve in each "
                f"level, write s({x.text}, by={each.text})."
            )


def _column_warnings(formula: Formula, schema: Schema) -> Iterator[str]:
    empty = sorted(
        name for name in schema.empty - set(formula.named) if not name.startswith(UNNAMED)
    )
    if formula.swept and empty:
        yield f'"." leaves out {listing(empty)}, where the first rows have no values.'
    if counting := [name for name in formula.swept if name in schema.row_numbers]:
        yield (
            f'"." takes in {listing(counting)}, which looks like an identifier. '
            "Subtract it from the formula if it is."
        )
    outer = (factor for factor in formula.nests if factor.op == "column")
    if divided := [factor.text for factor in outer if schema.kinds[factor.value] == "number"]:
        yield (
            f"{divided[0]} is a number, and {divided[0]}/x means {divided[0]} + {divided[0]}:x, as "
            f"in R. For a ratio write I({divided[0]} / x), and for levels C({divided[0]})/x."
        )
    bare = (factor.value for factor in formula.factors() if factor.op == "column")
    if as_text := [name for name in bare if name in schema.digits_as_text]:
        yield (
            f"The digits in {listing(as_text)} are stored as text, so they are taken as levels. "
            "Use I() for a number, or C() to say so."
        )


def column_kinds(nodes: list[Node], found: Mapping[str, Kind]) -> dict[str, Kind]:
    """How to read each column, given what the formula does with it."""
    uses: dict[str, set[str]] = defaultdict(set)

    def visit(node: Node, use: str) -> None:
        if node.op == "column":
            uses[node.value].add(use)
        elif (pair := evaluate.compared_with_text(node)) is not None:
            dated = "date" in map(found.get, pair[0].columns())
            visit(pair[0], "number" if dated and as_days(pair[1]) is not None else "category")
        elif node.op in (*LABELLERS, "|"):
            for child in node.children:
                visit(child.bare, "category")
        elif node.op == SERIES:
            visit(node.children[0], "number")
        else:
            for child in node.children:
                visit(child, "levels" if child is node.options.get("by") else "number")

    for node in nodes:
        visit(node, "as it is")
    kinds: dict[str, Kind] = {}
    for name, used in uses.items():
        kind = found[name]
        if kind in ("text", "code") and "number" in used:
            kind = "number"
        elif (used == {"category"} or "levels" in used) and kind in ("number", "date"):
            kind = "code" if kind == "number" else "text"
        kinds[name] = kind
    return kinds
