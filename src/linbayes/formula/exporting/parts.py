"""The piecewise polynomials that every kind of term is exported as."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array
from linbayes.export.tree import Expression, Operand


class Part(NamedTuple):
    """A part is factor × Σ table[slot, j] variable ** j. Without an index of slots, it has one."""

    # It takes coefficients by column, on the first axis, to that table by slot and power.
    tabulate: Callable[[Array], Array]
    slot: Expression | None = None
    variable: Expression | None = None
    factor: Operand = 1.0
    is_short: bool = True  # the variable can be written out again for each slot


class Axis(NamedTuple):
    """An axis is some columns, of which any weighted sum is a sum of these parts."""

    width: int
    parts: list[Part]


def weighing(weights: Array) -> Callable[[Array], Array]:
    """Return the `tabulate` of a part whose columns have these tables: (slots, powers, columns)."""
    return partial(np.tensordot, weights, axes=1)
