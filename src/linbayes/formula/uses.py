"""This module finds how a formula uses each column, and so how a table must be read for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal

from linbayes.common.columns import Kind
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.dates import as_days
from linbayes.formula.expressions import (
    GROUPINGS,
    LABELLERS,
    LEARNED,
    PENALISED,
    SERIES,
    Node,
)
from linbayes.formula.terms.kinds import TERMS
from linbayes.formula.terms.term import Term

_Use = Literal["as it is", "number", "category", "by", "presence"]


def _uses(node: Node, use: _Use, stored: Mapping[str, Kind]) -> Iterator[tuple[str, _Use]]:
    """Yield each column within an expression, with the use that it is put to there."""
    if node.is_column:
        yield node.value, use
    elif (compared := evaluate.compared_with_text(node)) is not None:
        side, text = compared
        compares_dates = "date" in map(stored.get, side.columns()) and as_days(text) is not None
        yield from _uses(side, "number" if compares_dates else "category", stored)
    elif node.is_null_flag:
        yield from _uses(node.children[0].bare, "presence", stored)
    elif node.op in ("I", "()") and node.bare.gives_labels:
        yield from _uses(node.bare, use, stored)
    elif node.op in LABELLERS or node.is_grouping or node.fills_with_label:
        for child in node.children:
            yield from _uses(child.bare, "category", stored)
    elif node.is_flexible or node.varies_with_time:
        for child in node.children:
            yield from _uses(child, "as it is", stored)
    elif node.op == SERIES:
        yield from _uses(node.children[0], "number", stored)
    else:
        for child in node.children:
            yield from _uses(child, "by" if child is node.options.get("by") else "number", stored)


def column_kinds(nodes: Iterable[Node], stored: Mapping[str, Kind]) -> dict[str, Kind]:
    """Return how to read each column of these expressions, given how the table stores it."""
    uses: dict[str, set[_Use]] = defaultdict(set)
    for node in nodes:
        for name, use in _uses(node, "as it is", stored):
            uses[name].add(use)
    kinds: dict[str, Kind] = {}
    for name, used in uses.items():
        kind = stored[name]
        if kind in ("text", "code") and "number" in used:
            kind = "number"
        elif (used - {"presence"} == {"category"} or "by" in used) and kind in ("number", "date"):
            kind = "code" if kind == "number" else "text"
        kinds[name] = kind
    return kinds


def require_numbers(
    nodes: Iterable[Node], stored: Mapping[str, Kind], digits_as_text: Collection[str]
) -> None:
    """Refuse labels as the times of a series, a margin of a surface, or a varying slope's number.

    Reading them as numbers would fail too, but with a remedy that knows nothing of the term.
    """

    def holds_labels(part: Node) -> bool:
        is_number_too = part.name in digits_as_text or part.bare.is_calendar
        return not is_number_too and evaluate.is_categorical(part.bare, stored)

    for node in nodes:
        if node.op == SERIES and holds_labels(time := node.children[0]):
            raise InputError(
                f"{node.text} needs numbers or dates as its times, and {time.name} holds "
                "labels. If those are dates, give date_format (--date-format)."
            )
        if node.op not in ("te", "s:"):
            continue
        first, *others = node.children
        for part in filter(holds_labels, node.children if node.op == "te" else others):
            x = others[0] if part is first else first
            raise InputError(
                f"{node.text} needs numbers, and {part.name} is a category. For a curve in each "
                f"level, write s({x.text}, by={part.text})."
            )


def smooths_by_splitter(factors: Iterable[Node]) -> dict[Node, Node]:
    """Return each smooth that has a `by`, under the column that is that `by`."""
    return {by: node for node in factors if node.op == "s" for by in node.children[1:]}


def makes_several_columns(node: Node) -> bool:
    """Say whether a term is a basis, such as poly() or s(), whose columns only count together."""
    return TERMS.get(node.op, Term).basis


def learned_parts(node: Node) -> Iterator[Node]:
    """Yield the parts of an expression that only rows can define: scalings, bases and groups."""
    for part in node.walk():
        places_bumps = part.op in ("gauss", "sigmoid") and "centres" not in part.options
        if places_bumps or part.is_flexible or part.op in (*LEARNED, *PENALISED, *GROUPINGS):
            yield part
