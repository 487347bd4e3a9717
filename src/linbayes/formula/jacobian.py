"""The slope of a transformed response in its column, which puts its density on that scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.linalg.arrays import Vector
from linbayes.formula.evaluate import Extent, numbers
from linbayes.formula.expressions import Node


def slope(node: Node, column: str, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """The derivative of an expression in one column. NaN where it has none."""
    node = node.bare
    if column not in node.columns() or node.op == "column":
        return np.full(len(chunk), float(column in node.columns()))
    a, b = (numbers(node.children[at], chunk, extents) for at in (0, -1))
    with np.errstate(all="ignore"):
        rules: dict[str, Callable[[], tuple[Any, ...]]] = {
            "+": lambda: (1, 1),
            "-": lambda: (1, -1),
            "*": lambda: (b, a),
            "/": lambda: (1 / b, -a / b**2),
            "**": lambda: (b * a ** (b - 1), a**b * np.log(a)),
            "neg": lambda: (-1,),
            "log": lambda: (1 / a,),
            "exp": lambda: (np.exp(a),),
            "sqrt": lambda: (0.5 / np.sqrt(a),),
            "abs": lambda: (np.sign(a),),
            "sin": lambda: (np.cos(a),),
            "cos": lambda: (-np.sin(a),),
            "center": lambda: (1,),
            "scale": lambda: (1 / extents[node.children[0].text].sd,),
        }
        partials = rules.get(node.op, lambda: (math.nan, math.nan))()
        total = np.zeros(len(chunk))
        for child, partial in zip(node.children, partials, strict=False):
            if column in child.columns():
                total += partial * slope(child, column, chunk, extents)
    return total
