"""A curve that is written out as arithmetic, with exact derivatives in its parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from linbayes.common.arrays import Array
from linbayes.core.families.curves.function import CurveFunction
from linbayes.core.families.jet import Values
from linbayes.core.families.links import IDENTITY, Link
from linbayes.formula.calendar_parts import PARTS
from linbayes.formula.dates import as_days
from linbayes.formula.expressions import COMPARISONS, Node
from linbayes.formula.functions import FUNCTIONS

PARAMETER = "parameter"
"""The `op` of a name that `start` gives a value."""

_WITH_CORNERS = ("abs", "clip", *COMPARISONS)
_NOT_LINEAR = 2  # a degree, which stands for any that is above 1

_Slopes: TypeAlias = dict[int, Values]
"""An expression's derivative in each parameter that it holds, by that parameter's number."""


def parameters_in(node: Node) -> list[str]:
    """Return the name of each parameter in an expression, once for each use."""
    return [part.value for part in node.walk() if part.op == PARAMETER]


def is_arithmetic(node: Node) -> bool:
    """Say whether a call takes plain numbers, so that a parameter may be among them."""
    function = FUNCTIONS.get(node.op)
    if function is None or function.accepts_nulls or node.op in PARTS:
        return False
    return not (node.is_comparison and any(child.is_text for child in node.children))


def inputs_of(node: Node) -> Iterator[Node]:
    """Yield the parts that are read from the rows: columns, and calls such as scale(x).

    Arithmetic on those stays in the curve, so that log(dose) may be infinite at a dose of 0.
    """
    node = node.bare
    if is_arithmetic(node):
        for child in node.children:
            yield from inputs_of(child)
    elif node.columns():
        yield node


def _degree(node: Node, names: set[str]) -> int:
    """Return 0 for an expression without these parameters, and 1 for one that is linear in them."""
    node = node.bare
    if node.op == PARAMETER:
        return int(node.value in names)
    degrees = [_degree(child, names) for child in node.children]
    if node.op in ("+", "-", "unary -") or not any(degrees):
        return max(degrees, default=0)
    if node.op == "*":
        return min(sum(degrees), _NOT_LINEAR)
    return degrees[0] if node.op == "/" and not degrees[1] else _NOT_LINEAR


def _product(outer: Values, inner: Values) -> Values:
    """Multiply two factors of the chain rule. At the edge of a domain, 0 outweighs an infinity."""
    if isinstance(inner, float) and inner == 1.0:
        return outer
    product = outer * inner
    if not np.isnan(product).any():
        return product
    return np.where(np.equal(outer, 0) | np.equal(inner, 0), 0.0, product)


@dataclass(frozen=True)
class Expression(CurveFunction):
    """A curve that is a tree of the formulas' own functions. Nothing in it is ever executed."""

    tree: Node
    parameters: tuple[str, ...]
    inputs: tuple[Node, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.parameters

    @property
    def scales(self) -> tuple[Link, ...]:
        return (IDENTITY,) * len(self.parameters)

    @cached_property
    def linear(self) -> tuple[int, ...]:
        chosen: set[str] = set()
        for name in dict.fromkeys(parameters_in(self.tree)):
            if _degree(self.tree, chosen | {name}) == 1:
                chosen.add(name)
        return tuple(at for at, name in enumerate(self.parameters) if name in chosen)

    @cached_property
    def has_corners(self) -> bool:
        return any(part.op in _WITH_CORNERS and parameters_in(part) for part in self.tree.walk())

    def mean(
        self, theta: Array, inputs: Sequence[Array], *, slopes: bool
    ) -> tuple[Array, Sequence[Values]]:
        known: dict[str, tuple[Values, _Slopes]] = {
            node.text: (values, {}) for node, values in zip(self.inputs, inputs, strict=True)
        }
        for number, name in enumerate(self.parameters):
            known[name] = theta[number], {number: 1.0} if slopes else {}
        value, derivatives = _evaluated(self.tree, known)
        by_parameter = [derivatives.get(at, 0.0) for at in range(len(theta))] if slopes else []
        return np.asarray(value), by_parameter


def _evaluated(node: Node, known: dict[str, tuple[Values, _Slopes]]) -> tuple[Values, _Slopes]:
    """Return an expression's value and derivatives. `known` keeps each part's, by its text."""
    node = node.bare
    key = node.value if node.op == PARAMETER else node.text
    if key in known:
        return known[key]
    if not node.children:
        return np.float64(as_days(node.value) if node.is_text else node.value), {}
    function = FUNCTIONS[node.op]
    values, inner = zip(*(_evaluated(child, known) for child in node.children), strict=True)
    derivatives: _Slopes = {}
    if function.derivative is not None and any(inner):
        for outer, of_child in zip(function.derivative(*values), inner, strict=True):
            for number, slope in of_child.items():
                term = _product(outer, slope)
                derivatives[number] = derivatives[number] + term if number in derivatives else term
    known[key] = np.asarray(function.value(*values), np.float64), derivatives
    return known[key]
