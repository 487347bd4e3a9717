"""The slope of an expression in one of its columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import xlogy

from linbayes.core.common.columns import Chunk
from linbayes.core.linalg.arrays import Vector
from linbayes.formula.evaluate import Extent, numbers
from linbayes.formula.expressions import COMPARISONS, Node


def slope(
    node: Node, column: str, chunk: Chunk, extents: Mapping[str, Extent], jump: float = math.nan
) -> Vector:
    """`jump` is the slope that a comparison is taken to have."""
    node = node.bare
    if node.op in COMPARISONS and column in node.columns():
        return np.full(len(chunk), jump)
    if column not in node.columns():
        return np.zeros(len(chunk))
    if node.op == "column":
        return np.ones(len(chunk))
    a, b = (numbers(node.children[at], chunk, extents) for at in (0, -1))
    with np.errstate(all="ignore"):
        rules: dict[str, Callable[[], tuple[Any, ...]]] = {
            "+": lambda: (1, 1),
            "-": lambda: (1, -1),
            "*": lambda: (b, a),
            "/": lambda: (1 / b, -a / b**2),
            "**": lambda: (b * a ** (b - 1), xlogy(a**b, a)),
            "neg": lambda: (-1,),
            "log": lambda: (1 / a,),
            "exp": lambda: (np.exp(a),),
            "sqrt": lambda: (0.5 / np.sqrt(a),),
            "abs": lambda: (np.sign(a),),
            "sin": lambda: (np.cos(a),),
            "cos": lambda: (-np.sin(a),),
            "center": lambda: (1,),
            "scale": lambda: (1 / (extents[node.children[0].text].sd or 1.0),),
        }
        partials = rules[node.op]()
        total = np.zeros(len(chunk))
        for child, partial in zip(node.children, partials, strict=False):
            if column in child.columns():
                inner = slope(child, column, chunk, extents, jump)
                # At the edge of a domain, as in x * sqrt(x), a zero outweighs an infinity.
                total += np.where((partial == 0) | (inner == 0), 0.0, partial * inner)
    return total
