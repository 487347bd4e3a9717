"""This module differentiates an expression with respect to one of its columns."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.formula.evaluate import Extent, arguments
from linbayes.formula.expressions import STANDARDISERS, Node
from linbayes.formula.functions import FUNCTIONS


def slope(
    node: Node, column: str, chunk: Chunk, extents: Mapping[str, Extent], jump: float = math.nan
) -> Vector:
    """Return ∂node / ∂column in each row, by the chain rule.

    A comparison is a step and has no derivative, so it is given the slope `jump`.
    """
    node = node.bare
    if column not in node.columns():
        return np.zeros(len(chunk))
    if node.op == "column":
        return np.ones(len(chunk))
    if node.op in STANDARDISERS:
        inner_slope = slope(node.children[0], column, chunk, extents, jump)
        return (
            inner_slope / (extents[node.children[0].text].sd or 1.0)
            if node.op == "scale"
            else inner_slope
        )
    function = FUNCTIONS[node.op]
    if function.derivative is None:
        return np.full(len(chunk), jump)
    total = np.zeros(len(chunk))
    with np.errstate(all="ignore"):
        partials = function.derivative(*arguments(node, chunk, extents))
        for child, partial in zip(node.children, partials, strict=True):
            if column in child.columns():
                # At the edge of a domain, as in x * sqrt(x), a zero outweighs an infinity.
                factor = np.broadcast_to(partial, len(chunk))
                nonzero = factor != 0
                inner_slope = slope(child, column, chunk.filter(nonzero), extents, jump)
                total[nonzero] += np.where(inner_slope == 0, 0.0, factor[nonzero] * inner_slope)
    return total
