"""Basis functions of one variable."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from scipy.special import expit

from linbayes.core.common import checks
from linbayes.core.linalg.arrays import Matrix, Vector, finite_array
from linbayes.errors import InputError

Shape = Literal["gauss", "sigmoid"]

MAX_DEGREE = 30
MAX_BUMPS = 1000


def place_bumps(
    low: float, high: float, n: int, centres: Any = None, width: float | None = None
) -> tuple[Vector, float]:
    """The user's centres and width, or centres spread over the range and their spacing."""
    if centres is None:
        n = checks.whole_number("The number of basis functions", n, high=MAX_BUMPS)
        points = np.linspace(low, high, n) if n > 1 else np.array([(low + high) / 2])
    else:
        points = finite_array("centres", centres)
        if points.ndim != 1 or not 0 < len(points) <= MAX_BUMPS:
            raise InputError(f"centres must be a list of 1 to {MAX_BUMPS:,} numbers.")
    if width is not None:
        return points, checks.number("width", width, strict=True)
    spacing = float(np.ptp(points)) / max(len(points) - 1, 1)
    return points, spacing or (high - low) / 2 or abs(high) or 1.0


def bumps(shape: Shape, x: Vector, centres: Vector, width: float) -> Matrix:
    distance = (x[:, None] - centres) / width
    values: Matrix = np.exp(-0.5 * distance**2) if shape == "gauss" else expit(distance)
    return values
