"""An expression as a function of one of its names, while its other columns keep their values."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.common.columns import Chunk
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.functions import FUNCTIONS

RowFunction = Callable[[Matrix], Matrix]
"""It takes several values for each row, as (rows, values), to an array that broadcasts to those."""


def as_function(node: Node, names: Collection[str], rows: Chunk) -> RowFunction:
    """Return the expression as a function of the variable that goes by these names."""
    node = node.bare
    if not any(name in names for name in node.columns()):
        fixed = evaluate.numbers(node, rows, {})[:, None]
        return lambda _: fixed
    if node.is_column:
        return lambda variable: variable
    if node.op not in FUNCTIONS or any(child.is_text for child in node.children):
        raise InputError(f"In {node.text}, the response stands for its mean, which is a number.")
    function = FUNCTIONS[node.op].value
    arguments = [as_function(child, names, rows) for child in node.children]

    def applied(variable: Matrix) -> Matrix:
        with np.errstate(all="ignore"):
            values = np.asarray(function(*(of(variable) for of in arguments)), np.float64)
        if not np.isfinite(values).all():
            raise InputError(
                f"{node.text} is infinite or undefined at some means that the model finds "
                "possible. Keep it defined, as clip(x, lo, hi) can."
            )
        return values

    return applied
