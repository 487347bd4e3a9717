"""The slope of an expression in one of its columns."""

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
    """Return each row's slope, by the chain rule. A comparison is taken to have that of `jump`."""
    node = node.bare
    if column not in node.columns():
        return np.zeros(len(chunk))
    if node.op == "column":
        return np.ones(len(chunk))
    if node.op in STANDARDISERS:
        inner = slope(node.children[0], column, chunk, extents, jump)
        return inner / (extents[node.children[0].text].sd or 1.0) if node.op == "scale" else inner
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
                moves = factor != 0
                inner = slope(child, column, chunk.filter(moves), extents, jump)
                total[moves] += np.where(inner == 0, 0.0, factor[moves] * inner)
    return total
