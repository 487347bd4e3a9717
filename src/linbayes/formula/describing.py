"""This module describes a formula's parts, for code that should not know how they are built."""

from __future__ import annotations

import re
from typing import NamedTuple

from linbayes.formula.design import Design
from linbayes.formula.expressions import LEARNED, Node, column_node
from linbayes.formula.terms.flex import Flex
from linbayes.formula.terms.kinds import TERMS

_UNIT_IN_NAME = re.compile(r"(?i)(?<![a-z])(second|minute|hour|day|week|month|year)s?(?![a-z])")


class JointSmooth(NamedTuple):
    """A smooth of two columns is a surface, or a slope in the second that varies with the first."""

    first: str
    second: str
    is_surface: bool


def joint_smooths(design: Design) -> list[JointSmooth]:
    """List the smooths of two columns, which are written te(x, z) or s(x):z."""
    nodes = (term.node for term in design.smooths if term.node.op != "s")
    return [
        JointSmooth(node.children[0].name, node.children[1].name, node.op == "te") for node in nodes
    ]


def curved_columns(design: Design) -> list[str]:
    """List, once each, the columns or expressions that have a smooth curve of their own."""
    nodes = (term.node for term in design.smooths if term.node.op == "s")
    flexible = (term.node for term in flexible_curves(design) if term.node.options.get("k") != 1)
    return list(dict.fromkeys(node.children[0].name for node in (*nodes, *flexible)))


def flexible_curves(design: Design) -> list[Flex]:
    """List the flex terms of one number that has over two values."""
    terms = (design.factors[node] for node in design.formula.factors() if node.is_penalised)
    return [term for term in terms if isinstance(term, Flex) and term.is_curve]


def acting_together(design: Design) -> list[list[str]]:
    """List the inputs of each flexible term that has several."""
    nodes = (node for node in design.formula.factors() if node.is_flexible)
    return [[child.name for child in node.children] for node in nodes if len(node.children) > 1]


def written_column(design: Design, name: str) -> str:
    """Write a column as the formula has it, where that is one number or a category."""
    for node in design.factors:
        if node.columns() == [name] and node.op in ("C", "log", "sqrt", "scale"):
            return node.text
    return column_node(name).text


def is_row_arithmetic(node: Node) -> bool:
    """Say whether an expression is a number that each row's own values decide."""
    if node.op == "text":
        return False
    return not any(part.op in (*LEARNED, *TERMS) for part in node.walk())


def time_with_unit(design: Design, time: float) -> str:
    """Write a censored time in days if it is a gap between dates, or else in its column's unit."""
    response = design.formula.responses[0]
    end = response.children[-2] if response.op == "Surv" else response.children[-1]
    if end.bare.op == "-" and all(design.kinds[name] == "date" for name in end.columns()):
        return f"{time:g} days"
    if end.bare.op == "column" and (unit := _UNIT_IN_NAME.search(end.name)):
        return f"{time:g} {unit[1].lower()}{'' if time == 1 else 's'}"
    return f"{time:g} (in the units of {end.name})"
