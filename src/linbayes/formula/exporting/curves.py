"""A curve's mean in one row, given the tree of each of its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from linbayes.core.families.curves.named import NamedCurve
from linbayes.export import tree
from linbayes.export.tree import Expression, call, shared, where
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.curves.expression import PARAMETER
from linbayes.formula.exporting.row import Row
from linbayes.formula.expressions import Node


def _logistic(falling: Expression) -> Expression:
    return 1 / (1 + tree.exp(falling))


def _hill(x: Expression, log_ed50: Expression, slope: Expression) -> Expression:
    at_zero = where(call(">", slope, 0), 0, 1)
    return where(call(">", x, 0), _logistic(slope * (log_ed50 - tree.log(x))), at_zero)


def _hyperbola(x: Expression, log_half: Expression) -> Expression:
    return x / (x + tree.exp(log_half))


SHAPES: Mapping[str, Callable[..., Expression]] = {
    "hill": _hill,
    "emax": _hyperbola,
    "michaelis": _hyperbola,
    "logistic": lambda x, midpoint, rate: _logistic(rate * (midpoint - x)),
    "gompertz": lambda x, inflection, rate: tree.exp(-tree.exp(rate * (inflection - x))),
    "decay": lambda x, log_half_life: tree.exp(-math.log(2) * x * tree.exp(-log_half_life)),
}
"""The shape of each named curve, from its input and the parameters of its shape on their scales."""

_INVERSES: Mapping[str, Callable[[Expression], Expression]] = {
    "identity": lambda value: value,
    "log": tree.exp,
    "logit": lambda value: _logistic(-value),
}


class _RowWithParameters(Row):
    """A row in whose expressions each parameter stands for its own tree."""

    def __init__(self, design: CurveDesign, parameters: Mapping[str, Expression]) -> None:
        super().__init__(design)
        self.parameters = parameters

    def _number(self, node: Node) -> Expression:
        is_parameter = node.bare.op == PARAMETER
        return self.parameters[node.bare.value] if is_parameter else super()._number(node)


def curve_value(
    row: Row, design: CurveDesign, parameters: Mapping[str, Expression]
) -> tuple[Expression, Expression]:
    """Return the mean, and the condition that it is defined. Parameters are on their scales."""
    function, formula = design.layout.curve.function, design.formula
    parameters = {name: shared(value) for name, value in parameters.items()}
    if not isinstance(function, NamedCurve):
        with_parameters = _RowWithParameters(design, parameters)
        return with_parameters.number(formula.written), with_parameters.is_defined(formula.written)
    x = row.number(formula.node.children[0])
    fixed = {name: tree.constant(value) for name, value in function.fixed_shapes.items()}
    s = shared(
        SHAPES[function.name](x, *({**parameters, **fixed}[name] for name in function.shapes))
    )
    terms = []
    for name, level in function.levels.items():
        if name in function.fixed:
            value = tree.constant(function.fixed[name])
        else:
            value = _INVERSES[function.scale_of(name).name](parameters[name])
        terms.append(value * (level.at_start + level.rise * s))
    return tree.total(terms), call(">=", x, 0) if function.of_doses else tree.ALWAYS
