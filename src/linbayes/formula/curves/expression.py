"""A curve that is written out as arithmetic, with exact derivatives in its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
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

_Step: TypeAlias = tuple[Node, list[int]]
"""A part of an expression, and the places of its arguments among the earlier values."""

_Product: TypeAlias = Callable[[Values, Values], Values]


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
    """Multiply two factors of the chain rule, which are often plain ones."""
    if isinstance(inner, float) and inner == 1.0:
        return outer
    return inner if isinstance(outer, float) and outer == 1.0 else outer * inner


def _product_at_edge(outer: Values, inner: Values) -> Values:
    """Multiply them so that 0 outweighs an infinity, as it does at the edge of a domain."""
    return np.where(np.equal(outer, 0) | np.equal(inner, 0), 0.0, outer * inner)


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

    @cached_property
    def _steps(self) -> tuple[list[_Step], int]:
        """The tree's distinct calls and numbers in the order of their use, and the last's place.

        The parameters have the first places, the inputs the next, and each step the one after.
        """
        keys = [*self.parameters, *(node.text for node in self.inputs)]
        places = {key: at for at, key in reversed(list(enumerate(keys)))}
        steps: list[_Step] = []

        def place_of(node: Node) -> int:
            node = node.bare
            key = node.value if node.op == PARAMETER else node.text
            if key not in places:
                steps.append((node, [place_of(child) for child in node.children]))
                places[key] = len(keys) + len(steps) - 1
            return places[key]

        return steps, place_of(self.tree)

    def mean(
        self, theta: Array, inputs: Sequence[Array], *, slopes: bool
    ) -> tuple[Array, Sequence[Values]]:
        value, derivatives = self._evaluated(theta, inputs, _product if slopes else None)
        if any(np.isnan(slope).any() for slope in derivatives.values()):
            derivatives = self._evaluated(theta, inputs, _product_at_edge)[1]
        by_parameter = [derivatives.get(at, 0.0) for at in range(len(theta))] if slopes else []
        return np.asarray(value), by_parameter

    def _evaluated(
        self, theta: Array, inputs: Sequence[Array], product: _Product | None
    ) -> tuple[Values, _Slopes]:
        """Return the value and, given the product for the chain rule, the derivatives."""
        steps, last = self._steps
        values: list[Values] = [*theta, *inputs]
        slopes: list[_Slopes] = [{number: 1.0} for number in range(len(theta))]
        slopes += [{} for _ in inputs]
        for node, children in steps:
            derivatives: _Slopes = {}
            slopes.append(derivatives)
            if not children:
                values.append(np.float64(as_days(node.value) if node.is_text else node.value))
                continue
            function, arguments = FUNCTIONS[node.op], [values[at] for at in children]
            values.append(np.asarray(function.value(*arguments), np.float64))
            if product and function.derivative and any(slopes[at] for at in children):
                for outer, at in zip(function.derivative(*arguments), children, strict=True):
                    for number, slope in slopes[at].items():
                        term = product(outer, slope)
                        is_first = number not in derivatives
                        derivatives[number] = term if is_first else derivatives[number] + term
        return values[last], slopes[last] if product else {}
