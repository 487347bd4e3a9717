"""From a formula and a table to a frozen design: the kinds of columns, levels and classes."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from linbayes.core.columns import Kind, resolve_name
from linbayes.core.labels import find_label, label_of, sorted_labels
from linbayes.core.notices import Notice
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import BASES, Node
from linbayes.formula.parser import Formula, parse
from linbayes.formula.survey import Survey, survey, transform_arguments
from linbayes.model.rows import Rows, usable
from linbayes.sources.grid import UNNAMED
from linbayes.sources.kinds import Schema
from linbayes.sources.tables import Table

MAX_CLASSES = 200


@dataclass
class Plan:
    """A formula read against a table, before any pass over the rows."""

    text: str
    table: Table
    weights: str | None
    notices: list[Notice] = field(default_factory=list)

    def __post_init__(self) -> None:
        schema = self.table.schema
        if self.weights is not None:
            if not isinstance(self.weights, str):
                raise InputError("weights must be the name of a column.")
            self.weights = resolve_name(self.weights, schema.kinds, " for the weights")
        self.not_in_dot = (*sorted(schema.empty), *filter(None, [self.weights]))
        self.formula = parse(self.text, list(schema.kinds), self.not_in_dot)
        self.kinds = _column_kinds(self.formula, schema)
        if self.weights is not None:
            self.kinds[self.weights] = "number"
        for response in self.formula.responses:
            if response.op in BASES:
                raise InputError(
                    f"{response.name} makes several columns, so it can't be a response."
                )
        if self.formula.swept:
            empty = [
                n
                for n in sorted(schema.empty)
                if n not in self.formula.named and not n.startswith(UNNAMED)
            ]
            self._note(empty, '"." leaves out {}, where the first rows have no values.')
            counting = [name for name in self.formula.swept if name in schema.row_numbers]
            self._note(
                counting,
                '"." takes in {}, which looks like an identifier. '
                "Subtract it from the formula if it is.",
            )
        as_text = [
            f.value
            for f in self.formula.factors()
            if f.op == "column" and f.value in schema.digits_as_text
        ]
        self._note(
            as_text,
            "The digits in {} are stored as text, so they are taken as levels. "
            "Use I() for a number, or C() to say so.",
        )

    def _note(self, names: Sequence[str], sentence: str) -> None:
        if names:
            self.notices.append(Notice("data", sentence.format(listing(names))))

    def _may_be_binary(self) -> bool:
        """False if the first rows already show a third value of the response."""
        response = self.formula.responses[0]
        head = None if transform_arguments([response]) else self.table.head(self.kinds)
        rows = head and usable(self.weights, head)
        return not rows or len(np.unique(evaluate.numbers(response, rows, {}))) < 3

    def settle(
        self,
        rows: Rows,
        classify: bool | None,
        *,
        counts: bool,
        baseline: Mapping[str, Any],
        event: Any,
    ) -> Design:
        """Survey the rows if need be. With `classify` None, the response decides."""
        formula, kinds = self.formula, self.kinds
        response = formula.responses[0]
        labelled = [r for r in formula.responses if evaluate.is_categorical(r, kinds)]
        if classify is None and (
            labelled or len(formula.responses) > 1 or not self._may_be_binary()
        ):
            classify = bool(labelled)
        if classify and len(formula.responses) > 1:
            raise InputError("A classifier takes one response. Several need to be numbers.")
        if classify is False and (
            words := [r for r in labelled if not evaluate.is_boolean(r, kinds)]
        ):
            raise InputError(
                f"{words[0].name} holds categories, and regression needs numbers. "
                f"Use a classifier, such as bayes-logistic."
            )
        factors = [factor for factor in formula.factors() if evaluate.is_categorical(factor, kinds)]
        unknown = [factor for factor in factors if not evaluate.is_boolean(factor, kinds)] + [
            response
        ] * bool(classify)
        arguments = transform_arguments([*formula.factors(), *formula.responses])
        found = Survey(0, {}, {}, set())
        extents: dict[str, evaluate.Extent] = {}
        if unknown or arguments or classify is None:
            rows.keep()
            undecided = response if classify is None else None
            result, extents = survey(
                rows.parts, kinds, self.weights if counts else None, arguments, unknown, undecided
            )
            if result is None:
                raise rows.none_left()
            found = result
        if classify is None and (len(found.few_values) == 2 or found.few_values <= {0.0, 1.0}):
            classify, found.levels[response] = True, set(map(label_of, found.few_values))
        firsts = self._baselines(baseline, [*factors, *[response] * bool(classify)])
        levels = {f.text: self._levels(f, found, firsts.get(f)) for f in factors}
        classes = self._classes(response, found, firsts.get(response), event) if classify else ()
        if event is not None and not classify:
            raise InputError("event names a class, and this model is a regression.")
        visible = set(formula.named) | set(formula.swept)
        columns = tuple(name for name in self.table.schema.kinds if name in visible)
        hidden = tuple(name for name in self.not_in_dot if name in visible)
        return Design(self.text, columns, hidden, kinds, levels, extents, classes, False)

    def _baselines(self, baseline: Mapping[str, Any], factors: list[Node]) -> dict[Node, Any]:
        firsts = {f: f.options["baseline"] for f in factors if "baseline" in f.options}
        by_name = {name: f for f in factors for name in (f.name, *f.columns())}
        if not isinstance(baseline, Mapping):
            raise InputError('baseline gives a level by column: {"race": "white"}.')
        for name, level in baseline.items():
            if not by_name:
                raise InputError("baseline needs a categorical term, and the formula has none.")
            firsts[by_name[resolve_name(name, by_name, " among the formula's categories")]] = level
        return firsts

    def _ordered(self, node: Node, found: Survey, first: Any) -> list[str]:
        present = found.levels.get(node, {"False", "True"})
        inner = (node.children[0] if node.op == "C" else node).bare
        declared = map(label_of, self.table.schema.orders.get(inner.name, ()))
        levels = [
            level
            for level in dict.fromkeys([*declared, *sorted_labels(present)])
            if level in present
        ]
        self._check_spellings(node, levels)
        if first is not None:
            levels.insert(0, levels.pop(_place(first, levels, node, "baseline")))
        return levels

    def _levels(self, factor: Node, found: Survey, first: Any) -> tuple[str, ...]:
        levels = self._ordered(factor, found, first)
        if factor.op == "column" and len(levels) > max(0.9 * found.n_rows, 7):
            if factor.value in self.formula.swept:
                raise InputError(
                    f'"." takes in {factor.name}, which has {len(levels):,} different values in '
                    f"{counted(found.n_rows, 'row')} and looks like an identifier. Leave it out "
                    f'with ". - {factor.text}", or name it in the formula to keep it.'
                )
            self._note(
                [factor.name], "Nearly every row has its own level of {}, as with an identifier."
            )
        if len(levels) == 1:
            self._note([factor.name], "There is only one level of {}, so it can have no effect.")
        return tuple(levels)

    def _classes(self, response: Node, found: Survey, first: Any, event: Any) -> tuple[str, ...]:
        classes = self._ordered(response, found, first)
        fractions = self.kinds.get(response.name) == "number" and any(
            "." in label for label in classes
        )
        if len(classes) > MAX_CLASSES or (fractions and len(classes) > max(10, found.n_rows / 4)):
            raise InputError(
                f"{response.name} has {len(classes):,} different values, too many for classes (the "
                f"limit "
                f"is {MAX_CLASSES}). If it is a measurement, use a regression model."
            )
        if len(classes) < 2:
            raise InputError(
                f"{response.name} has only one class, {quoted(classes[0])}, among the rows used. "
                "A classifier needs at least two."
            )
        if event is not None:
            if len(classes) > 2:
                raise InputError(
                    f"event is for two classes, and {response.name} has {len(classes)}. "
                    f"Use baseline."
                )
            classes.append(classes.pop(_place(event, classes, response, "event")))
        return tuple(classes)

    def _check_spellings(self, node: Node, levels: Iterable[str]) -> None:
        alike = defaultdict(list)
        for level in levels:
            alike[unicodedata.normalize("NFKC", level).casefold().rstrip(".,; 。")].append(
                quoted(level)
            )
        if clashes := [" and ".join(group) for group in alike.values() if len(group) > 1]:
            text = (
                f"{node.name} has levels that differ only by letter case, width or a final stop: "
                f"{'; '.join(clashes[:5])}. They are kept apart."
            )
            self.notices.append(Notice("data", text))
        for word in alike.keys() & {"na", "n/a", "nan", "null", "#n/a"}:
            text = (
                f"{node.name} has a level {alike[word][0]}, which is kept as a level. "
                f"If it means missing, empty those cells."
            )
            self.notices.append(Notice("data", text))


def _place(value: Any, levels: list[str], node: Node, role: str) -> int:
    at = find_label(value, levels)
    if at is None:
        raise InputError(
            f"The {role} {quoted(value)} is not a value of {node.name}. It has {listing(levels)}."
        )
    return at


def _column_kinds(formula: Formula, schema: Schema) -> dict[str, Kind]:
    """How to read each column, given what the formula does with it."""
    uses: dict[str, set[str]] = defaultdict(set)

    def visit(node: Node, use: str) -> None:
        if node.op == "column":
            uses[node.value].add(use)
        elif (pair := evaluate.compared_with_text(node)) is not None:
            visit(pair[0], "category")
        elif node.op == "C":
            visit(node.children[0].bare, "category")
        else:
            for child in node.children:
                visit(child, "number")

    for node in [*formula.responses, *formula.factors()]:
        visit(node, "as it is")
    kinds: dict[str, Kind] = {}
    for name, used in uses.items():
        kind = schema.kinds[name]
        if kind in ("text", "code") and "number" in used:
            kind = "number"
        elif used == {"category"} and kind in ("number", "date"):
            kind = "code" if kind == "number" else "text"
        kinds[name] = kind
    return kinds
