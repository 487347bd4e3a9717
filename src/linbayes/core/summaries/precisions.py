"""This module carries weights that are precisions from a table's rows to a family's likelihood.

In a family's fit a block's `weight` counts its rows, so a precision goes in `Block.precision`.
Solvers hand a family nothing but the responses, so there each response is packed into a record with
its precision. The responses may be floats, class numbers or bounds, so their type is open.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from linbayes.common.arrays import Vector

_FIELDS = ("response", "precision")


def packed(y: NDArray[Any], precision: Vector | None) -> NDArray[Any]:
    """Return the responses, which may be bounds, as records with their precisions, if any."""
    if precision is None:
        return y
    records = np.empty(len(y), list(zip(_FIELDS, (y.dtype, np.float64), strict=True)))
    records["response"], records["precision"] = y, precision
    return records


def unpacked(y: NDArray[Any]) -> tuple[NDArray[Any], Vector | None]:
    """Return the responses and the precisions that `packed` was given."""
    return (y["response"], y["precision"]) if y.dtype.names == _FIELDS else (y, None)
