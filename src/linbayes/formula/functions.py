"""This module lists the functions and operators that apply to each row's own values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.special import expit, xlogy

from linbayes.common.arrays import Mask, Numbers, Vector
from linbayes.formula.calendar_parts import PARTS


@dataclass(frozen=True)
class Function:
    """This holds all that parsing, evaluation and differentiation need of one function."""

    value: Callable[..., Vector | Mask]
    # The partial derivative in each argument, at their values. It is None for a step.
    derivative: Callable[..., tuple[Numbers, ...]] | None
    n_arguments: int = 1
    variadic: bool = False  # it also takes more arguments than that
    # Its arguments are NaN where they are empty, and it has a value wherever one of them has.
    accepts_nulls: bool = False
    restricted: bool = False  # some finite arguments leave it undefined or infinite
    bends: bool = False  # it is monotone, and stretches its argument unevenly


def _first_present(*arguments: Vector) -> Vector:
    """Return each row's first argument that is not NaN, as SQL's COALESCE does."""
    return reduce(lambda first, other: np.where(np.isnan(first), other, first), arguments)


def _is_first_present(*arguments: Vector) -> tuple[Vector, ...]:
    """Return the partial derivatives of `coalesce`: 1 in the argument that a row takes, else 0."""
    present = ~np.isnan(arguments)
    return tuple(1.0 * (present & (present.cumsum(axis=0) == 1)))


def _is_unclipped(x: Vector, low: Vector, high: Vector) -> tuple[Vector, ...]:
    """Return the partial derivatives of `clip`. At a bound, x's is that of a step up."""
    is_high = np.maximum(x, low) >= high
    taken = (x >= low) & ~is_high, (x < low) & ~is_high, is_high
    return tuple(np.where(is_taken, 1.0, 0.0) for is_taken in taken)


FUNCTIONS: Mapping[str, Function] = {
    "+": Function(np.add, lambda a, b: (1, 1), 2),
    "-": Function(np.subtract, lambda a, b: (1, -1), 2),
    "*": Function(np.multiply, lambda a, b: (b, a), 2),
    "/": Function(np.divide, lambda a, b: (1 / b, -a / b**2), 2, restricted=True, bends=True),
    "**": Function(
        np.power, lambda a, b: (b * a ** (b - 1), xlogy(a**b, a)), 2, restricted=True, bends=True
    ),
    "unary -": Function(np.negative, lambda a: (-1,)),
    "<": Function(np.less, None, 2),
    "<=": Function(np.less_equal, None, 2),
    ">": Function(np.greater, None, 2),
    ">=": Function(np.greater_equal, None, 2),
    "==": Function(np.equal, None, 2),
    "!=": Function(np.not_equal, None, 2),
    "I": Function(np.positive, lambda a: (1,)),
    "log": Function(np.log, lambda a: (1 / a,), restricted=True, bends=True),
    "exp": Function(np.exp, lambda a: (np.exp(a),), restricted=True, bends=True),
    "sqrt": Function(np.sqrt, lambda a: (0.5 / np.sqrt(a),), restricted=True, bends=True),
    "abs": Function(np.abs, lambda a: (np.sign(a),)),
    "sin": Function(np.sin, lambda a: (np.cos(a),)),
    "cos": Function(np.cos, lambda a: (-np.sin(a),)),
    "log2": Function(np.log2, lambda a: (1 / (a * np.log(2)),), restricted=True, bends=True),
    "log10": Function(np.log10, lambda a: (1 / (a * np.log(10)),), restricted=True, bends=True),
    "arctan": Function(np.arctan, lambda a: (1 / (1 + a * a),), bends=True),
    "tanh": Function(np.tanh, lambda a: (1 - np.tanh(a) ** 2,), bends=True),
    "expit": Function(expit, lambda a: (expit(a) * expit(-a),), bends=True),
    "coalesce": Function(_first_present, _is_first_present, 2, variadic=True, accepts_nulls=True),
    # The parser gives fill(x) its second argument, which is the median of x.
    "fill": Function(_first_present, _is_first_present, 2, accepts_nulls=True),
    "isna": Function(np.isnan, None, accepts_nulls=True),
    "clip": Function(np.clip, _is_unclipped, 3),
    **{name: Function(part.value, None) for name, part in PARTS.items()},
}
"""Each function is under the name that a formula calls it, which is also its node's `op`."""

ACCEPTING_NULLS = frozenset(name for name, function in FUNCTIONS.items() if function.accepts_nulls)
RESTRICTED = frozenset(name for name, function in FUNCTIONS.items() if function.restricted)
BENDING = frozenset(name for name, function in FUNCTIONS.items() if function.bends)
