"""A column that says how much each row counts: its weight, or its known standard error."""

from __future__ import annotations

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.linalg.arrays import Vector
from linbayes.errors import InputError


class ErrorColumn(str):
    """The name of a column of standard errors, where a column of weights could stand."""


def weights_of(name: str, chunk: Chunk) -> Vector:
    """A standard error gives its precision. NaN where a cell is empty."""
    values = np.asarray(chunk.columns[name])
    return 1 / values**2 if isinstance(name, ErrorColumn) else values


def checked_weights(name: str, chunk: Chunk) -> Vector:
    values, errors = np.asarray(chunk.columns[name]), isinstance(name, ErrorColumn)
    if (bad := (values <= 0 if errors else values < 0) | np.isinf(values)).any():
        at = int(bad.argmax())
        rule = "Weights must be finite and not negative"
        if errors:
            rule = "A standard error must be finite and above zero"
        raise InputError(f"{rule}, but {name} is {values[at]:g} in {chunk.row(at)}.")
    return weights_of(name, chunk)
