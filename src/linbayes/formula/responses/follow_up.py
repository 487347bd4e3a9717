"""This module reads the arguments of `Surv`: which are dates, and which columns give them away."""

from __future__ import annotations

from collections.abc import Callable, Collection

from linbayes.formula.expressions import COMPARISONS, Node
from linbayes.formula.functions import ACCEPTING_NULLS

_LEAST_ORIGIN = 1000  # a number this large that is taken from a date is itself one, in days


def count_dates(node: Node, is_date: Callable[[str], bool]) -> int:
    """Count the dates that an expression adds, less those that it subtracts. A duration has 0.

    `is_date` says which columns are dates of the calendar.
    """
    node = node.bare
    if node.is_column:
        return int(is_date(node.value))
    if node.op == "text":
        return 1
    if node.op in ("number", *COMPARISONS):
        return 0
    counts = [count_dates(child, is_date) for child in node.children]
    if node.op == "-" and (subtracted := node.children[1].bare).op == "number":
        return 0 if subtracted.value > _LEAST_ORIGIN else counts[0]
    if node.op == "+":
        return sum(counts)
    if node.op in ("-", "unary -"):
        return sum(counts[:-1]) - counts[-1]
    return max(counts, key=abs)


def date_within(node: Node, is_date: Callable[[str], bool]) -> Node:
    """Return the part of an expression that makes it a date."""
    if node.op in ("column", "text", *ACCEPTING_NULLS):
        return node
    dated = next(child for child in node.children if count_dates(child, is_date))
    return date_within(dated, is_date)


def origin_columns(time: Node) -> set[str]:
    """Return the columns that a time is counted from, as `entered` is in `left - entered`."""
    differences = (part.children for part in time.walk() if part.op == "-")
    return {name for end, origin in differences if end.columns() for name in origin.columns()}


def revealing_columns(node: Node, predictors: Collection[str], known: Collection[str]) -> list[str]:
    """Return the predictors that determine an expression, given the columns `known` at entry."""
    if node.is_column:
        return [node.value] if node.value in predictors and node.value not in known else []
    unknown = [child for child in node.children if set(child.columns()) - set(known)]
    if node.op in ("-", "/") and node.children[0].columns():
        unknown = unknown[:1]  # what follows is an origin or a unit
    by_child = [revealing_columns(child, predictors, known) for child in unknown]
    if node.op not in ACCEPTING_NULLS and not all(by_child):
        return []
    return list(dict.fromkeys(name for names in by_child for name in names))


def without_log(time: Node) -> Node:
    """Return t for log(t), and any other time as it is."""
    return time.bare.children[0] if time.bare.op == "log" else time


def tests_equality(status: Node) -> bool:
    """Say whether a status is written with == or !=."""
    return any(part.op in ("==", "!=") for part in status.walk())
